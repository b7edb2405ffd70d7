"""Makes the processor's result from new and known media, without tokenising long runs of pads."""

import copy
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature

from sglang_vl_fastpath.media import job, placeholders
from sglang_vl_fastpath.media.cache.entries import Entry, Part
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import pixels_by_kind, size_of
from sglang_vl_fastpath.patches.frontend.cache.plan import FEATURES, KINDS, Plan, in_force

_DATA = {"image": ("image_grid_thw",), "video": ("video_grid_thw", "second_per_grid_ts")}


def process_mm_data(site: Site, self: upstream.Caching, *args: object, **options: Any) -> object:
    if not (plan := in_force()):
        return site.original(self, *args, **options)
    processor, prompt = options.get("processor") or self._processor, options["input_text"]
    if plan.has_new_media:
        _prepare_the_new(site, self, plan, processor, options)
        plan.check_size()
    parts = {k: [plan.visit.found[slot.key].part(slot.key) for slot in plan.slots[k]] for k in KINDS}
    if images := options.get("images"):  # from whose sizes stock goes on to count a prompt's tokens
        images[:] = [job.stand_in(*part.size) for part in parts["image"]]
    ids = _ids(self, processor, prompt, parts, options)
    result = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for kind, some in parts.items():
        if some:
            # Rows without columns, for stock to cut into items
            result[FEATURES[kind]] = torch.empty((sum(part.rows for part in some), 0), device="cpu")
            result |= {
                name: torch.from_numpy(np.concatenate([p.data[name] for p in some])) for name in some[0].data
            }
    return BatchFeature(result)


def _prepare_the_new(
    site: Site, owner: upstream.Caching, plan: Plan, processor: Any, options: Mapping[str, Any]
) -> None:
    is_new = {kind: [slot.is_new for slot in plan.slots[kind]] for kind in KINDS}
    new = {f"{kind}s": list(compress(options[f"{kind}s"], is_new[kind])) for kind in KINDS}
    changes: dict[str, object] = {"input_text": "", "return_metadata": True}
    if options.get("video_metadata"):
        changes["video_metadata"] = list(compress(options["video_metadata"], is_new["video"])) or None
    if plan.slots["video"] and not new["videos"] and (device := owner.video_preprocessing_device):
        owner = copy.copy(owner)  # stock would have prepared these images where it prepares the video
        vars(owner)["_fast_image_processor_device"] = lambda processor: device
    with job.timing(**pixels_by_kind(**new)):
        result = site.original(owner, **{**options, **new, **changes})
    for kind in KINDS:
        if keys := [slot.key for slot in plan.slots[kind] if slot.is_new]:
            parts = (
                _part(processor, result, kind, place, key, new[f"{kind}s"][place])
                for place, key in enumerate(keys)
            )
            plan.visit.found |= dict.fromkeys(keys, Entry(result[FEATURES[kind]], tuple(parts)))


def _part(processor: Any, result: Mapping[str, Any], kind: str, place: int, key: str, media: object) -> Part:
    data = {name: result[name][place : place + 1].numpy() for name in _DATA[kind] if name in result}
    text = getattr(processor, f"replace_{kind}_token")(result, place)
    placeholder = placeholders.shorten(text, (processor.image_token, processor.video_token))
    return Part(
        key, int(data[_DATA[kind][0]].prod()), data, placeholder, size_of(media) if kind == "image" else ()
    )


def _ids(
    owner: upstream.Caching,
    processor: Any,
    prompt: str,
    parts: Mapping[str, Sequence[Part]],
    options: Mapping[str, Any],
) -> torch.Tensor:
    text, runs = placeholders.fill(
        prompt,
        {getattr(processor, f"{kind}_token"): [part.placeholder for part in parts[kind]] for kind in KINDS},
    )
    start = processor.tokenizer.bos_token
    has_its_start = owner._tokenizer_auto_adds_specials and start and prompt.startswith(start)
    [ids] = processor(
        text=[text],
        add_special_tokens=options.get("add_special_tokens", not has_its_start),
        return_mm_token_type_ids=False,
    )["input_ids"]
    return torch.from_numpy(
        placeholders.expand(ids, (processor.image_token_id, processor.video_token_id), runs)
    )[None]
