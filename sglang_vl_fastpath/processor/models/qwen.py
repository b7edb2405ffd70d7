"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: which frames of a video they get, how large, and at which positions.

SGLang samples and sizes a video by a dict of settings. We put a request's options into that dict, and call
SGLang's own rules with it.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import cast

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from transformers import ProcessorMixin

from sglang_vl_fastpath.common.families import QWEN
from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.hooks.upstream import Settings
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.base import ModelFamily, ServerConfig
from sglang_vl_fastpath.processor.models.sizing import (
    FRAMES_A_STEP,
    MOST_FRAMES,
    USUAL_FPS,
    fitting_floor,
    rounded_within,
    whole_steps,
)
from sglang_vl_fastpath.processor.plan import Plan, Resize, VideoProbe

_HEADROOM = 1.05  # a frame may be this much larger than `min_pixels`, whatever the total allows
_FPS_WITHOUT_METADATA = 24  # the rate that transformers assumes for a video without metadata
# qwen-vl-utils' limits for Qwen3-VL, in tokens
_TOKENS_A_FRAME = {"min_pixels": 128, "max_pixels": 768}
_TOKENS_A_CLIP = 128000 * 0.9


class Qwen2(ModelFamily):
    record = QWEN
    states_times = False
    uses_times = False
    kinds_that_need_marks = ("image",)
    stock_takes_image_tag = True
    stock_keeps_ids_beside_images = True

    def __init__(self, hf_processor: ProcessorMixin) -> None:
        super().__init__(hf_processor)
        # The rate by which stock times a video, whatever it has sampled. None if it gives no timing.
        self.stocks_fps: float | None = None
        if type(hf_processor).__name__ == "Qwen2_5_VLProcessor":
            self.stocks_fps = _FPS_WITHOUT_METADATA

    def server_config(self, kind: Kind, settings: Settings, fixes: frozenset[str]) -> ServerConfig:
        for_sglang = _stock().QWEN_VIDEO_PREPROCESS_CONFIG_KEYS if kind == "video" else ()
        return ServerConfig(self.processor_config(kind, _without(settings, *for_sglang)), settings, fixes)

    def plan_video(
        self, config: ServerConfig, probe: VideoProbe, options: MediaOptions, sent: object
    ) -> Plan:
        if probe.origin == "ready":
            processor_config = config.processor_config.with_kwargs(**config.settings)
            indices = tuple(range(probe.num_frames))
            plan = Plan(processor_config, probe.size_hw, None, indices, probe.timestamps or ())
        else:
            plan = self._sample(config, probe, options)
        if self.stocks_fps is None:
            return plan
        return replace(plan, seconds_per_grid=plan.processor_config.temporal_patch_size / self.stocks_fps)

    def _sample(self, config: ServerConfig, probe: VideoProbe, options: MediaOptions) -> Plan:
        is_single_frame = probe.num_frames == 1
        if is_single_frame:
            if "single_frame" not in config.fixes:
                raise ValueError(
                    "The video has one frame. Send it as an image, or start the server with +single_frame."
                )
            fixes = probe.fixes | {"single_frame"}
            probe = replace(probe, num_frames=FRAMES_A_STEP, timestamps=(0.0, 0.0), fixes=fixes)
        settings = config.settings
        if probe.origin == "list" or is_single_frame:  # all frames are taken, within the server's limit
            most = min(probe.num_frames, MediaOptions.from_settings(settings).most_frames())
            settings = _without(settings, "fps", "min_frames", "max_frames") | {"nframes": whole_steps(most)}

        count = _frame_count(settings, probe, options)
        plan = self._frames_and_size(config, settings, probe, options, count)
        return replace(
            plan,
            frame_indices=(0,) * count if is_single_frame else plan.frame_indices,
            timestamps=tuple(map(probe.timestamp_of, plan.frame_indices)),
            fixes=plan.fixes | probe.fixes,
        )

    def _frames_and_size(
        self, config: ServerConfig, settings: Settings, probe: VideoProbe, options: MediaOptions, count: int
    ) -> Plan:
        """Returns a plan with `count` evenly spaced frames and their size."""
        factor = _stock().IMAGE_FACTOR
        settings = self._with_pixel_options(config, settings, options, probe.size_hw, count, factor)
        size_hw, fixes = _frame_size(settings, probe.size_hw, count, factor, config.fixes, options.is_set)
        stocks_indices = tuple(np.linspace(0, probe.num_frames - 1, count, dtype=np.int64).tolist())
        if "qwen2_video_frames" in config.fixes and not self.states_times:
            indices = _makers_indices(probe.num_frames, count)
            if indices != stocks_indices or size_hw != probe.size_hw:
                fixes |= {"qwen2_video_frames"}
                return Plan(config.processor_config, probe.size_hw, Resize(size_hw), indices, fixes=fixes)
        resize = Resize(size_hw, InterpolationMode.BILINEAR)
        return Plan(config.processor_config, probe.size_hw, resize, stocks_indices, fixes=fixes)

    def _with_pixel_options(
        self,
        config: ServerConfig,
        settings: Settings,
        options: MediaOptions,
        size_hw: SizeHW,
        count: int,
        factor: int,
    ) -> Settings:
        """Returns the settings with the request's bounds on pixels, within the operator's ceilings."""
        counts_all_frames = config.processor_config.bounds_count_all_frames
        least, most = options.frame_bounds(count if counts_all_frames else 1)
        settings = dict(settings)
        if servers_hw := MediaOptions.from_settings(settings).resized_hw:
            most = min(most, options.share_of_total_pixels(count))
            if most < math.prod(servers_hw):
                settings["resized_height"], settings["resized_width"] = rounded_within(
                    servers_hw, factor, 0, most
                )
            return settings

        if options.total_pixels:
            settings["total_pixels"] = min(options.total_pixels, _operators_total(config) or math.inf)
        floor, usual_most, _ = _pixel_limits(settings)
        if least > floor:
            ceiling = self.frame_ceiling(config, count)
            if least * _HEADROOM > ceiling:
                least = ceiling / _HEADROOM
            floor = max(floor, fitting_floor(size_hw, least, ceiling, factor))
            usual_most = max(usual_most, min(int(floor * _HEADROOM), ceiling))
            settings |= {"min_pixels": floor, "max_pixels": usual_most}
        elif least and (options.min_pixels or not counts_all_frames):
            settings["min_pixels"] = floor = least
        if floor <= most < usual_most:
            return settings | {"max_pixels": most}
        return _with_max_pixels(settings, most, size_hw, factor)

    def frame_ceiling(self, config: ServerConfig, count: int) -> float:
        servers = MediaOptions.from_settings(config.settings)
        ceilings = [self._checkpoints_ceiling(config, count), servers.max_pixels]
        if servers.resized_hw:
            ceilings.append(math.prod(servers.resized_hw))
        if total := _operators_total(config):  # by stock's rule, a frame's share of it stays above the floor
            floor, _, _ = _pixel_limits(config.settings)
            ceilings.append(max(total * FRAMES_A_STEP / count, floor * _HEADROOM))
        return min(filter(None, ceilings), default=math.inf)

    def _checkpoints_ceiling(self, config: ServerConfig, count: int) -> float:
        return config.processor_config.pixel_bounds[1]

    def stock_joins_videos(self, steps: Sequence[int]) -> bool:
        return not self.states_times and sum(steps) > len(steps)

    def positions(
        self,
        sglang_processor: upstream.Processor,
        ids: torch.Tensor,
        items: list[upstream.Item],
        data: Mapping[str, torch.Tensor],
    ) -> upstream.MropePositions:
        qwen = cast(upstream.QwenProcessor, sglang_processor)
        found = None
        if items and "video_grid_thw" not in data:
            found = qwen._compute_image_only_mrope_positions_from_offsets(
                len(ids), items, ids.dtype, ids.device
            )
        positions, delta = found or upstream.load(upstream.Positions).MRotaryEmbedding.get_rope_index(
            spatial_merge_size=qwen._spatial_merge_size,
            image_token_id=qwen.mm_tokens.image_token_id,
            video_token_id=qwen.mm_tokens.video_token_id,
            vision_start_token_id=qwen.vision_start_token_id,
            model_type=qwen.model_type,
            tokens_per_second=qwen._tokens_per_second,
            input_ids=ids[None],
            **data,
        )
        return positions.squeeze(1), delta

    def output_fields(self, sglang_processor: upstream.Processor) -> dict[str, object]:
        qwen = cast(upstream.QwenProcessor, sglang_processor)
        return {
            "im_start_id": qwen.vision_start_token_id,
            "im_end_id": qwen.vision_end_token_id,
            "im_token_id": qwen.mm_tokens.image_token_id,
            "video_token_id": qwen.mm_tokens.video_token_id,
            "audio_token_id": qwen.mm_tokens.audio_token_id,
        }


