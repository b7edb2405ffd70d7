"""Turns a request's limits into the settings with which stock samples and sizes one video."""

import copy
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchvision.transforms.functional import InterpolationMode, resize
from transformers.models.glm4v.image_processing_glm4v import smart_resize as glm_resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as qwen_resize

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call, Options
from sglang_vl_fastpath.patches.fixes.image_limits import bounds, servers_bounds

Config = Mapping[str, Any]

STOCKS_FACTOR = 28  # to which it rounds the sides of any Qwen model's frames
_SAMPLING = ("fps", "max_frames", "nframes")
# Stock's, unless the server sets others. qwen-vl-utils also takes a list of frames to have this rate.
_USUAL = {"fps": 2.0, "max_frames": 768, "min_pixels": 128 * 28 * 28, "max_pixels": 768 * 28 * 28}
_USUAL_TOTAL = 128000 * 28 * 28 * 0.9
_STEP = 2  # frames, which `total_pixels` counts as one
_HEADROOM = 1.05  # stock lets a frame be this much larger than `min_pixels`, whatever the total
_GLM_CAP, _GLM_CAP_FACTOR = "max_tokens_per_frame", 112
_GLM_SIZE = "fastpath_size"  # in the settings, where stock does not look for it
_FRAMES_A_RESIZE = 8  # which works on floats


def rate_of_frames(options: Options) -> float:
    return options.get("sample_fps") or options.get("fps") or _USUAL["fps"]


def bind(call: Call, options: Options, frames: int, pixels: int) -> bool:
    """Whether they change a list of so many frames, each of so many pixels."""
    least, most = _frame_bounds(call, options, frames)
    is_too_large = pixels > min(most, options.get("total_pixels", math.inf) * _STEP / frames)
    has_a_rate = rate_of_frames(options) != _USUAL["fps"] and not call.is_for("Qwen2VLProcessor")
    return is_too_large or pixels < least or frames > _most_frames(options) or has_a_rate


def all_frames(reader: upstream.Reader, config: Config) -> dict[str, Any]:
    """Or as many as the server takes."""
    frames = _even(min(len(reader), _most_frames(config)))
    return _without(config, *_SAMPLING, "min_frames") | {"nframes": frames}


def of_a_list(options: Options) -> Options:
    """There `fps` is the rate that the frames have, and not one to sample at."""
    return _without(options, "fps")


def for_qwen(call: Call, reader: upstream.Reader, config: Config, options: Options, factor: int) -> Config:
    """`factor` is the multiple to which stock will round a frame's sides."""
    if options.keys() & _SAMPLING:
        config = _sampling_for_qwen(reader, config, options)
    if not options.keys() - _SAMPLING:
        return config
    frames = frames_for_qwen(reader, config)
    total = _total(config)
    if options.get("total_pixels", math.inf) < total:
        config = {**config, "total_pixels": (total := options["total_pixels"])}
    floor = config.get("min_pixels", _USUAL["min_pixels"])
    ceiling = min(config.get("max_pixels", _USUAL["max_pixels"]), total * _STEP / frames)
    least, most = _frame_bounds(call, options, frames)
    if least > floor:
        raised = _fitting_floor(reader, min(least, ceiling / _HEADROOM), ceiling, factor)
        config = {**config, "min_pixels": max(floor, raised)}
    elif least and ("min_pixels" in options or not _counts_the_clip(call)):
        config = {**config, "min_pixels": least}
    return at_most(reader, config, most, factor)


def frames_for_qwen(reader: upstream.Reader, config: Config) -> int:
    return load(upstream.QwenSizes).smart_nframes(config, len(reader), reader.avg_fps)


def pixels_for_qwen(config: Config, frames: int) -> tuple[float, float]:
    """The least and the most of each of so many frames."""
    least = config.get("min_pixels", _USUAL["min_pixels"])
    share = min(config.get("max_pixels", _USUAL["max_pixels"]), _total(config) / frames * _STEP)
    return least, min(max(share, int(least * _HEADROOM)), config.get("max_pixels", math.inf))


def _total(config: Config) -> float:
    return config.get("total_pixels", int(float(os.environ.get("VIDEO_MAX_PIXELS", _USUAL_TOTAL))))


def at_most(reader: upstream.Reader, config: Config, pixels: float, factor: int) -> Config:
    """Qwen's settings, with no frame above `pixels`."""
    if pixels >= config.get("max_pixels", _USUAL["max_pixels"]):
        return config
    floor = _fitting_floor(reader, config.get("min_pixels", _USUAL["min_pixels"]), pixels, factor)
    return {**config, "max_pixels": pixels, "min_pixels": floor}


def _fitting_floor(reader: upstream.Reader, least: float, most: float, factor: int) -> float:
    """A frame below `least` is enlarged and rounded up, which must not take it past `most`."""
    sides, pixels = reader.frame_shape, math.prod(reader.frame_shape)

    def enlarged(to: float) -> int:
        return math.prod(math.ceil(side * math.sqrt(to / pixels) / factor) * factor for side in sides)

    if math.prod(max(round(side / factor), 1) * factor for side in sides) >= least:
        return least
    while least > 1 and enlarged(least) > most:
        least *= 0.98
    return least


