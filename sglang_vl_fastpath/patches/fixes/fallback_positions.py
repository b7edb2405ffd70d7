"""The scheduler works out M-RoPE positions itself when a request arrives without them.

Stock forgets Qwen2.5-VL's video timing there, and all but GLM's last image and video. It also looks for pad
tokens in ids whose pads the scheduler has already replaced by hashes.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream

_GRIDS = ("image_grid_thw", "video_grid_thw")


def qwen(site: Site, self: Any, input_ids: Sequence[int], mm_items: list[upstream.Item]) -> object:
    if not site.patch.cares_about("fallback_positions"):
        return site.original(self, input_ids, mm_items)
    ids, seconds = _with_pads(self, input_ids, mm_items), _joined(mm_items, "second_per_grid_ts")
    if (ids == list(input_ids) and seconds is None) or not site.patch.corrects("fallback_positions"):
        return site.original(self, input_ids, mm_items)
    positions, delta = load(upstream.Positions).MRotaryEmbedding.get_rope_index(
        spatial_merge_size=self.spatial_merge_size,
        image_token_id=self.mm_tokens.image_token_id,
        video_token_id=self.mm_tokens.video_token_id,
        vision_start_token_id=self.vision_start_token_id,
        model_type=self.model_type,
        tokens_per_second=self._tokens_per_second,
        input_ids=torch.tensor([ids]),
        second_per_grid_ts=seconds,
        **{name: _joined(mm_items, name) for name in _GRIDS},
    )
    return positions.squeeze(1), delta


def glm(site: Site, self: Any, input_ids: Sequence[int], mm_items: list[upstream.Item]) -> object:
    if not site.patch.cares_about("fallback_positions"):
        return site.original(self, input_ids, mm_items)
    ids = _with_pads(self, input_ids, mm_items)
    has_several = any(sum(name in item.model_specific_data for item in mm_items) > 1 for name in _GRIDS)
    if (ids == list(input_ids) and not has_several) or not site.patch.corrects("fallback_positions"):
        return site.original(self, input_ids, mm_items)
    everything = SimpleNamespace(model_specific_data={name: _joined(mm_items, name) for name in _GRIDS})
    return site.original(self, ids, [everything])


def _with_pads(owner: Any, input_ids: Sequence[int], items: list[upstream.Item]) -> list[int]:
    ids = list(input_ids)
    for item in items:
        for first, last in item.offsets or ():
            ids[first : last + 1] = [owner.mm_tokens.get_token_id_by_modality(item.modality)] * (
                last + 1 - first
            )
    return ids


def _joined(items: list[upstream.Item], name: str) -> torch.Tensor | None:
    values = [item.model_specific_data.get(name) for item in items]
    tensors = [torch.as_tensor(value) for value in values if value is not None]
    return torch.cat(tensors) if tensors else None
