"""`advise`: lets SGLang resolve a server's flags on this machine, and prints the advice that applies.

Each rule gives one piece of advice.
"""

import argparse
import shlex
import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.catalog import PATCHES, coverage
from sglang_vl_fastpath.catalog.engines import patching
from sglang_vl_fastpath.commands import checkpoint
from sglang_vl_fastpath.commands.measure.main import measure
from sglang_vl_fastpath.commands.measure.sides import Subject
from sglang_vl_fastpath.common.families import tower_of
from sglang_vl_fastpath.common.model import ELSEWHERE, Model
from sglang_vl_fastpath.patcher.settings import FIXES, without_strict
from sglang_vl_fastpath.processor.cache.reaper import SHM
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.environment import has_gpu

_SECONDS_TO_MEASURE = 150  # which leaves 30 of the three minutes to the start and to the last step
_DECIDE_THE_TRANSPORT = ("--mm-feature-transport", "--encoder-only")
_DECIDE_THE_PREFILL_GRAPH = (
    "--cuda-graph-backend-prefill",
    "--cuda-graph-config",
    "--disable-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--encoder-only",
)
_NOT_FOR_A_BENCHMARK = ("--host", "--port", "--log-level", "--api-key", "--admin-api-key")
_SMALL_SHM = 2 << 30
_READ = "Read from SGLang's source, and not measured."


class Server(NamedTuple):
    """What SGLang makes of the flags on this machine."""

    tower: str | None  # the name of the model's tower family, if it has one of ours
    capability: int | None  # the major one, of an NVIDIA card
    is_large_hopper_qwen3: bool  # for which SGLang has defaults of its own
    attention: str | None  # the tower's back end, if it was chosen
    prefill_decode_interval: int
    may_choose_ipc: bool  # whether the flags leave SGLang free to pick cuda_ipc
    preprocess_cache_mb: int
    embedding_cache_mb: int
    tower_ranks: int  # over which the tower is sharded
    has_dp_encoder: bool
    has_vit_graph: bool
    lacks_a_prefill_graph: bool  # by SGLang's default for this model, and not by a flag
    has_token_space_processor: bool
    shm_bytes: int
    fixes_off: tuple[str, ...]  # of those that concern the model

    @property
    def is_sharded(self) -> bool:
        """Qwen2-VL ignores --mm-enable-dp-encoder."""
        return self.tower_ranks > 1 and (not self.has_dp_encoder or self.tower == "qwen2_vl")


class Advice(NamedTuple):
    change: str
    reason: str
    price: str
    evidence: str
    check: tuple[str, ...]  # the benchmark's own arguments, which compare the flags with and without it


def _trying(change: str, *workloads: str) -> tuple[str, ...]:
    return f"--second-flags={change}", "--workload", *workloads


def _attention(server: Server) -> Iterator[Advice]:
    if server.capability == 8 and server.attention in (None, "triton_attn"):
        yield Advice(
            flag := "--mm-attention-backend fa3",
            "On this card the vision tower uses triton_attn, and attention is most of a large image's time.",
            "Logprobs change by rounding. SGLang allows fa3 on this card, but does not choose it.",
            "NVIDIA's aiconfigurator data has triton_attn at 7.2 ms a layer and FlashAttention 2 at 1.9 ms "
            "(L40S, 8,192 patches, head size 72). fa3 itself has not been measured there.",
            _trying(flag, "image", "long_video"),
        )


def _decode_interval(server: Server) -> Iterator[Advice]:
    if server.is_large_hopper_qwen3 and server.prefill_decode_interval:
        yield Advice(
            flag := "--prefill-decode-interval 0",
            f"Under load, every prefill chunk waits for {server.prefill_decode_interval} decode steps. "
            "SGLang sets 22 for Qwen3-VL on this card.",
            "Throughput falls, and running requests pause more often between their tokens.",
            _READ,
            _trying(flag, "steady_images", "--request-rate", "8"),
        )