class Qwen25(Qwen2):
    """Qwen2.5-VL's positions count a video's time."""

    uses_times = True

    def plan_video(
        self, config: ServerConfig, probe: VideoProbe, options: MediaOptions, sent: object
    ) -> Plan:
        plan = super().plan_video(config, probe, options, sent)
        count = len(plan.frame_indices)
        sampled_fps = (
            USUAL_FPS if probe.origin == "ready" else count / max(probe.num_frames, count) * probe.fps
        )
        if "video_time" not in config.fixes or sampled_fps == self.stocks_fps:
            return plan
        seconds_per_grid = plan.processor_config.temporal_patch_size / sampled_fps
        return replace(plan, seconds_per_grid=seconds_per_grid, fixes=plan.fixes | {"video_time"})

    def output_fields(self, sglang_processor: upstream.Processor) -> dict[str, object]:
        fields = super().output_fields(sglang_processor)
        if hasattr(upstream.load(upstream.Outputs).MultimodalProcessorOutput, "causal_media_prefix"):
            fields["causal_media_prefix"] = True
        return fields


class Qwen3(Qwen2):
    """Qwen3-VL's prompt states the time of each step of a video."""

    states_times = True
    uses_times = True
    stock_takes_ready_frames = False

    def _frames_and_size(
        self, config: ServerConfig, settings: Settings, probe: VideoProbe, options: MediaOptions, count: int
    ) -> Plan:
        """Returns qwen-vl-utils' frames and size.

        Stock sizes them for Qwen2-VL, and then resizes them again.
        """
        has_fix = "qwen3_video_size" in config.fixes
        if not has_fix and probe.origin == "file":
            return super()._frames_and_size(config, settings, probe, options, count)
        processor_config = config.processor_config
        factor = processor_config.factor
        defaults: dict[str, float] = {name: tokens * factor**2 for name, tokens in _TOKENS_A_FRAME.items()}
        defaults["total_pixels"] = min(_TOKENS_A_CLIP * factor**2, _total_from_the_environment() or math.inf)
        settings = defaults | dict(settings)
        settings = self._with_pixel_options(config, settings, options, probe.size_hw, count, factor)
        clip_pixels = _most_pixels_of_a_clip(config)
        settings = _with_max_pixels(settings, clip_pixels / count, probe.size_hw, factor)
        size_hw, fixes = _frame_size(
            settings, probe.size_hw, count, factor, config.fixes, has_fix or options.is_set
        )
        if (
            has_fix and "size" not in config.settings
        ):  # with these bounds transformers leaves the frames alone
            processor_config = processor_config.with_kwargs(
                size={"shortest_edge": 1, "longest_edge": clip_pixels}
            )
        if probe.origin == "file":
            fixes |= {"qwen3_video_size"}
        indices = _makers_indices(probe.num_frames, count)
        return Plan(processor_config, probe.size_hw, Resize(size_hw), indices, fixes=fixes)

    def _checkpoints_ceiling(self, config: ServerConfig, count: int) -> float:
        return _most_pixels_of_a_clip(config) / count


