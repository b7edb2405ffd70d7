"""SGLang's settings that are worth a look for a card, a model and its flags. Each rule gives one piece."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

_SMALL_SHM = 2 << 30
_READ = "Read from SGLang's source, and not measured."


class Server(NamedTuple):
    """What SGLang makes of the flags on this machine."""

    tower: str  # the name of the model's tower family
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
    has_token_space_processor: bool
    shm_bytes: int
    fixes_off: tuple[str, ...]  # of those that concern the model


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
    caches = {
        "SGLANG_VLM_CACHE_SIZE_MB=0": server.embedding_cache_mb,
        "--mm-preprocess-cache-size-mb 0": server.preprocess_cache_mb,
    }
    could_use_ipc = server.is_large_hopper_qwen3 and server.may_choose_ipc
    if could_use_ipc and (change := " ".join(name for name, size in caches.items() if size)):
        yield Advice(
            change,
            "Either of SGLang's own media caches turns its automatic cuda_ipc transport off, so features "
            "cross the host. media_cache and encode_once do most of their work, and leave cuda_ipc on.",
            "cuda_ipc takes a pool of GPU memory. Without the embedding cache, media that comes again "
            "behind another prefix goes through the tower again.",
            _READ,
            (
                f"--first-flags=SGLANG_VLM_CACHE_SIZE_MB={server.embedding_cache_mb}",
                *_trying(change, "image", "same_pages"),
            ),
        )


def _dp_encoder(server: Server) -> Iterator[Advice]:
    if (
        server.tower_ranks > 1 and not server.has_dp_encoder and server.tower != "qwen2_vl"
    ):  # which ignores it
        yield Advice(
            flag := "--mm-enable-dp-encoder",
            "Under tensor parallelism the tower makes two all-reduces a layer, on shards that may be "
            "unaligned. With this flag each rank encodes whole images, and the results are gathered once.",
            "Every rank holds the whole tower, and a lone image or video runs on one rank only.",
            _READ,
            _trying(flag, "many_images", "image"),
        )


def _shared_memory(server: Server) -> Iterator[Advice]:
    if server.shm_bytes < _SMALL_SHM:
        yield Advice(
            "docker run --shm-size 16g",
            f"/dev/shm has {server.shm_bytes >> 20:,} MiB. The media cache takes a quarter of it at most, "
            "and a feature that does not fit is sent by a slower way.",
            "The media cache then holds up to 4 GiB of the host's memory.",
            "Counted: a prepared 720p image takes about 10 MiB in bfloat16, and twice that in float32. "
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
    *(_attention, _decode_interval, _caches, _dp_encoder),
    *(_shared_memory, _vit_graph, _token_space, _fixes),
)
