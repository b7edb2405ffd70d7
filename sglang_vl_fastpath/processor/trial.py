"""Guards the processor by its behaviour: tiny media must come out of our path as it does out of SGLang's."""

import asyncio
import base64
import contextlib
import io
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from sglang_vl_fastpath.patcher.applied import AppliedPatch, uncounted
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import serving, upstream
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.setup import Setup
from sglang_vl_fastpath.processor.switches import FIXES, Switches
from sglang_vl_fastpath.processor.workers import Workers

_NOT_COMPARED = ("mm_items", "padded_input_ids")  # the scheduler pads a prompt that comes without the second
_HASHES = ("hash", "identity", "pad_value", "pad_values")
_verdicts: dict[str, str | None] = {}  # a process may build the same processor again


def difference(owner: Any, patch: AppliedPatch, setup: Setup) -> str | None:
    """What differs, or None."""
    switches = Switches.around(patch).without(*FIXES, "media_cache", "checks", "byte_pixels", "chat_prefix")
    forms = [rules.form.settings for rules in setup.job(owner, switches, False, False).rules.values()]
    case = repr(
        [type(setup.family), owner.hf_config.model_type, forms, owner.video_config, [*switches.patches]]
    )
    if case not in _verdicts:
        # In a thread, since this one may have an event loop running.
        with uncounted(), _thread() as thread, _thread() as loaders:
            twin = _on_the_cpu(owner, loaders)
            own = replace(setup, workers=_OneThread(loaders, 1, None, 1, None))
            _verdicts[case] = thread.submit(asyncio.run, _compare(twin, patch, own, switches)).result()
    return _verdicts[case]


class _WithoutPinning(TorchFunctionMode):
    """SGLang 0.5 pins a video's frames, which would open a CUDA context on the first GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function.__name__ == "pin_memory" else function(*args, **kwargs or {})


def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=_WithoutPinning().__enter__)


class _OneThread(Workers):
    async def decode(self, function: Callable[[], Any], is_admitted: bool, pixels: int) -> Any:
        return await self.load(function)


def _on_the_cpu(owner: Any, loaders: ThreadPoolExecutor) -> Any:
    """SGLang's own class with the same settings, off the card, where the scheduler is sizing its pool."""
    base = owner.fastpath_base
    settings = {
        "__module__": base.__module__,
        "fastpath_base": base,
        "gpu_image_decode": False,
        "gpu_video_decode": False,
        "video_preprocessing_device": "cpu",
        "keep_mm_features_on_device": False,
        "_fast_image_processor_device": lambda self, processor: "cpu",
        "_prepare_mm_items_for_transport": lambda self, items: items,
    }
    twin: Any = object.__new__(type(base.__name__, (base,), settings))
    vars(twin).update(vars(owner))
    twin.io_executor, twin.mm_processor_executor = loaders, None
    twin.mm_preprocess_cache = SimpleNamespace(enabled=False)
    return twin


async def _compare(twin: Any, patch: AppliedPatch, setup: Setup, switches: Switches) -> str | None:
    # No model leaves the first size as it is. The second suits a checkpoint that does not resize.
    side = setup.family.form("image", {}).factor
    for size in ((45, 70), (2 * side, 3 * side)):
        image, clip = _media(size)
        compare = partial(_compare_one, twin, patch, setup, switches)
        try:
            found = await compare({"image": [image], "video": []})
        except _StockRefuses as refusal:
            failure = str(refusal)
            continue
        with contextlib.suppress(_StockRefuses):  # without FFmpeg, or under settings that need a fix
            return found or await compare({"image": [image], "video": [clip]})
        return None
    return None if twin.image_config else failure  # under such settings, too, stock may need a fix


class _StockRefuses(Exception):
    pass


async def _compare_one(
    twin: Any, patch: AppliedPatch, setup: Setup, switches: Switches, media: dict[str, list[Any]]
) -> str | None:
    text = "".join(f"{kind} {setup.family.placeholder(kind)}" for kind, some in media.items() if some) + "?"
    request = load(upstream.Requests).GenerateReqInput(text=text, video_data=media["video"] or None)
    try:
        expected = await _contents(twin, partial(twin.process_mm_data_async, media["image"], text, request))
    except Exception as error:
        raise _StockRefuses(f"SGLang's processor raised {error!r:.200}") from error
    call = Call(twin, patch, setup.family, switches, text, media, request)
    try:
        found = await _contents(twin, partial(serving.serve, call, setup, _left_to_stock))
    except Exception as error:
        return f"our processor raised {error!r:.200}"
    if differing := [name for name in expected if not _is_equal(found.get(name), expected[name])]:
        return f"SGLang's processor gave another {differing[0]} than ours"
    return None


async def _left_to_stock() -> upstream.Output:
    raise RuntimeError("it would not take a plain request")


def _media(size: tuple[int, int]) -> tuple[str, str]:
    """An image, and a clip whose frames are not all taken."""
    noise = np.random.default_rng(0).integers(0, 256, (11, *size, 3), np.uint8)
    first, *rest = (Image.fromarray(frame) for frame in noise)
    first.save(image := io.BytesIO(), "PNG")
    first.convert("L").save(
        clip := io.BytesIO(),
        "GIF",
        save_all=True,
        append_images=[one.convert("L") for one in rest],
        duration=200,
    )
    return tuple(f"data:;base64,{base64.b64encode(file.getvalue()).decode()}" for file in (image, clip))  # type: ignore[return-value]


async def _contents(owner: Any, process: Callable[[], Awaitable[upstream.Output]]) -> dict[str, object]:
    """All of a result, by names that a message can use."""
    with upstream.own_budget():
        output: Any = await process()
    if hasattr(owner, "finalize_cache_identities"):
        owner.finalize_cache_identities(output)
    found = {name: getattr(output, name) for name in _fields(output) if name not in _NOT_COMPARED}
    found["number of items"] = len(output.mm_items)
    for item in output.mm_items:
        item.set_pad_value()
        kind, names = item.modality.name.lower(), _fields(item)
        if load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
            names = [name for name in names if name not in _HASHES]
        found |= {f"{name} of the {kind}": getattr(item, name) for name in names}
    return found


def _fields(value: Any) -> list[str]:
    return list(getattr(value, "__struct_fields__", None) or vars(value))


def _is_equal(ours: Any, stocks: Any) -> bool:
    if isinstance(stocks, torch.Tensor):
        return isinstance(ours, torch.Tensor) and ours.dtype == stocks.dtype and ours.equal(stocks)
    if isinstance(stocks, dict):
        return ours.keys() == stocks.keys() and all(_is_equal(ours[key], stocks[key]) for key in stocks)
    return ours == stocks
