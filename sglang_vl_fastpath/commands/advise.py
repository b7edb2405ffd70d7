"""`advise`: lets SGLang resolve a server's flags on this machine, and prints the advice that applies."""

import argparse
import shlex
import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from sglang_vl_fastpath.commands.advice import RULES, Advice, Server
from sglang_vl_fastpath.commands.measure.main import measure
from sglang_vl_fastpath.media.shared_memory import SHM
from sglang_vl_fastpath.patcher.settings import FIXES, switched_off, without_strict
from sglang_vl_fastpath.patches import PATCHES
from sglang_vl_fastpath.patches.families import TowerFamily, serves, tower_of
from sglang_vl_fastpath.testing.environment import has_gpu

_SECONDS_TO_MEASURE = 150  # which leaves 30 of the three minutes to the start and to the last step
_DECIDE_THE_TRANSPORT = ("--mm-feature-transport", "--encoder-only")
_NOT_FOR_A_BENCHMARK = ("--host", "--port", "--log-level", "--api-key", "--admin-api-key")


def _resolve(flags: Sequence[str]) -> tuple[Any, Any]:
    """Publish the flags as a starting server does, and return them with the model's configuration."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(
        [*([] if has_gpu() else ["--device", "cpu"]), *flags, "--log-level", "error"]
    )
    runtime_context.publish(arguments, role="tokenizer")
    return arguments, ModelConfig.from_server_args(arguments)


def _describe(
    arguments: Any, flags: Sequence[str], model_type: str, tower: TowerFamily, setting: str
) -> Server:
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.model_overrides.qwen3_vl import large_hopper_qwen3_vl_model_type
    from sglang.srt.environ import envs

    media, parallel = runtime_context.get_mm(), runtime_context.get_parallel()
    is_nvidia = has_gpu() and not torch.version.hip
    gained = switched_off(setting, PATCHES).keys() - switched_off(f"{setting},+{FIXES}", PATCHES).keys()
    return Server(
        tower=tower.name,
        capability=torch.cuda.get_device_capability()[0] if is_nvidia else None,
        is_large_hopper_qwen3=is_nvidia and bool(large_hopper_qwen3_vl_model_type(arguments)),
        attention=media.mm_attention_backend,
        prefill_decode_interval=runtime_context.get_schedule().prefill_decode_interval or 0,
        may_choose_ipc=parallel.nnodes == 1
        and not any(flag.startswith(_DECIDE_THE_TRANSPORT) for flag in flags),
        preprocess_cache_mb=media.mm_preprocess_cache_size_mb or 0,
        embedding_cache_mb=envs.SGLANG_VLM_CACHE_SIZE_MB.get(),
        tower_ranks=parallel.attn_tp_size,
        has_dp_encoder=media.mm_enable_dp_encoder,
        has_vit_graph=envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get(),
        has_token_space_processor=getattr(media, "enable_token_space_processor", False),  # from 1.0 on
        shm_bytes=shutil.disk_usage(SHM).total,
        fixes_off=tuple(p.name for p in PATCHES if p.name in gained and serves(p.models, model_type)),
    )


def _show(number: int, advice: Advice, flags: Sequence[str], setting: str) -> None:
    print(f"\n{number}. {advice.change}")
    for label, text in (("Reason", advice.reason), ("Price", advice.price), ("Evidence", advice.evidence)):
        print(textwrap.fill(text, 100, initial_indent=f"   {label + ':':10}", subsequent_indent=" " * 13))
    own = [word.format(setting=setting) for word in advice.check]
    if not any(word.startswith("--setting=") for word in own):
        own.insert(0, f"--setting={setting}")
    dropping = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _NOT_FOR_A_BENCHMARK:
        dropping.add_argument(name)
    shared = [flag for flag in dropping.parse_known_args(flags)[1] if f"--first-flags={flag}" not in own]
    print(
        "   Check:    python tools/benchmark.py serve", shlex.join([*shared, f"--baseline={setting}", *own])
    )


def main(setting: str, flags: Sequence[str]) -> int:
    warnings.simplefilter("ignore")
    deadline = time.monotonic() + _SECONDS_TO_MEASURE
    measures, flags = flags[0] == "--measure", flags[flags[0] == "--measure" :]
    flags = flags if flags[0].startswith("-") else ["--model-path", *flags]  # as `sglang serve MODEL` allows
    try:
        arguments, model_config = _resolve(flags)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        print(f"SGLang cannot use these flags here: {error}", file=sys.stderr)
        return 2
    model_type = model_config.hf_config.model_type
    if not (tower := tower_of(model_type)):
        print(f"There is no advice for a model of the type {model_type}, which the package does not cover.")
        return 0
    server = _describe(arguments, flags, model_type, tower, setting)
    found = [advice for rule in RULES for advice in rule(server)]
    card = torch.cuda.get_device_name() if has_gpu() else "a machine without a GPU"
    print(f"{model_type} on {card}: {len(found) or 'no'} setting(s) to consider. Nothing has been changed.")
    for number, advice in enumerate(found, 1):
        _show(number, advice, flags, without_strict(setting))  # or a check's first server might not start
    return measure(server, model_config, setting, flags, deadline) if measures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] or "on", sys.argv[2:]))
