"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: which frames of a video they get, how large, and at which positions."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.common.families import QWEN
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import limits as request_limits
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.form import Sides
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import (
    STEP,
    USUAL_RATE,
    Plan,
    Probe,
    Resize,
    Rules,
    even,
    fitting_floor,
)
from sglang_vl_fastpath.processor.upstream import Config

_HEADROOM = 1.05  # a frame may be this much larger than `min_pixels`, whatever the total
_ASSUMED_RATE = 24  # by transformers, for a video without metadata
# qwen-vl-utils' limits for Qwen3-VL, in tokens
_TOKENS_A_FRAME, _TOKENS_A_CLIP = {"min_pixels": 128, "max_pixels": 768}, 128000 * 0.9


def _stock() -> Any:
    """The module with SGLang's rules and constants for a Qwen video."""
    return upstream.home_of(load(upstream.QwenModule).smart_nframes)


class Qwen2(Family):
    record = QWEN
    takes_the_image_tag = keeps_ids_beside_images = True
    needs_marks = ("image",)
    states_times = uses_times = False

    def __init__(self, whole: Any) -> None:
        super().__init__(whole)
        # The rate by which stock times a video, whatever it has sampled. None if it gives no timing.
        self.assumed_rate: float | None = None
        if type(whole).__name__ == "Qwen2_5_VLProcessor":
            self.assumed_rate = _ASSUMED_RATE

    def rules(self, kind: str, config: Config, fixes: frozenset[str]) -> Rules:
        own = _stock().QWEN_VIDEO_PREPROCESS_CONFIG_KEYS if kind == "video" else ()
        return Rules(self.form(kind, _without(config, *own)), config, fixes)

    def plan_video(self, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan:
        plan = self._untimed(rules, probe, limits)
        return replace(plan, step_seconds=self.assumed_rate and plan.form.temporal / self.assumed_rate)

    def _untimed(self, rules: Rules, probe: Probe, limits: Limits) -> Plan:
        if probe.origin == "given":
            return Plan(rules.form.changed(**rules.config), probe.sides, numbers=tuple(range(probe.length)))
        config = rules.config
        if probe.length == 1 and "single_frame" in rules.fixes:
            probe = probe._replace(length=STEP, times=(0.0, 0.0), fixes=probe.fixes | {"single_frame"})
        elif probe.length == 1:
            raise ValueError(
                "The video has one frame. Send it as an image, or start the server with +single_frame."
            )
        if probe.origin == "list" or "single_frame" in probe.fixes:
            most = min(probe.length, request_limits.of_a_config(config).most_frames())
            config = _without(config, "fps", "min_frames", "max_frames") | {"nframes": even(most)}
        count = _count(config, probe, limits)
        plan = self._frames(rules, config, probe, limits, count)
        seconds = tuple(probe.times[one] if probe.times else one / probe.rate for one in plan.numbers)
        numbers = (0,) * count if "single_frame" in probe.fixes else plan.numbers
        return replace(plan, numbers=numbers, seconds=seconds, fixes=plan.fixes | probe.fixes)

    def _frames(self, rules: Rules, config: Config, probe: Probe, limits: Limits, count: int) -> Plan:
        """Their numbers and their size."""
        factor = _stock().IMAGE_FACTOR
        config = _within(config, limits, probe.sides, count, factor, rules.form.counts_the_clip)
        size, fixes = _size(config, probe.sides, count, factor, rules.fixes, any(limits))
        truncated = tuple(np.linspace(0, probe.length - 1, count, dtype=np.int64).tolist())
        if "qwen2_video_frames" in rules.fixes and not self.states_times:
            rounded = _rounded(probe.length, count)
            if (rounded, size) != (truncated, probe.sides):
                return Plan(
                    rules.form, probe.sides, Resize(size), rounded, fixes=fixes | {"qwen2_video_frames"}
                )
        return Plan(rules.form, probe.sides, Resize(size, InterpolationMode.BILINEAR), truncated, fixes=fixes)

    def joins_videos(self, steps: Sequence[int]) -> bool:
        return not self.states_times and sum(steps) > len(steps)

    def positions(
        self,
        owner: upstream.QwenProcessor,
        ids: torch.Tensor,
        items: list[upstream.Item],
        data: Mapping[str, torch.Tensor],
    ) -> upstream.Positioned:
        found = None
        if items and "video_grid_thw" not in data:
            found = owner._compute_image_only_mrope_positions_from_offsets(
                len(ids), items, ids.dtype, ids.device
            )
        positions, delta = found or load(upstream.Positions).MRotaryEmbedding.get_rope_index(
            spatial_merge_size=owner._spatial_merge_size,
            image_token_id=owner.mm_tokens.image_token_id,
            video_token_id=owner.mm_tokens.video_token_id,
            vision_start_token_id=owner.vision_start_token_id,
            model_type=owner.model_type,
            tokens_per_second=owner._tokens_per_second,
            input_ids=ids[None],
            **data,
        )
        return positions.squeeze(1), delta

    def output_fields(self, owner: upstream.QwenProcessor) -> dict[str, object]:
        return {
            "im_start_id": owner.vision_start_token_id,
            "im_end_id": owner.vision_end_token_id,
            "im_token_id": owner.mm_tokens.image_token_id,
            "video_token_id": owner.mm_tokens.video_token_id,
            "audio_token_id": owner.mm_tokens.audio_token_id,
        }


class Qwen25(Qwen2):
    """Its positions count a video's time."""

    uses_times = True

    def plan_video(self, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan:
        plan = super().plan_video(rules, probe, limits, given)
        length = max(probe.length, len(plan.numbers))
        rate = USUAL_RATE if probe.origin == "given" else len(plan.numbers) / length * probe.rate
        if "video_time" not in rules.fixes or rate == self.assumed_rate:
            return plan
        return replace(plan, step_seconds=plan.form.temporal / rate, fixes=plan.fixes | {"video_time"})

    def output_fields(self, owner: upstream.QwenProcessor) -> dict[str, object]:
        has_field = hasattr(load(upstream.Outputs).MultimodalProcessorOutput, "causal_media_prefix")
        return super().output_fields(owner) | ({"causal_media_prefix": True} if has_field else {})


class Qwen3(Qwen2):
    states_times = uses_times = True
    takes_given_frames = False

    def _frames(self, rules: Rules, config: Config, probe: Probe, limits: Limits, count: int) -> Plan:
        """Stock sizes them for Qwen2-VL's patches, and transformers then resizes them again."""
        is_on, form = "qwen3_video_size" in rules.fixes, rules.form
        if not is_on and probe.origin == "file":
            return super()._frames(rules, config, probe, limits, count)
        usual: dict[str, float] = {name: tokens * form.factor**2 for name, tokens in _TOKENS_A_FRAME.items()}
        usual["total_pixels"] = min(_TOKENS_A_CLIP * form.factor**2, _operators_total() or math.inf)
        config = _within(usual | dict(config), limits, probe.sides, count, form.factor, counts_the_clip=True)
        clip_pixels = _clip_pixels(rules)
        config = _at_most(config, clip_pixels / count, probe.sides, form.factor)
        size, fixes = _size(config, probe.sides, count, form.factor, rules.fixes, is_on or any(limits))
        if is_on and "size" not in rules.config:  # so that transformers leaves the frames as they are
            form = form.changed(size={"shortest_edge": 1, "longest_edge": clip_pixels})
        fixes |= {"qwen3_video_size"} if probe.origin == "file" else set()
        return Plan(form, probe.sides, Resize(size), _rounded(probe.length, count), fixes=fixes)


def _rounded(length: int, count: int) -> tuple[int, ...]:
    """The frames that qwen-vl-utils takes, with which the models were trained."""
    return tuple(torch.linspace(0, length - 1, count, device="cpu").round().long().tolist())


def _count(config: Config, probe: Probe, limits: Limits) -> int:
    """By stock's rule, with the request's limits where they are the lower."""

    def by(settings: Config) -> int:
        return _stock().smart_nframes(settings, probe.length, probe.rate)

    usual = {"fps": _stock().FPS, "max_frames": _stock().FPS_MAX_FRAMES}
    if not limits.has_sampling:
        return by(config)
    if "nframes" not in config and not limits.nframes:
        asked = {key: value for key in usual if (value := getattr(limits, key))}
        return by(
            {**config, **{key: min(value, config.get(key, usual[key])) for key, value in asked.items()}}
        )
    if "nframes" in config:
        servers = Limits(nframes=config["nframes"]).most_frames()
    else:  # a short clip gets more frames than its rate gives
        own = Limits(fps=config.get("fps"), max_frames=config.get("max_frames", usual["max_frames"]))
        servers = max(own.most_frames(probe.seconds), by(config))
    return by({"nframes": even(min(probe.length, servers, limits.most_frames(probe.seconds)))})


def _pixel_limits(config: Config) -> tuple[float, float, float]:
    """The least and the most for a frame, and the most for a clip."""
    stock = _stock()
    return (
        config.get("min_pixels", stock.VIDEO_MIN_PIXELS),
        config.get("max_pixels", stock.VIDEO_MAX_PIXELS),
        config.get("total_pixels", stock.VIDEO_TOTAL_PIXELS),
    )


def _within(
    config: Config, limits: Limits, sides: Sides, count: int, factor: int, counts_the_clip: bool
) -> Config:
    """The server's settings, with the request's limits on pixels as far as those allow."""
    floor, ceiling, total = _pixel_limits(config)
    if limits.total_pixels and limits.total_pixels < total:
        config, total = {**config, "total_pixels": limits.total_pixels}, limits.total_pixels
    ceiling = min(ceiling, total * STEP / count)
    least, most = limits.frame_bounds(count if counts_the_clip else 1)
    if least > floor:
        raised = fitting_floor(sides, min(least, ceiling / _HEADROOM), ceiling, factor)
        config = {**config, "min_pixels": max(floor, raised)}
    elif least and (limits.min_pixels or not counts_the_clip):
        config = {**config, "min_pixels": least}
    return _at_most(config, most, sides, factor)


def _at_most(config: Config, pixels: float, sides: Sides, factor: int) -> Config:
    floor, ceiling, _ = _pixel_limits(config)
    if pixels >= ceiling:
        return config
    return {**config, "max_pixels": pixels, "min_pixels": fitting_floor(sides, floor, pixels, factor)}


def _size(
    config: Config, sides: Sides, count: int, factor: int, fixes: frozenset[str], is_our_limit: bool
) -> tuple[Sides, frozenset[str]]:
    """By stock's rule, which rounds a thin video's short side down to nothing. With the fix that acted."""
    if {"resized_height", "resized_width"} <= config.keys():
        size = _stock().smart_resize(config["resized_height"], config["resized_width"], factor=factor)
    else:
        least, most, total = _pixel_limits(config)
        share = max(min(most, total / count * STEP), int(least * _HEADROOM))
        most = min(share, config.get("max_pixels", math.inf))
        size = _stock().smart_resize(*sides, factor=factor, min_pixels=least, max_pixels=most)
    if min(size):
        return size, frozenset()
    if "thin_videos" not in fixes and not is_our_limit:  # under which stock may well have served the clip
        raise ValueError(
            f"A video of {sides[1]}x{sides[0]} is too thin for max_pixels, "
            "unless the server has +thin_videos."
        )
    return (max(size[0], factor), max(size[1], factor)), fixes & {"thin_videos"}


def _clip_pixels(rules: Rules) -> int:
    """The checkpoint's limit on all frames together, unless the operator has set one."""
    most, total = rules.form.bounds[1], rules.config.get("total_pixels") or _operators_total()
    return int(most if rules.config.get("size") else max(most, STEP * total))


def _operators_total() -> float:
    return float(os.environ.get("VIDEO_MAX_PIXELS", 0))


def _without(config: Config, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}
