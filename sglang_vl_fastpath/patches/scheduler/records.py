from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import GLM, QWEN, adapter, inside

_SCHEDULE = "sglang.srt.managers.mm_schedule"
_BATCH = "sglang.srt.model_executor.forward_batch_info"
_PADDING = "sglang.srt.managers.mm_utils"
_ROTARY = "sglang.srt.layers.rotary_embedding.utils"
_REQUEST_HOMES = ("sglang.srt.managers.req", "sglang.srt.managers.schedule_batch")
_ITEM_HOMES = ("sglang.srt.managers.req_types", "sglang.srt.managers.schedule_batch")

SCHEDULER_PATCHES = (
    Patch(
        "encode_once",
        "exact",
        f"{QWEN}, {GLM}",
        why="Stock runs the tower again for every prefill chunk of an item that its embedding cache refuses.",
        retire_when="stock keeps an item's embedding until its request has passed it",
        modules=("sglang.srt.managers.scheduler",),
        replaces={
            f"{_SCHEDULE}:_get_chunked_prefill_embedding": adapter("scheduler.encode_once:chunk_rows"),
            "sglang.srt.mem_cache.common:release_kv_cache": adapter("scheduler.encode_once:release"),
            **{
                f"{home}:Req.release_mm_inputs_on_abort": adapter("scheduler.encode_once:release")
                for home in _REQUEST_HOMES
            },
        },
        relies_on=inside(
            _SCHEDULE,
            "get_embedding_chunk",
            "_item_overlap",
            "_slice_item_chunk",
            "_get_chunked_embedding_full",
            "_get_chunked_embedding_by_item",
            "_batch_encode_per_image_misses",
        ),
    ),
    Patch(
        "decode_mrope",
        "exact",
        "all with M-RoPE",
        why="Each decode step indexes a tensor for each request, and launches for each without media.",
        retire_when="stock keeps a batch's position offsets in one tensor",
        modules=(_BATCH,),
        replaces={
            f"{_BATCH}:ForwardBatch._compute_mrope_positions_decode": adapter("scheduler.decode:positions"),
            f"{_BATCH}:ForwardBatch.compute_spec_mrope_positions": adapter("scheduler.decode:speculative"),
        },
        takes_over=inside(_BATCH, "compute_spec_mrope_positions", "spec_mrope_token_deltas"),
    ),
    Patch(
        "pad_tokens",
        "exact",
        "all that mark media with one placeholder token",
        why="Stock builds a Python list and then a tensor for each span of placeholders.",
        retire_when="stock writes the pad values without a Python list",
        modules=(_PADDING,),
        replaces={f"{_PADDING}:pad_mm_tokens": adapter("scheduler.padding:pad_mm_tokens")},
        takes_over=(
            f"{_PADDING}:_mm_placeholder_token_id",
            *(f"{home}:MultimodalDataItem.padding_sequence" for home in _ITEM_HOMES),
        ),
    ),
    Patch(
        "warm_up",
        "exact",
        "Qwen2-VL, Qwen2.5-VL, and any tower with SGLang's compiled rotary embedding",
        why="The warm-up image has as many patches as the tower has heads, so the next compiles again.",
        retire_when="stock warms the tower up with a size that equals none of its own",
        modules=(_ROTARY,),
        replaces={f"{_ROTARY}:apply_rotary_pos_emb_native": adapter("scheduler.warm_up:rotary")},
    ),
)