def _stock() -> ModuleType:
    """Returns the module that has SGLang's rules and constants for a Qwen video."""
    return upstream.module_of(upstream.load(upstream.QwenModule).smart_nframes)


def _makers_indices(num_frames: int, count: int) -> tuple[int, ...]:
    """Returns the frames that qwen-vl-utils takes, with which the models were trained."""
    return tuple(torch.linspace(0, num_frames - 1, count, device="cpu").round().long().tolist())


def _frame_count(settings: Settings, probe: VideoProbe, options: MediaOptions) -> int:
    """Returns how many frames to take: by stock's rule, with the request's options within the operator's."""

    def by_stocks_rule(chosen: Settings) -> int:
        return _stock().smart_nframes(chosen, probe.num_frames, probe.fps)

    if not options.has_sampling:
        return by_stocks_rule(settings)
    max_frames = settings.get("max_frames", MOST_FRAMES)
    if "nframes" not in settings and not options.nframes:
        asked = dict(settings)
        if options.fps:
            asked["fps"] = min(options.fps, settings.get("fps", math.inf))
        if options.max_frames:
            asked["max_frames"] = min(options.max_frames, max_frames)
        if options.min_frames:  # `video/sampling.py` follows a higher one
            asked["min_frames"] = min(options.min_frames, settings.get("min_frames", _stock().FPS_MIN_FRAMES))
        return by_stocks_rule(asked)

    if "nframes" in settings:
        servers_most = MediaOptions.from_settings({"nframes": settings["nframes"]}).most_frames()
    else:  # a short clip gets more frames than its rate gives
        servers = MediaOptions.from_settings({"fps": settings.get("fps"), "max_frames": max_frames})
        servers_most = max(servers.most_frames(probe.duration), by_stocks_rule(settings))
    most = min(probe.num_frames, servers_most, options.most_frames(probe.duration))
    return by_stocks_rule({"nframes": whole_steps(most)})


