"""An SGLang plugin for the servers of the tests and tools, stock ones too.

`environment.py` copies this file out of the package, so it must import nothing from the package.
"""

import os
import sys
from typing import Any

import wrapt

CACHE_SCALE = "FASTPATH_PROBE_CACHE_SCALE"
MARK = "fastpath-probe[pid {}] encodes {}"
COUNT_FRAMES = "FASTPATH_PROBE_FRAMES"
FRAMES_MARK = "fastpath-probe decodes {} frames"
FIX_MARK = "fastpath-probe sees {} act"
_PATCHES_A_TOKEN = 4


def activate() -> None:
    wrapt.register_post_import_hook(_watch, "sglang.srt.managers.mm_schedule")
    wrapt.register_post_import_hook(_scale_cache, "sglang.srt.mem_cache.multimodal_cache")
    wrapt.register_post_import_hook(_watch_fixes, "sglang_vl_fastpath.patcher.applied")
    if os.environ.get(COUNT_FRAMES):
        wrapt.register_post_import_hook(_watch_frames, "torchcodec.decoders")


def _watch_fixes(module: Any) -> None:
    """The package's own log names a fix only the first time."""

    @wrapt.patch_function_wrapper(module, "AppliedPatch.count_fast")
    def _(ran: Any, patch: Any, _args: Any, _kwargs: Any) -> None:
        if patch.record.kind == "fix":
            os.write(sys.stderr.fileno(), f"{FIX_MARK.format(patch.record.name)}\n".encode())
        ran()


def _watch_frames(module: Any) -> None:
    @wrapt.patch_function_wrapper(module, "VideoDecoder.get_frames_at")
    def _(decode: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        frames = decode(*args, **kwargs)
        os.write(sys.stderr.fileno(), f"{FRAMES_MARK.format(len(frames.data))}\n".encode())
        return frames


def _watch(module: Any) -> None:
    """Each of SGLang's three ways to encode moves its items just before it calls the tower."""

    @wrapt.patch_function_wrapper(module, "_move_items_to_device")
    def _(move: Any, _instance: None, args: Any, kwargs: Any) -> Any:
        if count := sum(map(_share, args[0])):
            os.write(sys.stderr.fileno(), f"{MARK.format(os.getpid(), count)}\n".encode())
        return move(*args, **kwargs)


def _share(item: Any) -> float:
    """How much of the item is encoded. A slice of a video has its own grid, and the whole video's tokens."""
    data = item.model_specific_data
    if "video_grid_thw" not in data:
        return item.feature is not None or bool(data)  # not the empty items of a trial run
    # The package's marks say that an item is a video's start, or one of a list's time steps.
    tokens = data.get("fastpath_whole_rows") or sum(last + 1 - first for first, last in item.offsets)
    tokens *= data.get("fastpath_step", (0, 1))[1]
    return min(int(data["video_grid_thw"].prod(-1).sum()) / _PATCHES_A_TOKEN / tokens, 1)


def _scale_cache(module: Any) -> None:
    """A generated model's embeddings are narrow, so its cache shrinks to the real one's tokens."""

    @wrapt.patch_function_wrapper(module, "MultiModalStaticCache.__init__")
    def _(build: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        return build(*(int(size * float(os.environ.get(CACHE_SCALE, 1))) for size in args), **kwargs)
