"""Runs the fixes at each step of a request at which one has something to do."""

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Recipe, is_reader
from sglang_vl_fastpath.patches.families import family_of
from sglang_vl_fastpath.patches.fixes import (
    clear_background,
    deep_grey,
    dropped_media,
    expanded_ids,
    frame_lists,
    frame_order,
    frame_times,
    glm_server_limits,
    identities,
    image_limits,
    image_tag,
    qwen3_video_size,
    qwen_frames,
    request_options,
    single_frame,
    trimmed_videos,
    video_limits,
    video_time,
)
from sglang_vl_fastpath.patches.fixes.call import Call


class Video(NamedTuple):
    """How one video is to be decoded."""

    reader: Any
    times: Sequence[float] | None = None  # of its frames, where stock's would be wrong
    recipe: Recipe | None = None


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
    claims_hashes = any(getattr(kwargs["request_obj"], "mm_content_hashes", None) or ())
    prompt = kwargs["input_text"]
    ids = prompt if isinstance(prompt, list) else None
    return Call(patch, owner, prompt, media, checks is not None, claims_hashes, sent_ids=ids)


def of_the_request(call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Stock's arguments, after the fixes that change the request itself."""
    request, given = kwargs["request_obj"], {kind: list(some) for kind, some in call.media.items()}
    expanded_ids.collapse(call)
    image_tag.correct_prompt(call)
    glm_server_limits.correct(call)
    # SGLang 0.5 does not pass every Pillow image through its loader.
    call.media["image"] = [of_an_image(call, one) for one in call.media["image"]]
    frame_lists.split_sequences(call)
    request_options.gather(call, request)
    if any(a is not b for kind in given for a, b in zip(given[kind], call.media[kind])):
        request = copy.copy(request)
        request.image_data, request.video_data = (call.media[kind] or None for kind in given)
        kwargs = kwargs | {"image_data": request.image_data}
    return kwargs | {"input_text": call.prompt, "request_obj": request}


def of_an_image(call: Call | None, image: object) -> object:
    if call and isinstance(image, Image.Image):
        return clear_background.correct(call, deep_grey.correct(call, image))
    return image


def of_images_alone(
    call: Call | None, entries: list[Any], prepare: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    if call is None:
        return prepare(entries)
    return identities.of_images(call, entries, prepare(image_limits.follow_in(call, entries)))


async def of_a_qwen_video(call: Call, video: Any, kwargs: dict[str, Any]) -> Video:
    """The next one. This changes `kwargs`, which are the decoder's."""
    options, times = call.options["video"][len(call.video_metadata)], None
    if frames := await frame_lists.as_reader(call, video, options):
        video, options = frames, video_limits.of_a_list(options)
    elif not is_reader(video):
        return Video(video)
    else:
        times = await asyncio.to_thread(_of_a_file, call, video)
        times = single_frame.TIMES if single_frame.correct(call, video) else times
    if frames or times is single_frame.TIMES:
        kwargs["video_config"] = video_limits.all_frames(video, kwargs["video_config"])
    is_resized_once = call.is_for("Qwen3VLProcessor") and (frames or call.patch.corrects("qwen3_video_size"))
    if is_resized_once:
        qwen3_video_size.set_limits(call, kwargs)
    factor = kwargs.get("image_factor", video_limits.STOCKS_FACTOR)
    kwargs["video_config"] = video_limits.for_qwen(call, video, kwargs["video_config"], options, factor)
    if is_resized_once:
        kwargs["video_config"] = qwen3_video_size.within_the_limit(
            call, video, kwargs["video_config"], factor
        )
        return Video(video, times, qwen_frames.as_in_utils(call))
    return Video(video, times, qwen_frames.for_qwen2(call, video, kwargs["video_config"]))


async def of_glms_videos(call: Call, loaded: upstream.Loaded) -> None:
    """GLM's code decodes only what has a reader by now."""
    for place, (video, options) in enumerate(zip(loaded.videos or (), call.options["video"])):
        reader = await frame_lists.as_reader(call, video, glm_server_limits.beside(call, options))
        loaded.videos[place] = video if reader is None else reader
        call.places[id(loaded.videos[place])] = place


def of_a_glm_video(
    call: Call, reader: upstream.Reader, config: Mapping[str, Any], processor: object
) -> tuple[Video, Mapping[str, Any], Any]:
    """With its settings, and the processor that is to choose its frames."""
    options = glm_server_limits.beside(call, call.options["video"][call.places[id(reader)]])
    is_a_list = frame_lists.is_of_frames(reader)
    video = Video(reader, None if is_a_list else _of_a_file(call, reader))
    return video, *video_limits.for_glm(call, reader, config, processor, options, is_a_list)


def _of_a_file(call: Call, reader: upstream.Reader) -> list[float] | None:
    frame_order.correct(call, reader)
    trimmed_videos.correct(call, reader)
    return frame_times.of(call, reader)


def of_the_media(call: Call, loaded: upstream.Loaded, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments for transformers' processor. This changes the media in `loaded`."""
    image_limits.follow(call, loaded)
    frame_lists.lay_out_alike(call, loaded)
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
