"""Keeps a corrected item from sharing the prefix cache with stock's version of it.

SGLang 1.0 hashes all that the model gets. SGLang 0.5 knows some images by their file's bytes, and a video by
its pixels without their timing.
"""

import dataclasses
import zlib
from typing import Any

from PIL import Image

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call

_MARK = "sglang_vl_fastpath"


def as_corrected(image: Image.Image, original: Image.Image, fix: str) -> Image.Image:
    image.info = {key: value for key, value in original.info.items() if key == "exif"}
    image.info[_MARK] = f"{original.info.get(_MARK, '')}+{fix}"
    return image


def of_images(call: Call, entries: list[Any], made: list[Any]) -> list[Any]:
    """SGLang wants each of `made` under the key of its entry, whichever its identity has come from."""
    artifacts = [
        dataclasses.replace(one, artifact_key=entry.artifact_key) for one, entry in zip(made, entries)
    ]
    if call.patch.traits["hashes_all_inputs"]:
        return artifacts
    marks = [getattr(entry.media, "info", {}).get(_MARK) for entry in entries]
    return [
        dataclasses.replace(one, feature_hash=_mixed(one.feature_hash, mark)) if mark else one
        for one, mark in zip(artifacts, marks)
    ]


def before_sending(call: Call | None, items: list[upstream.Item]) -> None:
    """Under `cuda_ipc`, a video's pixels are out of reach once it has been handed to the transport."""
    for item in _timed(call, items) if call else ():
        if not item.feature.is_cpu:
            item.set_pad_value()


def of_videos(call: Call, output: upstream.Output) -> None:
    for item in _timed(call, output.mm_items):
        item.set_pad_value()  # no other stage need have hashed it
        item.set_hash(_mixed(item.hash, item.model_specific_data["second_per_grid_ts"].tolist()))
        output.padded_input_ids = None  # the scheduler then pads with the new value


def _timed(call: Call, items: list[upstream.Item]) -> list[Any]:
    """The videos whose corrected timing SGLang would leave out of their identity."""
    if call.patch.traits.get("hashes_all_inputs", True) or not call.is_for("Qwen2_5_VLProcessor"):
        return []
    is_corrected = call.video_metadata and call.patch.sibling("video_time")
    return [item for item in items if is_corrected and "second_per_grid_ts" in item.model_specific_data]


def _mixed(identity: int, more: object) -> int:
    return identity ^ zlib.crc32(repr(more).encode())