def _caches(server: Server) -> Iterator[Advice]:
    has_a_cache = server.embedding_cache_mb or server.preprocess_cache_mb
    if not (server.is_large_hopper_qwen3 and server.may_choose_ipc and has_a_cache):
        return
    kept = f"SGLANG_VLM_CACHE_SIZE_MB={server.embedding_cache_mb}"
    changes = {
        "--mm-preprocess-cache-size-mb 0": server.preprocess_cache_mb,
        "--mm-feature-transport cuda_ipc": server.embedding_cache_mb,
    }
    yield Advice(
        change := " ".join(flag for flag, size in changes.items() if size),
        "Either of SGLang's own media caches turns its automatic cuda_ipc transport off, so features cross "
        "the host. media_cache does the preprocessing cache's work, and the flag keeps cuda_ipc beside the "
        "embedding cache.",
        "cuda_ipc takes a pool of GPU memory.",
        _READ,
        (f"--first-flags={kept}", *_trying(f"{kept} {change}", "image", "same_pages", "agent_window")),
    )


def _dp_encoder(server: Server) -> Iterator[Advice]:
    if server.is_sharded and server.tower != "qwen2_vl":
        yield Advice(
            flag := "--mm-enable-dp-encoder",
            "Under tensor parallelism the tower makes two all-reduces a layer, on shards that may be "
            "unaligned. With this flag each rank encodes whole images, and the results are gathered once.",
            "Every rank holds the whole tower, and a lone image runs on one rank only.",
            _READ,
            _trying(flag, "many_images", "image"),
        )


def _prefill_graph(server: Server) -> Iterator[Advice]:
    if server.lacks_a_prefill_graph:
        yield Advice(
            flag := "--cuda-graph-backend-prefill breakable",
            "SGLang gives Qwen3-VL a CUDA graph for the prefill, and withholds it from this model. So a "
            "short prompt, or a stretch of a video, waits for each of the language model's launches.",
            "The graphs take GPU memory and time at the start. SGLang has not validated them for this model, "
            "and says that they fail for some. Use the flag only if the check finds that the answers agree.",
            _READ,
            _trying(flag, "small_images", "short_video", "mixed_chat"),
        )


def _shared_memory(server: Server) -> Iterator[Advice]:
    if server.shm_bytes < _SMALL_SHM:
        yield Advice(
            "docker run --shm-size 16g",
            f"/dev/shm has {server.shm_bytes >> 20:,} MiB. The media cache takes a quarter of it at most, "
            "and a feature that does not fit is sent by a slower way.",
            "The media cache then holds up to 4 GiB of the host's memory.",
            "Counted: a prepared 720p image takes 2.7 MiB as bytes, and 10 MiB or more under exact. "
            "Run the check in the larger container, where its first server keeps today's budget.",
            (
                f"--first-flags=SGLANG_VL_FASTPATH_CACHE_MB={server.shm_bytes >> 22}",
                "--workload",
                "same_pages",
            ),
        )


def _vit_graph(server: Server) -> Iterator[Advice]:
    if server.has_vit_graph:
        yield Advice(
            change := "SGLANG_VIT_ENABLE_CUDA_GRAPH=0",
            "ViT graph mode bypasses the tower patches. Where the model supports it, it captures a graph "
            "for each new size of input.",
            "If your images have only a few sizes, the graphs save more launches than the patches do.",
            _READ,
            ("--first-flags=SGLANG_VIT_ENABLE_CUDA_GRAPH=1", *_trying(change, "steady_images", "image")),
        )


def _token_space(server: Server) -> Iterator[Advice]:
    if server.has_token_space_processor:
        yield Advice(
            "Drop --enable-token-space-processor",
            "That processor bypasses the media cache, the checks, and the patches that free the event loop.",
            "SGLang's usual processor serves, which may tokenise a prompt again.",
            _READ,
            ("--first-flags=--enable-token-space-processor", "--workload", "same_video", "text_beside_video"),
        )


def _fixes(server: Server) -> Iterator[Advice]:
    if server.fixes_off:
        yield Advice(
            "Add +fixes to SGLANG_VL_FASTPATH",
            f"SGLang misreads or refuses some ordinary media for this model: {', '.join(server.fixes_off)}.",
            "A request that has one of these faults gets another answer than from SGLang alone.",
            "Each fix is tested against qwen-vl-utils, transformers or a sound request. See docs/fixes.md.",
            ("--setting={setting},+fixes", "--workload", "image", "short_video"),
        )


