"""Turns a request's limits into the settings with which stock samples and sizes one video."""

import copy
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers.models.glm4v.image_processing_glm4v import smart_resize as glm_resize

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call, Options
from sglang_vl_fastpath.patches.fixes.image_limits import bounds, servers_bounds

Config = Mapping[str, Any]

_SAMPLING = ("fps", "max_frames", "nframes")
# Stock's, unless the server sets others. qwen-vl-utils also takes a list of frames to have this rate.
_USUAL = {"fps": 2.0, "max_frames": 768, "min_pixels": 128 * 28 * 28, "max_pixels": 768 * 28 * 28}
_USUAL_TOTAL = 128000 * 28 * 28 * 0.9
_STEP = 2  # frames, which `total_pixels` counts as one
_HEADROOM = 1.05  # stock lets a frame be this much larger than `min_pixels`, whatever the total
_GLM_CAP = "max_tokens_per_frame"


def rate_of_frames(options: Options) -> float:
    return options.get("sample_fps") or options.get("fps") or _USUAL["fps"]


def bind(call: Call, options: Options, frames: int, pixels: int) -> bool:
    """Whether they change a list of so many frames, each of so many pixels."""
    least, most = _frame_bounds(call, options, frames)
    is_too_large = pixels > min(most, options.get("total_pixels", math.inf) * _STEP / frames)
    has_a_rate = rate_of_frames(options) != _USUAL["fps"] and not call.is_for("Qwen2VLProcessor")
    return is_too_large or pixels < least or frames > _most_frames(options) or has_a_rate


def all_frames(reader: upstream.Reader, config: Config) -> dict[str, Any]:
    return _without(config, *_SAMPLING, "min_frames") | {"nframes": len(reader)}


def of_a_list(options: Options) -> Options:
    """There `fps` is the rate that the frames have, and not one to sample at."""
    return _without(options, "fps")


def for_qwen(call: Call, reader: upstream.Reader, config: Config, options: Options) -> Config:
    if options.keys() & _SAMPLING:
        config = _sampling_for_qwen(reader, config, options)
    if not options.keys() - _SAMPLING:
        return config
    frames = frames_for_qwen(reader, config)
    total = config.get("total_pixels", float(os.environ.get("VIDEO_MAX_PIXELS", _USUAL_TOTAL)))
    if options.get("total_pixels", math.inf) < total:
        config = {**config, "total_pixels": (total := options["total_pixels"])}
    floor = config.get("min_pixels", _USUAL["min_pixels"])
    ceiling = min(config.get("max_pixels", _USUAL["max_pixels"]), total * _STEP / frames)
    least, most = _frame_bounds(call, options, frames)
    if least > floor or (least and ("min_pixels" in options or not _counts_the_clip(call))):
        config = {**config, "min_pixels": min(least, max(floor, ceiling / _HEADROOM))}
    return at_most(config, most)


def frames_for_qwen(reader: upstream.Reader, config: Config) -> int:
    return load(upstream.QwenSizes).smart_nframes(config, len(reader), reader.avg_fps)


def at_most(config: Config, pixels: float) -> Config:
    """Qwen's settings, with no frame above `pixels`."""
    if pixels >= config.get("max_pixels", _USUAL["max_pixels"]):
        return config
    enlarges_past_it = pixels < config.get("min_pixels", _USUAL["min_pixels"])
    return {**config, "max_pixels": pixels, **({"min_pixels": 1} if enlarges_past_it else {})}


def for_glm(
    call: Call, reader: upstream.Reader, config: Config, processor: Any, options: Options, is_a_list: bool
) -> tuple[Config, Any]:
    """The settings, and the processor that is to choose the frames."""
    if not (options or is_a_list) or not reader.avg_fps:
        return config, processor
    if is_a_list:
        chosen: int | None = _even(min(len(reader), _most_frames(options)))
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
    # Stock takes no rate beside a number of frames.
    servers = (
        {"nframes": config["nframes"]}
        if "nframes" in config
        else {"max_frames": _USUAL["max_frames"], **config}
    )
    most = min(len(reader), _most_frames(servers, reader), _most_frames(options, reader))
    return _without(config, "fps") | {"nframes": _even(most)}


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
    if pixels < least:
        raise ValueError(
            f"This model cannot enlarge a video to min_pixels or size. Its frames have {pixels} pixels."
        )
    most = min(most, options.get("total_pixels", math.inf) * _STEP / frames)
    if pixels <= most:
        return config
    return {**config, _GLM_CAP: min(max(int(most) // factor**2, 1), config.get(_GLM_CAP) or math.inf)}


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
