"""Runs SGLang's loader twice: to read the bytes of all media, and then to decode only what is new.

Both times it is stock's own code, so that its permissions, limits and error messages hold.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast
from urllib.parse import unquote, urlparse

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.cache.sources import Source, identify
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.cache.plan import KINDS, Loading, Plan, Slot, current
from sglang_vl_fastpath.patches.frontend.grid_limit import check_total
from sglang_vl_fastpath.patches.frontend.workers import device_of

Media = dict[str, list[object]]  # as the request gives it, by kind


def load_image(site: Site, image_file: object, *args: object, **kwargs: object) -> object:
    def read(url: str | bytes) -> bytes:
        is_file_url = isinstance(url, str) and url.startswith("file://")
        return site.owner.get_image_bytes(unquote(urlparse(url).path) if is_file_url else url)

    loaded = _load(site, "image", image_file, read, lambda source: site.original(source, *args, **kwargs))
    return (loaded, None) if job.is_stand_in(loaded) else loaded


def load_video(site: Site, video_file: object, *args: object, **kwargs: object) -> object:
    read = site.owner._normalize_video_input
    return _load(site, "video", video_file, read, lambda source: site.original(source, *args, **kwargs))


def _load(
    site: Site,
    kind: str,
    given: object,
    read: Callable[[Any], bytes | str],
    decode: Callable[[object], object],
) -> object:
    if not (plan := current()) or not (loading := plan.loading):
        return decode(given)
    name = kind, id(given)
    if loading.to_decode is None:
        loading.sources[name] = identify(read(_url(given)))
    elif name in loading.to_decode:
        content = loading.sources[name].content
        if isinstance(content, str):
            return decode(given)
        is_counted = site.patch.traits["budgets_media_bytes"]  # they were, when they were read
        with (
            load(upstream.MediaBudget).decoding_admitted_media(content)
            if is_counted
            else contextlib.nullcontext()
        ):
            return decode(content)
    return job.stand_in()


async def fast_load_mm_data(site: Site, self: upstream.Caching, *args: object, **options: Any) -> object:
    """SGLang takes this way when the prompt has a mark for each image and video."""
    plan = current()
    media = {kind: options.get(f"{kind}_data") or [] for kind in KINDS}
    if plan is None or args or options.get("audio_data") or not any(media.values()):
        return await site.original(self, *args, **options)
    if isinstance(options["prompt"], list):
        options["prompt"] = self._tokenizer.decode(options["prompt"])
    if reason := _uncovered(self, options["prompt"], media):
        site.patch.step_aside(reason)
        return await site.original(self, **options)
    site.patch.ran()
    plan.loading = loading = Loading()
    loaded: upstream.Loaded = await site.original(self, **options)
    await _look_up(plan, self, {k: [loading.sources[k, id(one)] for one in media[k]] for k in KINDS})
    loading.to_decode = {
        (k, id(one)) for k in KINDS for one, slot in zip(media[k], plan.slots[k]) if slot.is_new
    }
    if loading.to_decode:
        loaded = await site.original(self, **options)
    _stand_in_for_the_known(plan, loaded)
    return loaded


def _url(given: object) -> object:
    return getattr(given, "url", given)


def _uncovered(owner: upstream.Caching, prompt: str, media: Media) -> str | None:
    if not all(isinstance(_url(one), str | bytes) for some in media.values() for one in some):
        return "the media is decoded or preprocessed already"
    if any(prompt.count(getattr(owner._processor, f"{kind}_token")) != len(media[kind]) for kind in KINDS):
        return "the prompt does not have one pad token for each image and video"
    return None


async def _look_up(plan: Plan, owner: upstream.Caching, sources: dict[str, list[Source]]) -> None:
    if getattr(owner, "artifact_modality", None) and owner.mm_preprocess_cache.enabled:
        # SGLang's own cache keeps this model's images, and nothing is to be kept twice.
        sources["image"] = [source._replace(digest=None) for source in sources["image"]]
    keys = {
        kind: [
            plan.visit.key(source.digest, kind, _options(given), _shared(owner, plan.request, kind))
            for source, given in zip(sources[kind], getattr(plan.request, f"{kind}_data") or (), strict=True)
        ]
        for kind in KINDS
    }
    new = set(await plan.visit.look_up([*keys["image"], *keys["video"]], slow=keys["video"]))
    for kind in KINDS:
        plan.slots[kind] = []
        for key, source in zip(keys[kind], sources[kind]):
            plan.slots[kind].append(Slot(key, source, key in new))
            new.discard(key)
    if plan.patch.sibling("grid_limit"):  # what is known costs a client nothing to name a thousand times
        found = plan.visit.found
        check_total(sum(found[key].part(key).rows for some in keys.values() for key in some if key in found))


def _options(given: object) -> object:
    return load(upstream.Identities).media_preprocess_kwargs(given, defaults={"detail": "auto"})


def _shared(owner: upstream.Caching, request: upstream.Request, kind: str) -> object:
    """What an item's result owes to the rest of its request."""
    videos = cast(Sequence[object], request.video_data or ())
    if kind == "image":  # beside a video, GLM prepares images on the CPU
        return (videos and owner.video_preprocessing_device) or device_of(owner)
    has_a_budget = getattr(owner._processor.video_processor, "max_image_tokens", None)
    return [_options(video) for video in videos] if has_a_budget else None


def _stand_in_for_the_known(plan: Plan, loaded: upstream.Loaded) -> None:
    """Stock reads the size of each image, to count its tokens."""
    sizes = {}
    for kind, media in (("image", loaded.images), ("video", loaded.videos)):
        for place, (key, _, is_new) in enumerate(plan.slots[kind]):
            if is_new:
                sizes[key] = size_of(media[place]) if kind == "image" else ()
            else:
                media[place] = job.stand_in(
                    *(sizes[key] if key in sizes else plan.visit.found[key].part(key).size)
                )


def size_of(image: Any) -> tuple[int, ...]:
    return tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else (image.height, image.width)
