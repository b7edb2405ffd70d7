"""SGLang's settings that promise reproducible numbers, and so select `exact`."""

import sys


def why_exact() -> str | None:
    context = sys.modules.get("sglang.srt.runtime_context")
    try:
        settings = context.get_exec().deterministic  # type: ignore[union-attr]
    except (AttributeError, ValueError):  # the server's arguments are not known yet
        return None
    if settings.rl_on_policy_target is not None:
        return "--rl-on-policy-target selects exact"
    if settings.enable_deterministic_inference:
        return "--enable-deterministic-inference selects exact"
    return None
