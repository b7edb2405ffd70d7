"""A request's path through the HTTP process, from top to bottom.

    check, correct, read, look up, admit, decode, resize, keep, send

SGLang's own code leads the request. Each function here is our one wrapper around one of its steps, and runs
the stages that are switched on. `site.patch.sibling(name)` is None for a stage that is off. Resizing is
transformers' step, which `pixels.py` takes over. Sending comes after all this, in `cache/sending.py`
for a kept feature and in `transport.py` for any other.
"""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, cast

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import pixels_by_kind
from sglang_vl_fastpath.patches.fixes import frame_times, identities, own_ids, video_limits
from sglang_vl_fastpath.patches.fixes.call import CALL
from sglang_vl_fastpath.patches.frontend import (
    byte_pixels,
    corrections,
    early_hash,
    event_loop,
    glm_video,
    grid_limit,
    qwen_video,
)
from sglang_vl_fastpath.patches.frontend.cache import keeping, loading, plan
from sglang_vl_fastpath.patches.frontend.checks import around
from sglang_vl_fastpath.patches.frontend.workers import discarded_on_error
from sglang_vl_fastpath.patches.reporting import figures


async def request(site: Site, self: upstream.Processor, *args: object, **kwargs: Any) -> object:
    """Around all of the steps below."""
    if (asked := cast(upstream.Request | None, kwargs.get("request_obj"))) is None:
        return await site.original(self, *args, **kwargs)
    call = corrections.begin(_own(site, "corrections"), self, args, kwargs)
    tables = byte_pixels.tables_for(site.patch.sibling("byte_pixels"), self)
    with (
        figures.counted() as tally,
        job.JOB.holding(replace(job.current(), tables=tables, tally=tally)),
        CALL.holding(call),
    ):
        with around.naming_the_cause(call):
            if call:
                around.check_request(call)  # check
                kwargs = corrections.of_the_request(call, kwargs)  # correct
            work = partial(_prepare, site, call.owner if call else self, args, kwargs)
            output = await event_loop.serve(_own(site, "media"), self, asked, work)
        if call:
            with discarded_on_error(self, output):
                around.check_result(call, output, asked)
                corrections.of_the_result(call, output, asked)
    return output


async def _prepare(
    site: Site, owner: upstream.Processor, args: tuple[object, ...], kwargs: dict[str, Any]
) -> upstream.Output:
    asked = kwargs["request_obj"]
    with keeping.visit(site.patch.sibling("media_cache"), owner, asked, kwargs.get("input_text")) as visit:
        output: upstream.Output = await site.original(owner, *args, **kwargs)  # read ... resize
        with discarded_on_error(owner, output):
            await keeping.finish(visit)  # keep
    if type(owner) is site.patch.subject:  # a subclass may add to an item's identity after this
        await early_hash.of_videos(site.patch.sibling("early_hash"), asked, output)
    return output


async def load(site: Site, self: upstream.Loader, *args: object, **kwargs: object) -> object:
    if limit := site.patch.sibling("grid_limit"):
        grid_limit.check_own_grids(limit, args, kwargs)
    loaded: upstream.Loaded = await site.original(self, *args, **kwargs)  # which calls the next two
    await event_loop.admit(loaded)  # admit: only now, so that a slow download holds no room
    if (call := CALL.get()) and call.is_glm:
        await corrections.of_glms_videos(call, loaded)
    return loaded


async def load_each(site: Site, self: upstream.Caching, *args: object, **options: Any) -> object:
    """SGLang takes this way when the prompt has a mark for each item. Only then can the cache serve."""
    if not (visit := loading.covered(site.patch, self, args, options)):
        return await site.original(self, *args, **options)
    stock = partial(site.original, self, **options)
    loaded = await loading.read(visit, stock)  # read
    if loading.has_only_tiny_images(visit):
        return loaded
    await loading.look_up(visit, self, options)  # look up
    return await loading.decode_the_new(visit, options, stock, loaded)  # decode images, and open videos


