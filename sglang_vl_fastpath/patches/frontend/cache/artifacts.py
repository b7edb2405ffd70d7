"""Qwen3-VL's requests with images alone, which SGLang already prepares one image at a time."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import ExifTags, Image

from sglang_vl_fastpath.media.cache.entries import Entry, Part
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.cache.plan import PLAN, Plan
from sglang_vl_fastpath.patches.frontend.grid_limit import check_total

_GRID = "image_grid_thw"


def snapshot(site: Site, self: upstream.Artifacts, source: object, modality: object) -> object:
    """Stock gets the bytes that were looked up, and does not read them again."""
    plan = PLAN.get()
    return plan.snapshots[id(source)] if plan and plan.snapshots else site.original(self, source, modality)


async def prepare(
    site: Site, self: upstream.Artifacts, media_data: Sequence[object], *args: object, **options: Any
) -> object:
    if (plan := PLAN.get()) is None or args or options.keys() - {"content_hashes"}:
        return await site.original(self, media_data, *args, **options)
    site.patch.tried()
    reads = (
        self.io_executor.submit(self.snapshot_media_source, one, self.artifact_modality) for one in media_data
    )
    plan.snapshots = dict(zip(map(id, media_data), await asyncio.gather(*map(asyncio.wrap_future, reads))))
    digests = [plan.snapshots[id(one)].content_digest for one in media_data]
    claimed = options.get("content_hashes") or digests
    if len(claimed) != len(digests) or any(a not in (None, b) for a, b in zip(claimed, digests)):
        return await site.original(self, media_data, **options)  # which says what is wrong with them
    names = [self._artifact_key(digest, one) for digest, one in zip(digests, media_data)]
    turns = [_orientation(plan.snapshots[id(one)].data) for one in media_data]
    keys = [plan.visit.key(name, "image", turn) for name, turn in zip(names, turns)]
    if new := await plan.visit.look_up(keys):
        given = dict(zip(keys, media_data))
        made = await site.original(self, [given[key] for key in new])
        await _keep(plan, dict(zip(new, made)))
    entries = [plan.visit.found[key] for key in keys]
    if site.patch.sibling("grid_limit"):
        check_total(sum(len(entry.feature) for entry in entries))
    artifact = sys.modules[type(self).__module__].QwenVLImagePreprocessArtifact
    return [
        artifact(
            digest, name, entry.identity, entry.feature, {_GRID: torch.tensor(entry.parts[0].data[_GRID])}
        )
        for digest, name, entry in zip(digests, names, entries)
    ]


def _orientation(image: object) -> object:
    """Stock turns a Pillow image by this tag, which its digest leaves out. A file's digest covers it."""
    return image.getexif().get(ExifTags.Base.Orientation) if isinstance(image, Image.Image) else None


async def _keep(plan: Plan, artifacts: dict[str, upstream.Artifact]) -> None:
    kept = {}
    for key, artifact in artifacts.items():
        feature = artifact.feature
        part = Part(key, len(feature), {_GRID: artifact.model_specific_data[_GRID].numpy()})
        plan.visit.found[key] = entry = Entry(feature, (part,), artifact.feature_hash)
        if feature.is_cpu or plan.should_leave_the_card((key,), feature.nbytes):
            kept[key] = entry

    def write() -> list[Entry]:
        return [plan.keep(replace(entry, feature=entry.feature.cpu())) for entry in kept.values()]

    for key, entry in zip(kept, await asyncio.to_thread(write) if kept else ()):
        plan.visit.found[key] = entry
        plan.visit.share(entry)
