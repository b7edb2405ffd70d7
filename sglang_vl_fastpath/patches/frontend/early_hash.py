"""Hashes a video's features in a thread here, so that no scheduler stops for that."""

import asyncio

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream


async def of_videos(patch: AppliedPatch | None, request: upstream.Request, output: upstream.Output) -> None:
    # SGLang 0.5 takes the caller's own hashes in their place.
    if patch is None or not request.video_data or getattr(request, "mm_hashes", None):
        return
    unhashed = [item for item in output.mm_items if item.pad_value is None]
    on_the_host = all(torch.is_tensor(item.feature) and item.feature.is_cpu for item in output.mm_items)

    def hash_all() -> None:
        for item in unhashed:
            item.set_pad_value()

    if unhashed and patch.takes(on_the_host):
        await asyncio.to_thread(hash_all)
