"""Runs SGLang's loader twice: to read the bytes of all media, and then to decode only what is new.

Both times it is stock's own code, so that its permissions, limits and error messages hold.
"""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast
from urllib.parse import unquote, urlparse

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.cache.sources import Snapshot, Source
from sglang_vl_fastpath.media.cache.worth import has_few_pixels, is_tiny
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import size_of
from sglang_vl_fastpath.patches.frontend.cache.plan import KINDS, PLAN, Loading, Name, Plan, Read, Slot
from sglang_vl_fastpath.patches.frontend.workers import device_of

Options = dict[str, Any]  # the loader's arguments
Loader = Callable[[], Awaitable[upstream.Loaded]]


def covered(
    patch: AppliedPatch, owner: upstream.Caching, args: Sequence[object], options: Options
) -> Plan | None:
    """The request's plan, if the cache can serve it. This decodes a prompt of ids in `options`."""
    media = _media(options)
    if (plan := PLAN.get()) is None or args or options.get("audio_data") or not any(media.values()):
        return None
    if isinstance(options["prompt"], list):
        options["prompt"] = owner._tokenizer.decode(options["prompt"])
    pads = {kind: options["prompt"].count(getattr(owner._processor, f"{kind}_token")) for kind in KINDS}
    if not all(isinstance(_url(one), str | bytes) for some in media.values() for one in some):
        patch.step_aside("the media is decoded or preprocessed already")
    elif any(pads[kind] != len(media[kind]) for kind in KINDS):
        patch.step_aside("the prompt does not have one pad token for each image and video")
    else:
        patch.tried()
        return plan
    return None


async def read(plan: Plan, loader: Loader) -> upstream.Loaded:
    plan.loading = Loading()
    return await loader()


def has_only_tiny_images(plan: Plan) -> bool:
    """Those are decoded as they are read, and never kept."""
    assert plan.loading
    return all(one.tiny_image is not None for one in plan.loading.reads.values())


async def look_up(plan: Plan, owner: upstream.Caching, options: Options) -> None:
    assert plan.loading
    # SGLang's own cache may keep this model's images, and nothing is to be kept twice.
    has_its_own = getattr(owner, "artifact_modality", None) and owner.mm_preprocess_cache.enabled
    keyed: dict[str, list[tuple[str, Source]]] = {}
    tiny: set[str] = set()
    for kind, media in _media(options).items():
        is_private = kind == "image" and has_its_own
        shared, keyed[kind] = (_shared(owner, plan.request, kind), is_private and uuid.uuid4().hex), []
        for one, given in zip(media, getattr(plan.request, f"{kind}_data") or (), strict=True):
            source, tiny_image = plan.loading.reads[kind, id(one)]
            keyed[kind].append((key := plan.visit.key(source.digest, kind, _options(given), shared), source))
            if is_private or source.digest is None:
                plan.passing.add(key)
            if tiny_image is not None:
                tiny.add(key)
    new = {
        *tiny,
        *await plan.visit.look_up([key for some in keyed.values() for key, _ in some if key not in tiny]),
    }
    for kind, some in keyed.items():
        plan.slots[kind] = []
        for key, source in some:
            plan.slots[kind].append(Slot(key, source, key in new))
            new.discard(key)
    plan.check_size()  # what is known costs a client nothing to name a thousand times


async def decode_the_new(
    plan: Plan, options: Options, loader: Loader, loaded: upstream.Loaded
) -> upstream.Loaded:
    assert plan.loading
    wanted: dict[Name, list[Slot]] = {}
    plan.loading.to_decode = wanted
    for kind, media in _media(options).items():
        for one, slot in zip(media, plan.slots[kind]):
            if slot.is_new:
                wanted.setdefault((kind, id(one)), []).append(slot)
    if wanted:
        loaded = await loader()
    for kind, media in (("image", loaded.images), ("video", loaded.videos)):
        _stand_in_for_the_known(plan, kind, media, _media(options)[kind])
    return loaded


def fetch(kind: str, loaders: Any, url: Any) -> bytes | str:
    """An item's bytes, or the path of a video, under the permissions of SGLang's module `loaders`."""
    if kind == "video":
        return loaders._normalize_video_input(url)
    is_file_url = isinstance(url, str) and url.startswith("file://")
    return loaders.get_image_bytes(unquote(urlparse(url).path) if is_file_url else url)


