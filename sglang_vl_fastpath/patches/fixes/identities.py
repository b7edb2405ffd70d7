"""Keeps a corrected item from sharing the prefix cache with stock's version of it.

SGLang 1.0 hashes all that the model gets. SGLang 0.5 knows some images by their file's bytes, and a video by
its pixels without their timing.
"""

import dataclasses
import zlib
from typing import Any, cast

import torch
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


def of_videos(call: Call, output: upstream.Output) -> None:
    if not call.is_for("Qwen2_5_VLProcessor") or call.patch.traits["hashes_all_inputs"]:
        return
    if call.video_metadata and call.patch.sibling("video_time"):
        for item in cast(list[Any], output.mm_items):
            seconds = item.model_specific_data.get("second_per_grid_ts")
            if seconds is not None and torch.is_tensor(item.feature):
                item.set_pad_value()  # no other stage need have hashed it
            if seconds is not None and item.hash is not None:
                item.set_hash(_mixed(item.hash, seconds.tolist()))
                output.padded_input_ids = None  # the scheduler then pads with the new value


def _mixed(identity: int, more: object) -> int:
    return identity ^ zlib.crc32(repr(more).encode())