def load_image(site: Site, image_file: object, *args: object, **kwargs: object) -> object:
    """In one of SGLang's loader threads."""
    image, size = loading.image(site, image_file, args, kwargs)
    return corrections.of_an_image(CALL.get(), image), size


async def decode_qwen_video(site: Site, vr: upstream.Reader, *args: object, **kwargs: Any) -> object:
    call = None if args else CALL.get()
    if job.is_stand_in(vr):
        # The cache has it. Without metadata, stock would give the request's other videos different options.
        frames, metadata = cast(object, vr), cast(object, {})
    else:
        video = await corrections.of_a_qwen_video(call, vr, kwargs) if call else corrections.Video(vr)
        frames, metadata = await qwen_video.decode(site, video.reader, video.recipe, args, kwargs)  # decode
        metadata = frame_times.stamped(metadata, video.times)
    if call:
        call.video_metadata.append(metadata)
    return frames, metadata


def decode_glm_video(
    site: Site, vr: upstream.Reader, video_config: Any = None, video_processor: Any = None
) -> object:
    """In one of SGLang's loader threads."""
    video = corrections.Video(vr)
    if call := CALL.get():
        video, video_config, video_processor = corrections.of_a_glm_video(
            call, vr, video_config, video_processor
        )
    with job.timing(video=1):
        frames, metadata = glm_video.decode(site, vr, video_config, video_processor)  # decode
        frames = video_limits.resized_for_glm(frames, video_config)
    return frames, frame_times.stamped(metadata, video.times)


async def choose_a_thread(site: Site, self: upstream.Processor, *args: object, **kwargs: object) -> object:
    """Where `combine` runs."""
    if (visit := plan.in_force()) and visit.has_little_to_do:  # which must not queue behind others' videos
        return self.process_and_combine_mm_data(*args, **kwargs)
    if (claim := job.current().admitted) and not claim.workers.combines_on_the_loop:
        return await claim.run(self.process_and_combine_mm_data, *args, **kwargs)
    return await site.original(self, *args, **kwargs)


def combine(
    site: Site, self: upstream.Processor, base_output: upstream.Loaded, *args: object, **kwargs: Any
) -> object:
    if call := CALL.get():
        kwargs = corrections.of_the_media(call, base_output, kwargs)

    def stock(loaded: upstream.Loaded) -> own_ids.Combined:
        return site.original(self, loaded, *args, **kwargs)  # resize, and tokenise

    # The cache times its new media apart from the text, which a hit does not spare.
    shares = {} if plan.in_force() else pixels_by_kind(base_output.images, base_output.videos)
    # asyncio cannot put StopIteration into a future, and the request would hang.
    with contextlib.suppress(StopIteration), job.timing(**shares):
        if call is None:
            return stock(base_output)
        tokenizer = (kwargs.get("processor") or self._processor).tokenizer
        return own_ids.combine(call, base_output, tokenizer, stock)
    raise ValueError("The prompt has more image or video placeholders than the request has media.")


def resize_images(site: Site, self: object, entries: list[Any], *args: object, **kwargs: object) -> object:
    """In place of `combine`, on Qwen3-VL's shorter way for a request with images alone."""
    stock = partial(site.original, self)
    with job.timing(image=1):
        return corrections.of_images_alone(CALL.get(), entries, lambda some: stock(some, *args, **kwargs))


def for_transport(site: Site, self: upstream.Processor, mm_items: list[upstream.Item]) -> list[upstream.Item]:
    """Stock has cut the media into items, and has not yet hashed them."""

    def send(items: list[upstream.Item]) -> list[upstream.Item]:
        identities.before_sending(CALL.get(), items)
        return site.original(self, items)

    if visit := plan.in_force():
        return keeping.for_transport(visit, mm_items, send)
    for item in mm_items:
        byte_pixels.mark(item, item.feature)
    return send(mm_items)


def _own(site: Site, stage: str) -> AppliedPatch | None:
    """The stage of this processor's family, such as `qwen_media`."""
    return site.patch.sibling(site.patch.record.name.replace("pipeline", stage))
