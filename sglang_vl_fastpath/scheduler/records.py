"""The scheduler's patches."""

from functools import partial

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.families import (
    ALL_MODELS,
    KNOWN_PROCESSORS,
    KNOWN_TOWERS,
    PROCESSORS,
    QWEN2_5_VL,
    QWEN2_VL,
    QWEN3_GATHERING,
    TOWERS,
    TowerFamily,
    is_our_model,
    only,
)
from sglang_vl_fastpath.common.naming import DETERMINISM, adapter, inside, protocols_of
from sglang_vl_fastpath.patcher.records import Hook, Patch

protocols = partial(protocols_of, "scheduler")

_BATCH = "sglang.srt.model_executor.forward_batch_info"
_KV_CACHE = "sglang.srt.mem_cache.common"
_PADDING = "sglang.srt.managers.mm_utils"
_ROTARY = "sglang.srt.layers.rotary_embedding.utils"
_SCHEDULER = "sglang.srt.managers.scheduler"
_SCHEDULE = "sglang.srt.managers.mm_schedule"
_ENGINE = "sglang.srt.entrypoints.engine"
_PIXELS = tuple(f"{family.prefix}_pixels" for family in PROCESSORS)
_ANY_PROCESSOR = tuple(f"{family.prefix}_processor" for family in PROCESSORS)
_STEPS = tuple(f"{name}_steps" for name in TOWERS)
_QWEN3_GATHERING = inside(
    TOWERS["qwen3_vl"].module, *(f"{TOWERS['qwen3_vl'].model_class}.{name}" for name in QWEN3_GATHERING)
)
_COMPONENTS = "sglang.srt.managers.scheduler_components"
_UPDATER = f"{_COMPONENTS}.weight_updater:SchedulerWeightUpdaterManager"
# Not every release has the last two.
_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    *("end_weight_update", "plugin_weight_update"),
)
_LORA_ROUTES = ("load_lora_adapter", "load_lora_adapter_from_tensors", "unload_lora_adapter")
_OUR_MODELS = only(ALL_MODELS.text, lambda model: is_our_model(model.classes))
_SPANNING = "on this release of SGLang, the tower's attention spans a whole video"


def _here(name: str) -> str:
    return adapter(f"scheduler.{name}")


def _steps(family: TowerFamily) -> Patch:
    """Returns a patch that changes nothing, and applies if the tower is known to keep time steps apart."""
    spanning = {name: trait for name, trait in family.traits.items() if name == "attention_spans_video"}
    return Patch(
        f"{family.name}_steps",
        "exact",
        family.models,
        why="A change to one family's tower must not cost the others their slices.",
        retire_when="frame_slices and frame_steps have gone",
        module=family.module,
        hook=Hook(
            relies_on=(
                f"{family.module}:{family.tower_class}.forward",
                f"{family.definer.module}:{family.definer.model_class}.get_video_feature",
            ),
            traits=spanning,
            idle_with=dict.fromkeys(spanning, _SPANNING),
        ),
        is_internal=True,
    )


