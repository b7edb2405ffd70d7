"""Around each step of a request at which a check or a fix has something to do."""

import copy
from typing import Any, cast

from PIL import Image

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import WHOLE_PROCESSORS
from sglang_vl_fastpath.patches.fixes import (
    clear_background,
    deep_grey,
    dropped_media,
    expanded_ids,
    frame_lists,
    identities,
    image_tag,
    qwen3_video_size,
    request_options,
    video_time,
)
from sglang_vl_fastpath.patches.frontend.checks import items, prompt
from sglang_vl_fastpath.patches.frontend.checks.call import Call, current
from sglang_vl_fastpath.patches.frontend.checks.diagnosis import cause_of
from sglang_vl_fastpath.patches.frontend.workers import discard


async def process_mm_data_async(site: Site, self: upstream.Processor, *args: object, **kwargs: Any) -> object:
    request = cast(upstream.Request | None, kwargs.get("request_obj"))
    if args or request is None or type(self._processor).__name__ not in WHOLE_PROCESSORS:
        site.patch.step_aside(
            f"{type(self._processor).__name__} is not covered, or was called in another way"
        )
        return await site.original(self, *args, **kwargs)
    site.patch.ran()
    _forget_other_settings(self, site.patch.setting)
    call = Call(site.patch, self, kwargs["input_text"], _media(kwargs["image_data"], request.video_data))
    if not call.prompt or not (
        isinstance(call.prompt, str) or all(type(one) is int for one in call.prompt[:1])
    ):
        raise ValueError("A request with images or videos needs a prompt, as text or as a list of token ids.")
    with job.continued(call=call):
        try:
            kwargs = _corrected(call, request, kwargs)
            output = await site.original(call.owner, **kwargs)
        except ValueError:
            raise
        except Exception as error:
            if cause := cause_of(error, call):
                raise ValueError(cause) from error
            raise
    try:
        items.check(call, output)
        prompt.check(call, output, request)
        expanded_ids.check(call, output)
        dropped_media.check(call, output, request)
    except ValueError:
        discard(self, output)
        raise
    identities.of_videos(call, output)
    return output


def _forget_other_settings(owner: Any, setting: str) -> None:
    """SGLang's own cache does not know the fixes, and `apply` can change them under a living processor."""
    if getattr(owner, "fastpath_setting", None) != setting:
        owner.fastpath_setting = setting
        owner.mm_preprocess_cache.clear()


def _media(images: object, videos: object) -> dict[str, list[Any]]:
    given = {"image": images, "video": videos}
    return {
        kind: list(some) if isinstance(some, list) else [some] if some else [] for kind, some in given.items()
    }


def _corrected(call: Call, request: upstream.Request, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Stock's arguments, after the fixes that change the request itself."""
    given = {kind: list(some) for kind, some in call.media.items()}
    expanded_ids.collapse(call)
    image_tag.correct_prompt(call)
    request_options.gather(call, request)
    # SGLang 0.5 does not pass every Pillow image through its loader.
    call.media["image"] = [_corrected_image(call, one) for one in call.media["image"]]
    if any(a is not b for kind in given for a, b in zip(given[kind], call.media[kind])):
        request = copy.copy(request)
        request.image_data, request.video_data = (call.media[kind] or None for kind in given)
        kwargs = kwargs | {"image_data": request.image_data}
    return kwargs | {"input_text": call.prompt, "request_obj": request}


def _corrected_image(call: Call, image: object) -> object:
    if isinstance(image, Image.Image):
        return clear_background.correct(call, deep_grey.correct(call, image))
    return image


def load_image(site: Site, *args: object, **kwargs: object) -> object:
    image, size = site.original(*args, **kwargs)
    call = current()  # each family has this adapter
    return (_corrected_image(call, image) if call and call.patch is site.patch else image), size


async def preprocess_video(site: Site, vr: object, *args: object, **kwargs: Any) -> object:
    if (call := current()) is None or args:
        return await site.original(vr, *args, **kwargs)
    options, recipe = call.options["video"][len(call.video_metadata)], None
    if not job.is_stand_in(vr):
        if frames := await frame_lists.as_reader(call, vr):
            vr, kwargs["video_config"] = frames, frame_lists.all_of_them(frames, kwargs["video_config"])
            options = {key: value for key, value in options.items() if key == "max_pixels"}
        if frames or qwen3_video_size.corrects(call, vr):
            recipe = qwen3_video_size.prepare(call, kwargs)
        kwargs["video_config"] = request_options.lowered(kwargs["video_config"], options, vr)
    with job.continued(recipe=recipe):
        video, metadata = await site.original(vr, **kwargs)
    call.video_metadata.append(metadata)
    return video, metadata


def process_and_combine_mm_data(
    site: Site, self: object, base_output: upstream.Loaded, *args: object, **kwargs: Any
) -> object:
    if call := current():
        request_options.shrink_images(call, base_output)
        kwargs |= video_time.metadata(call, base_output) | qwen3_video_size.no_second_resize(call, kwargs)
    return site.original(self, base_output, *args, **kwargs)