def image(site: Site, given: object, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, Any]:
    def decode(source: object) -> Any:
        with job.timing(image=1):
            return site.original(source, *args, **kwargs)

    loaded = _load("image", given, site.owner, decode)
    return (loaded, None) if job.is_stand_in(loaded) else loaded


def video(site: Site, video_file: object, *args: object, **kwargs: object) -> object:
    return _load("video", video_file, site.owner, lambda source: site.original(source, *args, **kwargs))


def _load(kind: str, given: object, loaders: object, decode: Callable[[object], Any]) -> Any:
    """One item in one of the two runs, in one of SGLang's loader threads."""
    if not (plan := PLAN.get()) or not (loading := plan.loading):
        return decode(given)
    name = kind, id(given)
    if loading.to_decode is None:
        content = fetch(kind, loaders, _url(given))
        if kind == "image" and isinstance(content, bytes) and is_tiny(content):
            with _paid_for(plan):
                loading.reads.setdefault(name, Read(Source(None, content), decode(content)))
        else:  # of several reads for one name, which may differ, the first counts for all
            loading.reads.setdefault(name, Read(loading.identify(content)))
    if (tiny_image := loading.reads[name].tiny_image) is not None:
        return tiny_image
    if loading.to_decode is not None and (slot := loading.next_to_decode(name)):
        with _paid_for(plan):
            return _decode(plan, slot, decode, partial(decode, given))
    return loading.stand_in


def _paid_for(plan: Plan) -> Any:
    """The request's budget of bytes has been charged for reading an item, and must not be for decoding it."""
    has_a_budget = plan.patch.traits["budgets_media_bytes"]
    return load(upstream.MediaBudget).media_budget() if has_a_budget else contextlib.nullcontext()


def _decode(plan: Plan, slot: Slot, decode: Callable[[object], Any], as_stock: Callable[[], Any]) -> Any:
    """Decode the very bytes that were digested. Otherwise the result is for this request alone."""
    assert plan.loading
    source = slot.source
    content = plan.loading.contents.get(source.digest)  # an upload in the same request may have these bytes
    if source.path is None:
        return decode(source.content)
    try:
        if content is not None:
            return decode(content)
        if snapshot := Snapshot.of(source):
            reader = decode(snapshot.path)
            reader.fastpath_snapshot = snapshot  # which lasts while the reader or a copy of it does
            return reader
    except OSError as error:
        plan.patch.step_aside(f"a large video file cannot be copied ({error.strerror})")
    except ValueError:
        pass  # FFmpeg may need the file's name to tell its format. Otherwise stock says what is wrong
    # Any slot with this file may get this reader.
    plan.passing.update(other.key for other in plan.slots["video"] if other.source is source)
    return as_stock()


def _media(options: Options) -> dict[str, list[object]]:
    return {kind: options.get(f"{kind}_data") or [] for kind in KINDS}


def _url(given: object) -> object:
    return getattr(given, "url", given)  # and not a dict's, which SGLang's loader refuses


def _options(given: object) -> object:
    return load(upstream.Identities).media_preprocess_kwargs(given, defaults={"detail": "auto"})


def _shared(owner: upstream.Caching, request: upstream.Request, kind: str) -> object:
    """What an item's result owes to the rest of its request."""
    videos = cast(Sequence[object], request.video_data or ())
    if kind == "image":  # beside a video, GLM prepares images on the CPU
        return (videos and owner.video_preprocessing_device) or device_of(owner)
    has_a_budget = getattr(owner._processor.video_processor, "max_image_tokens", None)
    return [_options(video) for video in videos] if has_a_budget else None


def _stand_in_for_the_known(plan: Plan, kind: str, media: list[object], given: list[object]) -> None:
    """Stock reads the size of each image, to count its tokens."""
    # Where a request names one object several times, any of its threads may have been the one to decode it.
    decoded: dict[int, list[object]] = {}
    for one, result in zip(given, media or ()):
        if not job.is_stand_in(result):
            decoded.setdefault(id(one), []).append(result)
    sizes = {}
    for place, (key, _, is_new) in enumerate(plan.slots[kind]):
        if is_new:
            media[place] = decoded[id(given[place])].pop()
            sizes[key] = size_of(media[place]) if kind == "image" else ()
            if kind == "image" and has_few_pixels(*sizes[key]):  # in a format whose header was not read
                plan.passing.add(key)
        else:
            media[place] = job.stand_in(
                *(sizes[key] if key in sizes else plan.visit.found[key].part(key).size)
            )