def _pixel_limits(settings: Settings) -> tuple[float, float, float]:
    """Returns the least and the most pixels of a frame, and the most of a clip."""
    stock = _stock()
    return (
        settings.get("min_pixels", stock.VIDEO_MIN_PIXELS),
        settings.get("max_pixels", stock.VIDEO_MAX_PIXELS),
        settings.get("total_pixels", stock.VIDEO_TOTAL_PIXELS),
    )


def _with_max_pixels(settings: Settings, max_pixels: float, size_hw: SizeHW, factor: int) -> Settings:
    """Returns the settings with a ceiling of at most `max_pixels` a frame, and a floor that fits below it."""
    floor, ceiling, _ = _pixel_limits(settings)
    if max_pixels >= ceiling:
        return settings
    return {
        **settings,
        "max_pixels": max_pixels,
        "min_pixels": fitting_floor(size_hw, floor, max_pixels, factor),
    }


def _frame_size(
    settings: Settings, size_hw: SizeHW, count: int, factor: int, fixes: frozenset[str], is_our_limit: bool
) -> tuple[SizeHW, frozenset[str]]:
    """Returns a frame's size by stock's rule, and `thin_videos` if that rule left nothing of a side.

    `is_our_limit` says that the limits are not stock's, which may well have served the clip.
    """
    smart_resize = _stock().smart_resize
    if {"resized_height", "resized_width"} <= settings.keys():
        height, width = smart_resize(settings["resized_height"], settings["resized_width"], factor=factor)
    else:
        least, most, total = _pixel_limits(settings)
        share = max(min(most, total / count * FRAMES_A_STEP), int(least * _HEADROOM))
        most = min(share, settings.get("max_pixels", math.inf))
        height, width = smart_resize(*size_hw, factor=factor, min_pixels=least, max_pixels=most)
    if height and width:
        return (height, width), frozenset()
    if "thin_videos" not in fixes and not is_our_limit:
        raise ValueError(
            f"A video of {size_hw[1]}x{size_hw[0]} is too thin for max_pixels, "
            "unless the server has +thin_videos."
        )
    return (max(height, factor), max(width, factor)), fixes & {"thin_videos"}


def _most_pixels_of_a_clip(config: ServerConfig) -> int:
    """Returns the checkpoint's limit on all frames together, unless the operator has set a higher one."""
    _, most = config.processor_config.pixel_bounds
    if config.settings.get("size"):
        return int(most)
    return int(max(most, FRAMES_A_STEP * _operators_total(config)))


def _operators_total(config: ServerConfig) -> float:
    """Returns the operator's `total_pixels`, or zero."""
    return config.settings.get("total_pixels") or _total_from_the_environment()


def _total_from_the_environment() -> float:
    return float(os.environ.get("VIDEO_MAX_PIXELS", 0))


def _without(settings: Settings, *names: str) -> dict[str, object]:
    return {name: value for name, value in settings.items() if name not in names}
