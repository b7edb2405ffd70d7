"""Lets SGLang resolve a server's flags, and finds out what its model is made of. It loads no weights."""

import json
import logging
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_vl_fastpath.common import describing
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.testing.environment import has_gpu

_NATIVE = ("--model-impl", "sglang")  # `auto` chooses the same for our models, after importing all others
_ON_A_CPU = ("--device", "cpu", "--disable-radix-cache")  # Qwen3.5's prefix cache needs a GPU


class Resolved(NamedTuple):
    arguments: Any
    model_config: Any
    model: Model


def resolve(flags: Sequence[str]) -> Resolved:
    """Publishes the flags, as a starting server does. Exits with 2 if SGLang cannot use them."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import prepare_server_args

    logging.getLogger("sglang").setLevel(logging.ERROR)
    try:
        arguments = prepare_server_args(
            [*_NATIVE, *(() if has_gpu() else _ON_A_CPU), *flags, "--log-level", "error"]
        )
        runtime_context.publish(arguments, role="tokenizer")
        config = ModelConfig.from_server_args(arguments)
        owner = _processor(arguments, config.hf_config)
        if owner is None and not any(flag.startswith(_NATIVE[0]) for flag in flags):
            config.model_impl = "auto"  # transformers may serve a model that is not ours
        return Resolved(arguments, config, describing.describe(config, owner))
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        print(f"SGLang cannot use these flags here: {error}", file=sys.stderr)
        raise SystemExit(2) from error


def load_hf_processor(arguments: Any) -> object:
    from sglang.srt.managers.tokenizer_manager import get_processor

    return get_processor(
        arguments.tokenizer_path or arguments.model_path,
        trust_remote_code=arguments.trust_remote_code,
        revision=arguments.revision,
    )


def _processor(arguments: Any, hf_config: Any) -> object:
    family = describing.processor_family(hf_config.architectures)
    if family is None:
        return None
    whole = load_hf_processor(arguments)
    owner = pkgutil.resolve_name(family.processor)(hf_config, arguments, whole, "default", skip_mm_pool=True)
    owner.shutdown()
    return owner


if __name__ == "__main__":  # for `status`, which itself imports neither torch nor SGLang
    warnings.simplefilter("ignore")
    print(json.dumps(resolve(sys.argv[2:]).model))