RULES: tuple[Callable[[Server], Iterator[Advice]], ...] = (
    *(_attention, _decode_interval, _caches, _dp_encoder, _prefill_graph),
    *(_shared_memory, _vit_graph, _token_space, _fixes),
)


def _coverage(model: Model, setting: str) -> coverage.Coverage:
    with parts.setting(setting):
        return coverage.for_model(patching, patching.forecast(with_internal=True), model)


def _gets(model: Model, setting: str) -> set[str]:
    return {row.name for row in _coverage(model, setting).rows if row.state == "applies"}


def _say_what_it_gets(model: Model, setting: str) -> None:
    rows, foreign = _coverage(model, setting)
    lines = [f"It gets {', '.join(row.name for row in rows if row.state == 'applies') or 'no patch'}."]
    for row in rows:
        if row.state == "skipped" or (row.name in foreign and not row.reason.startswith(ELSEWHERE)):
            lines.append(f"It does not get {row.name}: {row.reason}.")
    print(*(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines), sep="\n")


def _lacks_a_prefill_graph(flags: Sequence[str], model: Model) -> bool:
    from sglang.srt import runtime_context

    tower = tower_of(model)
    has_decided = any(flag.startswith(_DECIDE_THE_PREFILL_GRAPH) for flag in flags)
    if tower is None or tower.name == "qwen3_vl" or has_decided or runtime_context.get_parallel().pp_size > 1:
        return False
    return runtime_context.get_exec().graph.cuda_graph_config.prefill.backend == "disabled"


def _describe(arguments: Any, flags: Sequence[str], model: Model, setting: str) -> Server:
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.model_overrides.qwen3_vl import large_hopper_qwen3_vl_model_type
    from sglang.srt.environ import envs

    media, parallel = runtime_context.get_mm(), runtime_context.get_parallel()
    is_nvidia = has_gpu() and not torch.version.hip
    gained = _gets(model, f"{setting},+{FIXES}") - _gets(model, setting)
    return Server(
        tower=tower.name if (tower := tower_of(model)) else None,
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
        lacks_a_prefill_graph=is_nvidia and _lacks_a_prefill_graph(flags, model),
        has_token_space_processor=getattr(media, "enable_token_space_processor", False),  # from 1.0 on
        shm_bytes=shutil.disk_usage(SHM).total,
        fixes_off=tuple(patch.name for patch in PATCHES if patch.name in gained),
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
    print("   Check:    sglang-vl-fastpath bench serve", shlex.join([*shared, f"--baseline={setting}", *own]))


def main(setting: str, flags: Sequence[str]) -> int:
    warnings.simplefilter("ignore")
    deadline = time.monotonic() + _SECONDS_TO_MEASURE
    measures, flags = flags[0] == "--measure", flags[flags[0] == "--measure" :]
    flags = flags if flags[0].startswith("-") else ["--model-path", *flags]  # as `sglang serve MODEL` allows
    arguments, model_config, model = checkpoint.resolve(flags)
    if not coverage.is_covered(model):
        print(f"There is no advice for a model of the type {model.type}, which the package does not cover.")
        return 0
    server = _describe(arguments, flags, model, setting)
    found = [advice for rule in RULES for advice in rule(server)]
    card = torch.cuda.get_device_name() if has_gpu() else "a machine without a GPU"
    print(f"{model.type} on {card}: {len(found) or 'no'} setting(s) to consider. Nothing has been changed.")
    _say_what_it_gets(model, setting)
    for number, advice in enumerate(found, 1):
        _show(number, advice, flags, without_strict(setting))  # or a check's first server might not start
    print(
        "\nThe right cache sizes depend on your traffic. `advise --url` works them out from a running server."
    )
    if measures and server.tower:
        return measure(
            Subject(server.tower, server.attention, server.is_sharded), model_config, setting, flags, deadline
        )
    if measures:
        print("Nothing could be measured, since the package does not cover this tower.", file=sys.stderr)
    return 2 * measures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] or "on", sys.argv[2:]))
