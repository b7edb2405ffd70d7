from sglang_vl_fastpath.patcher.records import Models, Patch
from sglang_vl_fastpath.patches.families import ALL_MODELS, QWEN2_5_VL, QWEN2_VL, TOWERS, together
from sglang_vl_fastpath.patches.naming import DETERMINISM, adapter, inside, protocols

_BATCH = "sglang.srt.model_executor.forward_batch_info"
_KV_CACHE = "sglang.srt.mem_cache.common"
_PADDING = "sglang.srt.managers.mm_utils"
_ROTARY = "sglang.srt.layers.rotary_embedding.utils"


def _here(name: str) -> str:
    return adapter(f"scheduler.{name}")


SCHEDULER_PATCHES = (
    Patch(
        "encode_once",
        "exact",
        ALL_MODELS,
        why="Stock runs the tower again for every prefill chunk of an item that its embedding cache refuses.",
        retire_when="stock keeps an item's embedding until its request has passed it",
        module="sglang.srt.managers.scheduler",
        wraps={
            "sglang.srt.managers.mm_schedule:_get_chunked_prefill_embedding": _here("encode_once:chunk_rows"),
            f"{_KV_CACHE}:release_kv_cache": _here("encode_once:release"),
            f"{_KV_CACHE}:Req.release_mm_inputs_on_abort": _here("encode_once:release"),
        },
        reads=protocols(
            *("Schedule", "KvCache", "ScheduledRequest", "Inputs", "Item", "Items", "Kinds", "Pruning"),
            *("Context", "Deployment", *(f"Model@{f.module}:{f.model_class}" for f in TOWERS.values())),
        ),
        probe=_here("encode_once:stock_slices_by_range"),
    ),
    Patch(
        "decode_mrope",
        "exact",
        Models("all with M-RoPE"),
        why="Each decode step indexes a tensor for each request, and launches for each without media.",
        retire_when="stock keeps a batch's position offsets in one tensor",
        module=_BATCH,
        replaces={
            f"{_BATCH}:ForwardBatch._compute_mrope_positions_decode": _here("decode:positions"),
            f"{_BATCH}:ForwardBatch.compute_spec_mrope_positions": _here("decode:speculative"),
        },
        takes_over=inside(_BATCH, "compute_spec_mrope_positions", "spec_mrope_token_deltas"),
        reads=DETERMINISM,
    ),
    Patch(
        "pad_tokens",
        "exact",
        Models("all that mark media with one placeholder token"),
        why="Stock builds a Python list and then a tensor for each span of placeholders.",
        retire_when="stock writes the pad values without a Python list",
        module=_PADDING,
        replaces={f"{_PADDING}:pad_mm_tokens": _here("padding:pad_mm_tokens")},
        takes_over=(
            f"{_PADDING}:_mm_placeholder_token_id",
            "sglang.srt.managers.mm_schedule:MultimodalDataItem.padding_sequence",
        ),
        reads=protocols("PaddedItem", "Items"),
    ),
    Patch(
        "warm_up",
        "exact",
        together(QWEN2_VL, QWEN2_5_VL, Models("and any tower with SGLang's compiled rotary embedding", ())),
        why="The warm-up image has as many patches as the tower has heads, so the next compiles again.",
        retire_when="stock warms the tower up with a size that equals none of its own",
        module=_ROTARY,
        wraps={f"{_ROTARY}:apply_rotary_pos_emb_native": _here("warm_up:rotary")},
        reads=protocols("Rotary"),
    ),
)
