"""SGLang's real towers and processors, built in this process without a server."""

import asyncio
import atexit
import contextlib
import copy
import functools
import gc
import importlib
import os
import pkgutil
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import sglang_vl_fastpath
from sglang_vl_fastpath.common.item_marks import KEEP, STEP
from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.ops.expand import expand_bytes
from sglang_vl_fastpath.testing.checkpoints import randomize, write_checkpoint
from sglang_vl_fastpath.testing.environment import has_gpu, use_cpu_platform
from sglang_vl_fastpath.testing.families import FAMILIES, family_named


@contextlib.contextmanager
def setting(value: str) -> Iterator[None]:
    """Run under one value of SGLANG_VL_FASTPATH, and then as stock."""
    with _quiet():
        sglang_vl_fastpath.apply(value)
    try:
        if value == "off":
            assert all(patch.state == "off" for patch in sglang_vl_fastpath.status())
        yield
    finally:
        sglang_vl_fastpath.revert()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    from sglang_vl_fastpath.telemetry.log import logger

    level = logger.level
    logger.setLevel("WARNING")
    try:
        yield
    finally:
        logger.setLevel(level)


def used() -> set[str]:
    """The patches whose fast path has run since they were applied."""
    return {patch.name for patch in sglang_vl_fastpath.status() if patch.calls}


def release_the_card() -> None:
    """Give back the memory of the processors and towers that are no longer used."""
    if has_gpu():
        gc.collect()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


@functools.cache
def scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="fastpath-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def checkpoint(family: str, weights: bool = True) -> Path:
    return write_checkpoint(family, scratch() / f"{family}{'' if weights else '-bare'}", weights)


@functools.cache
def prepare_imports() -> None:
    """Call before the first import of `sglang.srt`."""
    use_cpu_platform(scratch())


def publish(family: str = "qwen2_vl", **options: Any) -> Any:
    """Make server arguments known to SGLang, as a starting server does."""
    prepare_imports()
    from sglang.srt import runtime_context
    from sglang.srt.server_args import ServerArgs

    if not has_gpu():
        options = {
            "device": "cpu",
            "attention_backend": "torch_native",
            "mm_attention_backend": "sdpa",
            "disable_radix_cache": True,  # Qwen3.5's needs a GPU
        } | options
    # SGLang writes some of a model's defaults to the environment, where the next model would find them.
    while _exported:
        os.environ.pop(_exported.pop(), None)
    before = set(os.environ)
    arguments = ServerArgs(**{"model_path": str(checkpoint(family, weights=False)), **options})
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=_rank))
    _exported.extend(os.environ.keys() - before)
    return arguments


_exported: list[str] = []
_rank = 0


def start_ranks(rank: int = 0, size: int = 1, store: Path | None = None) -> None:
    """Join the process group that a tower needs. Ranks meet through the file `store`."""
    global _rank
    if torch.distributed.is_initialized():
        return
    _rank = rank
    publish(tp_size=size)
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    init_distributed_environment(
        world_size=size,
        rank=rank,
        local_rank=rank,
        distributed_init_method=f"file://{store or scratch() / 'store'}",
        backend="nccl" if has_gpu() else "gloo",
    )
    initialize_model_parallel()


def build_tower(
    family: str, dtype: torch.dtype = torch.bfloat16, tower_class: Any = None, **vision: Any
) -> Any:
    """The family's small tower with seeded weights; `vision` overrides its configuration."""
    start_ranks()
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint(family, weights=False)).vision_config
    config.update({"num_dummy_heads": 0} | vision)
    record = family_named(family).tower
    tower_class = tower_class or pkgutil.resolve_name(f"{record.module}:{record.tower_class}")
    return build_seeded(tower_class, config, dtype)


def build_seeded(module_class: Any, config: Any, dtype: torch.dtype, twin: Any = None) -> Any:
    """One of SGLang's modules, on the GPU if there is one. Its weights are seeded, or those of `twin`."""
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    factory._ROPE_DICT.clear()
    with set_default_torch_dtype(dtype), torch.device("cuda" if has_gpu() else "cpu"):
        module = module_class(config)
    randomize(module) if twin is None else module.load_state_dict(twin.state_dict(), assign=True)
    return module.eval()


def capture_graphs(tower: Any, sizes: Sequence[int]) -> None:
    """What a starting server does under `+tower_graph`, for other numbers of patches."""
    from sglang.srt.model_executor.model_runner_components import load_model_utils  # noqa: F401 (the patch's)

    from sglang_vl_fastpath.towers import graph

    if patch := sglang_vl_fastpath._engine.applied("tower_graph"):
        graph.capture(patch, tower, sizes)


