"""Runs the fixes at each step of a request at which one has something to do."""

import copy
from typing import Any

from PIL import Image

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Recipe
from sglang_vl_fastpath.patches.families import family_of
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
from sglang_vl_fastpath.patches.fixes.call import Call


def begin(
    patch: AppliedPatch | None, owner: upstream.Processor, args: tuple[object, ...], kwargs: dict[str, Any]
) -> Call | None:
    """None if neither a check nor a fix is to see this request."""
    if patch is None:
        return None
    checks = patch.sibling(patch.record.name.replace("corrections", "checks"))
    if args or not family_of(owner._processor):
        reason = f"{type(owner._processor).__name__} is not covered, or was called in another way"
        (checks or patch).step_aside(reason)
        return None
    if checks:
        checks.ran()
    _forget_other_settings(owner, patch.setting)
    given = {"image": kwargs["image_data"], "video": kwargs["request_obj"].video_data}
    media = {
        kind: list(some) if isinstance(some, list) else [some] * bool(some) for kind, some in given.items()
    }
    return Call(patch, owner, kwargs["input_text"], media, is_checked=checks is not None)


def of_the_request(call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Stock's arguments, after the fixes that change the request itself."""
    request, given = kwargs["request_obj"], {kind: list(some) for kind, some in call.media.items()}
    expanded_ids.collapse(call)
    image_tag.correct_prompt(call)
    request_options.gather(call, request)
    # SGLang 0.5 does not pass every Pillow image through its loader.
    call.media["image"] = [of_an_image(call, one) for one in call.media["image"]]
    if any(a is not b for kind in given for a, b in zip(given[kind], call.media[kind])):
        request = copy.copy(request)
        request.image_data, request.video_data = (call.media[kind] or None for kind in given)
        kwargs = kwargs | {"image_data": request.image_data}
    return kwargs | {"input_text": call.prompt, "request_obj": request}


def of_an_image(call: Call | None, image: object) -> object:
    if call and isinstance(image, Image.Image):
        return clear_background.correct(call, deep_grey.correct(call, image))
    return image


async def of_a_video(call: Call, video: Any, kwargs: dict[str, Any]) -> tuple[Any, Recipe | None]:
    """Qwen's next video, and what is to decode it. This changes `kwargs`, which are the decoder's."""
    options, recipe = call.options["video"][len(call.video_metadata)], None
    if frames := await frame_lists.as_reader(call, video):
        video, kwargs["video_config"] = frames, frame_lists.all_of_them(frames, kwargs["video_config"])
        options = {key: value for key, value in options.items() if key == "max_pixels"}
    if frames or qwen3_video_size.corrects(call, video):
        recipe = qwen3_video_size.prepare(call, kwargs)
    kwargs["video_config"] = request_options.lowered(kwargs["video_config"], options, video)
    return video, recipe


def of_the_media(call: Call, loaded: upstream.Loaded, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments for transformers' processor. This changes the images in `loaded`."""
    request_options.shrink_images(call, loaded)
    return kwargs | video_time.metadata(call, loaded) | qwen3_video_size.no_second_resize(call, kwargs)


def of_the_result(call: Call, output: upstream.Output, request: upstream.Request) -> None:
    expanded_ids.check(call, output)
    dropped_media.check(call, output, request)
    identities.of_videos(call, output)


def _forget_other_settings(owner: Any, setting: str) -> None:
    """SGLang's own cache does not know the fixes, and `apply` can change them under a living processor."""
    if getattr(owner, "fastpath_setting", None) != setting:
        owner.fastpath_setting = setting
        owner.mm_preprocess_cache.clear()
