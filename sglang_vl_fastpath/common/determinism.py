"""SGLang's settings that promise reproducible numbers, and so select `exact`."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang_vl_fastpath.common.upstream import Execution


def why_exact() -> str | None:
    context = sys.modules.get("sglang.srt.runtime_context")
    if context is None:
        return None
    try:
        execution: Execution = context.get_exec()
        if execution.deterministic.rl_on_policy_target is not None:
            return "--rl-on-policy-target selects exact"
        if execution.deterministic.enable_deterministic_inference:
            return "--enable-deterministic-inference selects exact"
    except ValueError:  # the server's arguments are not known yet
        return None
    except AttributeError as error:
        return f"SGLang's settings for determinism cannot be read ({error})"
    return None