def tower_inputs(
    tower: Any, grid: Sequence[Sequence[int]], seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The arguments of the tower's forward for `grid`: seeded pixels, and the grid as the model passes it."""
    bases = {base.__name__ for base in type(tower).__mro__}
    if any(family.has_a_row_per_frame and family.tower.tower_class in bases for family in FAMILIES.values()):
        grid = [(1, h, w) for t, h, w in grid for _ in range(t)]
    shape = (sum(t * h * w for t, h, w in grid), tower.patch_embed.proj.weight[0].numel())
    # Rounded to bfloat16, so that towers of every type see the same values.
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return pixels.to(tower.device, tower.dtype), torch.tensor(grid)


def grids(prepared: dict[str, Any]) -> list[list[int]]:
    """Of each image and video in a result of `Processor.prepared`."""
    data = [item["model_specific_data"] for item in prepared["items"]]
    return [row for some in data for key in some if key.endswith("_grid_thw") for row in some[key].tolist()]


def _with_whole_lists(items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the items with the time steps of each list of frames joined, as stock has them."""
    joined: list[dict[str, Any]] = []
    for item in items:
        number, _ = item["model_specific_data"].pop(STEP, (0, 1))
        if number == 0:
            joined.append(item)
            continue
        video = joined[-1]
        video["feature"] = torch.cat([video["feature"], item["feature"]])
        video["model_specific_data"]["video_grid_thw"][0, 0] += 1
        video["hash"] = hash((video["hash"], item["hash"]))
        [(first, last)] = item["offsets"]
        if first == video["offsets"][-1][1] + 1:
            first = video["offsets"].pop()[0]
        video["offsets"].append((first, last))
    return joined


@functools.cache
def _transformers_processor(model_path: str, _options: str) -> Any:
    """Loading takes ten times as long as copying. What SGLang loads depends on the server's options."""
    from sglang.srt.managers.tokenizer_manager import get_processor

    return get_processor(model_path)


def _media_budget() -> Any:
    """As a server opens around each request, from 1.0 on."""
    name = "sglang.srt.multimodal.media_budget"
    return (
        importlib.import_module(name).ensure_media_budget() if find_spec(name) else contextlib.nullcontext()
    )


def build_processor(class_name: str, model_config: Any, arguments: Any, hf_processor: object) -> Any:
    """Returns SGLang's processor of the class `module:name`, built as a server builds it."""
    from sglang.srt.managers import multimodal_processor

    processor_class = pkgutil.resolve_name(class_name)
    # A server imports all of SGLang's processors for this, which takes long.
    multimodal_processor.PROCESSOR_MAPPING.update(dict.fromkeys(processor_class.models, processor_class))
    return multimodal_processor.get_mm_processor(
        model_config.hf_config, arguments, hf_processor, "default", model_config=model_config
    )


class Processor:
    """SGLang's processor for a family, under the server arguments `options`."""

    def __init__(self, family: str, **options: Any) -> None:
        arguments = publish(family, model_impl="sglang", **options)  # `auto` imports every model
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.managers import scheduler  # noqa: F401 (as a server does)

        self.family = family_named(family)
        self.config = ModelConfig.from_server_args(arguments)
        hf_processor = copy.deepcopy(_transformers_processor(arguments.model_path, repr(options)))
        self.sglang = build_processor(self.family.processor.processor, self.config, arguments, hf_processor)

    @property
    def cache(self) -> Any:
        """The media cache, if this processor has one."""
        return getattr(getattr(self.sglang, "fastpath", None), "cache", None)

    def close(self) -> None:
        self.sglang.shutdown()
        if pool := getattr(self.sglang, "cudaipc_mmfeature_pool", None):
            from sglang.srt.multimodal.transport import cuda_ipc

            pool.shutdown()
            # `path.deliver` has put it there, which would keep the pool for good.
            cuda_ipc._pool_storage_cache.pop(
                cuda_ipc._normalize_pool_cache_key(pool._pool_ipc_handle, 0), None
            )

    async def process(
        self, text: Any, images: Sequence[Any] = (), videos: Sequence[Any] = (), **fields: Any
    ) -> Any:
        """Prepare one request's media, as the HTTP process does. `fields` are the request's other ones."""
        from sglang.srt.managers.io_struct import GenerateReqInput

        request = GenerateReqInput(
            text=text, image_data=list(images) or None, video_data=list(videos) or None, **fields
        )
        return await self.process_request(request)

    async def process_request(self, request: Any) -> Any:
        """Prepare the media of one of SGLang's requests, or of one row of a batch."""
        for name in ("image_data", "video_data", "audio_data"):
            if not isinstance(value := getattr(request, name), list | None):
                setattr(request, name, [value])
        with _media_budget():
            return await self.sglang.process_mm_data_async(
                image_data=request.image_data,
                audio_data=request.audio_data,
                input_text=request.text or request.input_ids,
                request_obj=request,
            )

    def prepared(
        self, images: Sequence[Any] = (), videos: Sequence[Any] = (), text: Any = None, **fields: Any
    ) -> dict[str, Any]:
        text = text or self.family.prompt(len(images), len(videos))
        return self.contents(asyncio.run(self.process(text, images, videos, **fields)))

    def contents(self, output: Any) -> dict[str, Any]:
        """All of a request's prepared media that reaches the tower, and its cache hashes."""
        self.finalize(output)
        for item in output.mm_items:
            item.feature = self._values(item.feature)
            item.set_pad_value()
            item.model_specific_data.pop(KEEP, None)
            if packed := item.model_specific_data.pop(byte_tables.KEY, None):
                item.feature = expand_bytes([item.feature], *byte_tables.unpack(packed, item.feature.device))
        fields = ("feature", "offsets", "hash", "identity", "pad_value", "pad_values", "model_specific_data")
        items = [{name: getattr(item, name, None) for name in fields} for item in output.mm_items]
        return {
            "input_ids": list(output.input_ids),
            "positions": (output.mrope_positions, output.mrope_position_delta),
            "items": _with_whole_lists(items),
        }

    def finalize(self, output: Any) -> None:
        """Give the items the cache identities that they have when a server sends them on."""
        if hasattr(self.sglang, "finalize_cache_identities"):  # from 1.0 on
            self.sglang.finalize_cache_identities(output)

    def _values(self, feature: Any) -> Any:
        """What a CUDA IPC proxy stands for. A process cannot open its own handle, so this reads the pool."""
        if not hasattr(feature, "proxy_state"):
            return feature
        pool, lease = self.sglang.cudaipc_mmfeature_pool, feature.proxy_state["ipc_extra"]
        torch.cuda.synchronize()
        data = pool.memory_pool.narrow(0, lease["pool_byte_offset"], lease["nbytes"]).clone()
        pool.cancel_proxy(feature)
        return data.view(lease["recons_dtype"]).view(lease["recons_shape"])