def for_glm(
    call: Call, reader: upstream.Reader, config: Config, processor: Any, options: Options, is_a_list: bool
) -> tuple[Config, Any]:
    """The settings, and the processor that is to choose the frames."""
    if not (options or is_a_list) or not reader.avg_fps:
        return config, processor
    if is_a_list:
        chosen: int | None = _even(
            min(len(reader), _most_frames(options), _most_frames(call.owner.video_config))
        )
    else:
        config, chosen = _sampling_for_glm(call, reader, config, processor, options)
    if chosen:
        numbers = np.linspace(0, len(reader) - 1, chosen).round().astype(int)
        config, processor = _without(config, "max_frames"), copy.copy(processor)
        processor.sample_frames = lambda *clip, **rate: numbers
    return _size_for_glm(call, reader, config, processor, options), processor


def _sampling_for_qwen(reader: upstream.Reader, config: Config, options: Options) -> Config:
    if "nframes" not in config and "nframes" not in options:
        lowered = {key: min(options[key], config.get(key, _USUAL[key])) for key in options.keys() & _SAMPLING}
        return {**config, **lowered}
    if "nframes" in config:
        servers = _most_frames({"nframes": config["nframes"]})
    else:  # a short clip gets more frames than its rate gives
        by_its_limits = _most_frames({"max_frames": _USUAL["max_frames"], **config}, reader)
        servers = max(by_its_limits, frames_for_qwen(reader, config))
    most = min(len(reader), servers, _most_frames(options, reader))
    return _without(config, "fps") | {"nframes": _even(most)}  # stock takes no rate beside this


def _sampling_for_glm(
    call: Call, reader: upstream.Reader, config: Config, processor: Any, options: Options
) -> tuple[Config, int | None]:
    """And the number of frames to choose evenly, where stock's samplers cannot be told."""
    if "nframes" in options:
        usual = int(config.get("_max_duration", 0) * _USUAL["fps"]) or _USUAL["max_frames"]
        servers = {"max_frames": usual, **call.owner.video_config}
        return config, _even(min(len(reader), _most_frames(servers, reader), _most_frames(options, reader)))
    if options.get("fps", math.inf) < (config.get("fps") or _USUAL["fps"]):
        config = {**config, "fps": options["fps"]}
    frames = _frames_for_glm(reader, config, processor)
    if frames > options.get("max_frames", math.inf):  # only now, since any limit makes stock sample otherwise
        config = {**config, "max_frames": _even(options["max_frames"])}
        frames = _frames_for_glm(reader, config, processor)
    most = _most_frames(options, reader)
    return config, _even(most) if frames > most + _STEP else None  # GLM-4.6V's sampler ignores a rate


def _frames_for_glm(reader: upstream.Reader, config: Config, processor: Any) -> int:
    stock, clip = load(upstream.GlmFrames), (len(reader), reader.avg_fps, len(reader) / reader.avg_fps)
    return len(
        stock._hf_sample_frame_indices(processor, *clip, config)
        or stock.glm_sample_frame_indices(
            *clip, target_fps=config.get("fps"), max_frame_count=config.get("max_frames")
        )
    )


def _size_for_glm(
    call: Call, reader: upstream.Reader, config: Config, processor: Any, options: Options
) -> Config:
    """Stock rounds a frame's sides under any cap, so one that does not bind must not reach it."""
    frames, factor = _frames_for_glm(reader, config, processor), processor.patch_size * processor.merge_size
    server = servers_bounds(processor, call.owner.video_config)
    pixels = math.prod(glm_resize(frames, *reader.frame_shape, _STEP, factor, *server))
    least, most = _frame_bounds(call, options, frames)
    most = min(most, options.get("total_pixels", math.inf) * _STEP / frames)
    if least <= pixels <= most:
        return config
    most = min(most, server[1] / frames, (config.get(_GLM_CAP) or math.inf) * factor**2)
    if pixels > most and math.prod(qwen_resize(*reader.frame_shape, _GLM_CAP_FACTOR, 1, most)) <= most:
        return {**config, _GLM_CAP: int(most) // factor**2}
    # Stock's cap neither enlarges a frame nor lets a side fall below its factor.
    size = qwen_resize(*reader.frame_shape, factor, _fitting_floor(reader, least, most, factor), most)
    return _without(config, _GLM_CAP) | {_GLM_SIZE: [max(side, factor) for side in size]}


def resized_for_glm(frames: torch.Tensor, config: Config | None) -> torch.Tensor:
    if not config or _GLM_SIZE not in config:
        return frames
    planes = frames.permute(0, 3, 1, 2).split(_FRAMES_A_RESIZE)
    return torch.cat([resize(some, config[_GLM_SIZE], InterpolationMode.BICUBIC) for some in planes]).permute(
        0, 2, 3, 1
    )


def _frame_bounds(call: Call, options: Options, frames: int) -> tuple[float, float]:
    count = frames if _counts_the_clip(call) else 1
    least, most = bounds(options, (0, math.inf), count)
    return least, min(most, bounds({"size": options.get("size")}, (0, math.inf), count)[1])


def _counts_the_clip(call: Call) -> bool:
    """Whether transformers takes a video's `size` for all of its frames together."""
    return call.is_glm or call.is_for("Qwen3VLProcessor")


def _most_frames(limits: Config, reader: upstream.Reader | None = None) -> float:
    """Without a `reader` there is no duration, and so a rate is no limit."""
    exact = round(limits["nframes"] / _STEP) * _STEP if limits.get("nframes") else math.inf
    by_rate = len(reader) / reader.avg_fps * limits["fps"] if reader and limits.get("fps") else math.inf
    return min(exact, by_rate, limits.get("max_frames") or math.inf)


def _even(frames: float) -> int:
    return max(int(frames) // _STEP * _STEP, _STEP)


def _without(config: Config, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}
