"""Guards the processor by its behaviour: tiny media must come out of our path as it does out of SGLang's."""

import asyncio
import base64
import contextlib
import io
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from sglang_vl_fastpath.common.media import KINDS, SizeHW
from sglang_vl_fastpath.patcher.applied import uncounted
from sglang_vl_fastpath.processor import setup
from sglang_vl_fastpath.processor.context import ProcessorState
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.processor import process
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.workers.pools import Workers

_T = TypeVar("_T")

_NOT_COMPARED = ("mm_items", "padded_input_ids")  # the scheduler pads a prompt that comes without the second
_HASH_FIELDS = ("hash", "identity", "pad_value", "pad_values")
_verdicts: dict[str, str | None] = {}  # by the trial's settings, since a process may build a processor again


class _StockRefuses(Exception):
    """SGLang's own processor cannot take the trial's input."""


def find_difference(processor: upstream.Processor, state: ProcessorState, switches: Switches) -> str | None:
    """Returns what differs between the two paths, or None."""
    switches = switches.without(*switches.fixes, "media_cache", "checks", "byte_pixels", "chat_prefix")
    fingerprints = [state.family.processor_config(kind, {}).fingerprint for kind in KINDS]
    settings = processor.image_config, processor.video_config, list(switches.patches)
    case = repr([type(state.family.hf_processor), processor.hf_config.model_type, fingerprints, settings])
    if case not in _verdicts:
        # The trial gets a thread of its own, since this one may have an event loop running.
        with uncounted(), _thread_without_pinning() as thread, _thread_without_pinning() as loader:
            state = replace(state, workers=_OneThread(loader, 1), is_trial=True)
            comparing = _compare(_copy_on_cpu(processor, loader), state, switches)
            _verdicts[case] = thread.submit(asyncio.run, comparing).result()
    return _verdicts[case]


class _WithoutPinning(TorchFunctionMode):
    """SGLang 0.5 pins a video's frames, which would open a CUDA context on the first GPU."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return args[0] if function.__name__ == "pin_memory" else function(*args, **kwargs or {})


def _thread_without_pinning() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=_WithoutPinning().__enter__)


class _OneThread(Workers):
    """Runs a video's work in the loader's thread too."""

    async def run_video(self, function: Callable[[], _T], *, is_admitted: bool, pixels: int) -> _T:
        return await self.load(function)


def _copy_on_cpu(processor: Any, loader: ThreadPoolExecutor) -> upstream.Processor:
    """Returns SGLang's own class with the same settings.

    It stays off the GPU, which the scheduler is measuring.
    """
    base = processor.fastpath_base
    overrides = {
        "__module__": base.__module__,
        "gpu_image_decode": False,
        "gpu_video_decode": False,
        "video_preprocessing_device": "cpu",
        "keep_mm_features_on_device": False,
        "_fast_image_processor_device": lambda self, hf_processor: "cpu",
        "_prepare_mm_items_for_transport": lambda self, items: items,
    }
    copy: Any = object.__new__(type(base.__name__, (base,), overrides))
    vars(copy).update(vars(processor))
    copy.io_executor = loader
    copy.mm_processor_executor = None
    copy.mm_preprocess_cache = SimpleNamespace(enabled=False)
    return copy


async def _compare(processor: upstream.Processor, state: ProcessorState, switches: Switches) -> str | None:
    compare = partial(_compare_request, processor, state, switches)
    factor = state.family.processor_config("image", {}).factor
    # No model leaves the first size as it is. The second suits a checkpoint that does not resize.
    for size_hw in ((45, 70), (2 * factor, 3 * factor)):
        image, clip = _sample_media(size_hw)
        try:
            difference = await compare(image, None)
        except _StockRefuses as refusal:
            failure = str(refusal)
            continue
        with contextlib.suppress(_StockRefuses):  # it has no FFmpeg, or its settings need a fix
            return difference or await compare(image, clip)
        return None
    return None if processor.image_config else failure  # an image's settings, too, may need a fix


async def _compare_request(
    processor: upstream.Processor, state: ProcessorState, switches: Switches, image: str, clip: str | None
) -> str | None:
    text = f"image {state.family.placeholder('image')}"
    if clip:
        text += f"video {state.family.placeholder('video')}"
    text += "?"
    request = upstream.load(upstream.Requests).GenerateReqInput(
        text=text, video_data=[clip] if clip else None
    )
    try:
        expected = await _contents(
            processor, partial(processor.process_mm_data_async, [image], text, request)
        )
    except Exception as error:
        raise _StockRefuses(f"SGLang's processor raised {error!r:.200}") from error
    try:
        ctx = setup.request_context(state, processor, switches, text, [image], request)
        found = await _contents(processor, partial(process, ctx, _refuse_to_fall_back))
    except Exception as error:
        return f"our processor raised {error!r:.200}"
    for name, value in expected.items():
        if not _is_equal(found.get(name), value):
            return f"SGLang's processor gave another {name} than ours"
    return None


async def _refuse_to_fall_back() -> upstream.Output:
    raise RuntimeError("it would not take a plain request")


def _sample_media(size_hw: SizeHW) -> tuple[str, str]:
    """Returns the data URLs of an image, and of a clip whose frames are not all taken."""
    noise = np.random.default_rng(0).integers(0, 256, (11, *size_hw, 3), np.uint8)
    frames = [Image.fromarray(frame) for frame in noise]
    image, clip = io.BytesIO(), io.BytesIO()
    frames[0].save(image, "PNG")
    first, *rest = (frame.convert("L") for frame in frames)
    first.save(clip, "GIF", save_all=True, append_images=rest, duration=200)
    return _data_url(image), _data_url(clip)


def _data_url(file: io.BytesIO) -> str:
    return f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"


async def _contents(
    processor: upstream.Processor, prepare: Callable[[], Awaitable[upstream.Output]]
) -> dict[str, object]:
    """Returns all of a result, by names that a message can use."""
    with upstream.separate_media_budget():
        output = await prepare()
    if hasattr(processor, "finalize_cache_identities"):
        processor.finalize_cache_identities(output)
    found = {name: getattr(output, name) for name in _field_names(output) if name not in _NOT_COMPARED}
    found["number of items"] = len(output.mm_items)
    has_random_hashes = upstream.load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get()
    for item in output.mm_items:
        item.set_pad_value()
        for name in _field_names(item):
            if not (has_random_hashes and name in _HASH_FIELDS):
                found[f"{name} of the {item.modality.name.lower()}"] = getattr(item, name)
    return found


def _field_names(record: object) -> list[str]:
    return list(getattr(record, "__struct_fields__", None) or vars(record))


def _is_equal(ours: object, stocks: object) -> bool:
    if isinstance(stocks, torch.Tensor):
        return isinstance(ours, torch.Tensor) and ours.dtype == stocks.dtype and ours.equal(stocks)
    if isinstance(stocks, dict):
        if not isinstance(ours, dict) or ours.keys() != stocks.keys():
            return False
        return all(_is_equal(ours[key], stocks[key]) for key in stocks)
    return ours == stocks