_PATCHES = (
    Patch(
        "embedding",
        "exact",
        ALL_MODELS,
        why="Each of SGLang's functions has one wrapper of ours, however many stages run in it.",
        retire_when="its stages have gone",
        module=_SCHEDULER,
        hook=Hook(
            wraps={
                f"{_SCHEDULE}:_get_chunked_prefill_embedding": _here("embedding.prefill:chunk_rows"),
                f"{_KV_CACHE}:release_kv_cache": _here("embedding.prefill:release"),
                f"{_KV_CACHE}:Req.release_mm_inputs_on_abort": _here("embedding.prefill:release"),
                f"{_SCHEDULER}:Scheduler.pause_generation": _here("embedding.prefill:pause"),
            },
            reads=protocols(
                "Pausing",
                "Schedule",
                "KvCache",
                "ScheduledRequest",
                "Inputs",
                "Item",
                "Items",
                "Kinds",
                "Pruning",
                "Lending",
                "Context",
                "Deployment",
                *(f"Model@{family.module}:{family.model_class}" for family in TOWERS.values()),
            ),
            probe=_here("embedding.prefill:stock_slices_by_range"),
        ),
        is_internal=True,
    ),
    Patch(
        "invalidation",
        "exact",
        ALL_MODELS,
        why="SGLang changes weights in place, so whatever was computed from them must be told.",
        retire_when="its users have gone",
        module=_SCHEDULER,
        hook=Hook(
            wraps={
                **{f"{_UPDATER}.{route}": _here("embedding.invalidation:update") for route in _UPDATES},
                **{
                    f"{_SCHEDULER}:Scheduler.{route}": _here("embedding.invalidation:lora")
                    for route in _LORA_ROUTES
                },
                f"{_SCHEDULER}:Scheduler.flush_cache": _here("embedding.invalidation:flush"),
                f"{_COMPONENTS}.flush_wrapper:SchedulerFlushWrapper.handle": _here(
                    "embedding.invalidation:flush_request"
                ),
            },
            reads=protocols("Updating", "Emptying", "FlushRequests", "Schedule", "EmbeddingCache"),
        ),
        is_internal=True,
    ),
    Patch(
        "fresh_embeddings",
        "fix",
        _OUR_MODELS,
        why="Stock's embedding cache keeps the old tower's output when weights change without a flush.",
        retire_when="stock empties that cache on every update",
        module=_SCHEDULER,
        needs=("invalidation",),
    ),
    Patch(
        "mixed_batches",
        "exact",
        _OUR_MODELS,
        why="Stock's scheduler stops on a batch with both precomputed embeddings and pixels.",
        retire_when="stock decides for each item whether to encode it",
        module=_SCHEDULER,
        hook=Hook(
            wraps={f"{_SCHEDULE}:_get_precomputed_embedding": _here("embedding.known_rows:unless_mixed")},
            reads=protocols("Schedule"),
        ),
        needs=("embedding",),
    ),
    Patch(
        "launch",
        "exact",
        ALL_MODELS,
        why="The HTTP process must know that its schedulers can read what it sends.",
        retire_when="byte_pixels and early_prefill have gone",
        module=_ENGINE,
        hook=Hook(
            wraps={f"{_ENGINE}:_wait_for_scheduler_ready": _here("readiness:hear_ready")},
            reads=protocols("Launching"),
        ),
        is_internal=True,
    ),
    Patch(
        "readiness",
        "exact",
        ALL_MODELS,
        why="A scheduler must tell its launcher what it can be sent.",
        retire_when="byte_pixels and early_prefill have gone",
        module=_SCHEDULER,
        hook=Hook(
            wraps={f"{_SCHEDULER}:Scheduler.get_init_info": _here("readiness:say_ready")},
            reads=protocols("Starting"),
        ),
        is_internal=True,
    ),
    Patch(
        "position_limit",
        "exact",
        QWEN2_5_VL,
        why="A request whose positions pass the model's last one stops the scheduler.",
        retire_when="stock bounds a request's positions as well as its tokens",
        module=_SCHEDULER,
        hook=Hook(
            wraps={f"{_SCHEDULER}:Scheduler.init_req_max_new_tokens": _here("position_limit:limit")},
            reads=protocols("Limiting", "LimitedRequest", "Inputs"),
        ),
        roles=("scheduler", "encoder"),  # an encoder server has no scheduler, and still gets `video_time`
        is_internal=True,
    ),
    Patch(
        "embedding_salts",
        "exact",
        ALL_MODELS,
        why="SGLang's embedding requests have no salt, so tenants would share the text before their media.",
        retire_when="stock's embedding requests have a `cache_salt`",
        module=_SCHEDULER,
        hook=Hook(
            wraps={f"{_KV_CACHE}:Req.extend_image_inputs": _here("salts:attach_media")},
            reads=protocols("NamespacedRequest", "Inputs", "Item"),
        ),
        needs=_ANY_PROCESSOR,
        uses=("encode_once",),
        is_internal=True,
    ),
    Patch(
        "encode_once",
        "exact",
        _OUR_MODELS,
        why="Stock runs the tower again for every prefill chunk of an item that its embedding cache refuses.",
        retire_when="stock keeps an item's embedding until its request has passed it",
        module=_SCHEDULER,
        hook=Hook(
            reads=protocols("ScheduledRequest"),
        ),
        needs=("embedding",),
        also_needs=(("invalidation",),),
    ),
    Patch(
        "embedding_cache",
        "rounding",  # a hit has the bits of an earlier batch
        _OUR_MODELS,
        why="Stock encodes an item again once the prefix cache and its small cache on the card lose it.",
        retire_when="stock reads the host tier of its embedding cache",
        module=_SCHEDULER,
        hook=Hook(
            reads=(*DETERMINISM, *protocols("Environment", "Flags")),
        ),
        needs=("media_cache",),
        also_needs=(("embedding",), ("invalidation",), _ANY_PROCESSOR),
        roles=("scheduler",),
        why_off=partial(cache_limits.why_off, cache_limits.EMBEDDINGS),
    ),
    *map(_steps, TOWERS.values()),
    Patch(
        "frame_slices",
        "rounding",
        KNOWN_TOWERS,
        why="Stock encodes a whole video in one call, whose memory grows with the clip.",
        retire_when="stock encodes only the frames of the chunk at hand",
        module=_SCHEDULER,
        hook=Hook(
            reads=(*DETERMINISM, *protocols("EmbeddingCache", "Environment", "Flags")),
        ),
        needs=("encode_once",),
        also_needs=(_STEPS,),
        uses=_STEPS,
    ),
    Patch(
        "frame_steps",
        "rounding",
        KNOWN_TOWERS,
        why="Stock decodes and encodes all of a list of frames again when one frame is added to it.",
        retire_when="stock caches a video by its time steps",
        module=_SCHEDULER,
        hook=Hook(reads=DETERMINISM),
        needs=("chat_prefix",),
        also_needs=(_ANY_PROCESSOR, _STEPS),
        uses=_STEPS,
        roles=("http", "scheduler"),
    ),
    Patch(
        "early_prefill",
        "rounding",  # the prompt is prefilled in other chunks
        KNOWN_TOWERS,
        why="Stock's scheduler is idle until the last frame or page of a request has been decoded.",
        retire_when="stock prefills a prompt's start while it prepares the rest",
        module=_SCHEDULER,
        hook=Hook(
            wraps={
                f"{_SCHEDULER}:Scheduler._add_request_to_queue": _here("early_prefill:enqueue"),
                f"{_COMPONENTS}.metrics_reporter:PrefillStats.from_adder": _here(
                    "early_prefill:prefill_stats"
                ),
            },
            reads=(*DETERMINISM, *protocols("Prefilling", "CountedRequest", "PrefillCounts")),
        ),
        needs=("frame_slices",),
        also_needs=(_ANY_PROCESSOR, ("chat_prefix",), ("scheduler_link",), ("launch",), ("readiness",)),
        uses=("encode_once", "frame_slices"),
        roles=("http", "scheduler"),
    ),
    Patch(
        "byte_pixels",
        "rounding",  # the tower's input is stock's, but an item's hash is not
        KNOWN_PROCESSORS,
        why="Stock hashes, sends and uploads floats, which are up to eight times the size of the pixels.",
        retire_when="stock sends 8-bit patches, and normalises them on the device",
        module=_SCHEDULER,
        hook=Hook(
            wraps={
                f"{_SCHEDULE}:MultimodalDataItem.set_pad_value": _here(
                    "embedding.byte_input:hash_with_the_table"
                ),
            },
            reads=(*DETERMINISM, *protocols("Deployment", "Item", "Roles", "IpcProxy")),
        ),
        needs=_PIXELS,
        also_needs=(_ANY_PROCESSOR, ("embedding",), ("launch",), ("readiness",)),
        uses=(*_PIXELS, "embedding", "qwen3_gathering"),
        roles=("http", "scheduler"),
    ),
    Patch(
        "qwen3_gathering",
        "exact",
        TOWERS["qwen3_vl"].models,
        why="Qwen3-VL gathers its pixels itself, so a rank need expand only those that it encodes.",
        retire_when="byte_pixels has gone",
        module=_SCHEDULER,
        hook=Hook(
            replaces={_QWEN3_GATHERING[-1]: _here("embedding.byte_input:gather")},
            takes_over=_QWEN3_GATHERING[:-1],  # nobody else's hook may be given bytes
        ),
        needs=("byte_pixels",),
        is_internal=True,
    ),
    Patch(
        "decode_mrope",
        "exact",
        only("all with M-RoPE", lambda model: model.has_mrope),
        why="Each decode step indexes a tensor for each request, and launches for each without media.",
        retire_when="stock keeps a batch's position offsets in one tensor",
        module=_BATCH,
        hook=Hook(
            replaces={
                f"{_BATCH}:ForwardBatch._compute_mrope_positions_decode": _here("decode:positions"),
                f"{_BATCH}:ForwardBatch.compute_spec_mrope_positions": _here("decode:speculative"),
            },
            takes_over=inside(_BATCH, "compute_spec_mrope_positions", "spec_mrope_token_deltas"),
            reads=DETERMINISM,
        ),
    ),
    Patch(
        "pad_tokens",
        "exact",
        only("all that mark media with one placeholder token", lambda model: model.has_media),
        why="Stock builds a Python list and then a tensor for each span of placeholders.",
        retire_when="stock writes the pad values without a Python list",
        module=_SCHEDULER,
        hook=Hook(
            wraps={f"{_PADDING}:pad_mm_tokens": _here("padding:pad_mm_tokens")},
            bypasses=(
                f"{_PADDING}:_mm_placeholder_token_id",
                f"{_SCHEDULE}:MultimodalDataItem.padding_sequence",
            ),
            reads=protocols("Padding", "PaddedItem", "Items", "Kinds"),
            probe=_here("padding:stock_pads_alike"),
        ),
    ),
    Patch(
        "warm_up",
        "exact",
        only(
            "Qwen2-VL, Qwen2.5-VL, and any tower with SGLang's compiled rotary embedding",
            lambda model: not (QWEN2_VL.why_not(model) and QWEN2_5_VL.why_not(model)),
        ),
        why="Stock's warm-up image has an unusual size, so the first real image waits for a compiler.",
        retire_when="stock warms the tower up with a size that equals none of its own",
        module=_ROTARY,
        hook=Hook(
            wraps={f"{_ROTARY}:apply_rotary_pos_emb_native": _here("warm_up:rotary")},
            reads=protocols("Rotary"),
        ),
        roles=("scheduler", "encoder"),
    ),
)
SCHEDULER_PATCHES = tuple(
    patch._replace(roles=("scheduler",)) if patch.roles == ("http",) else patch for patch in _PATCHES
)
