"""GLM-4.1V and its successors: which frames of a video they get, how large, and at which positions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.families import GLM
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import limits as request_limits
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.form import Form, Sides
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

_CAP = "max_tokens_per_frame"
_CAP_FACTOR, _CAP_PIXELS = 112, 28 * 28  # stock rounds a capped frame's sides, and counts a token so
_SAMPLING = ("fps", "max_frames", _CAP)  # which stock follows itself
_PIXELS = ("min_pixels", "max_pixels")
# Qwen's limits, on which GLM's processor raises
FOREIGN = {"image": _PIXELS, "video": (*_PIXELS, "total_pixels", "nframes")}
_USUAL_MOST_FRAMES = 768


class Glm46(Family):
    record = GLM
    chooses_a_background = True
    has_channels_last = True
    needs_marks = takes_dicts = ("video",)
    frames_are = "image"

    def has_sound_marks(self, text: str, counts: Mapping[str, int]) -> bool:
        """Stock tells a frame from an image by the marks around a video."""
        marks = self.record.marks["video"]
        return text.count(self.pad("video")) == counts["video"] and all(
            text.count(one) == counts["video"] for one in marks
        )

    def rules(self, kind: str, config: Config, fixes: frozenset[str]) -> Rules:
        is_on = "glm_server_limits" in fixes
        own = (*_SAMPLING * (kind == "video"), *FOREIGN[kind] * is_on)
        form = self.form(kind, {key: value for key, value in config.items() if key not in own})
        if is_on and kind == "image" and config.keys() & _PIXELS:
            least, most = (  # its `size` counts an image twice
                int(config[name] * form.temporal if config.get(name) else usual)
                for name, usual in zip(_PIXELS, form.bounds)
            )
            form = form.changed(size={"shortest_edge": min(least, most), "longest_edge": most})
        return Rules(form, config, fixes)

    def known_to_stock(self, url: object) -> frozenset[str]:
        return frozenset({"max_frames"} if isinstance(url, str | bytes) else ())

    def with_the_servers(self, rules: Rules, limits: Limits) -> tuple[Limits, frozenset[str]]:
        kind = rules.form.kind
        foreign = {key: rules.config[key] for key in FOREIGN[kind] if key in rules.config}
        if not foreign or "glm_server_limits" not in rules.fixes:
            return limits, frozenset()
        if kind == "video":  # an image's are in its form
            lowest: dict[str, Any] = {
                key: min(one, getattr(limits, key) or math.inf) for key, one in foreign.items() if one
            }
            lowest["min_pixels"] = limits.min_pixels or lowest.get("min_pixels")
            limits = limits._replace(**lowest)
        return limits, frozenset({"glm_server_limits"})

    def plan_video(self, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan:
        stock, form = load(upstream.GlmModule), rules.form
        servers = stock.glm_processor_video_config(form.part) | dict(rules.config)
        [config] = stock._merge_glm_video_configs(servers, stock.split_glm_video_items([given])[1])
        if probe.origin == "given":
            rate, numbers = probe.rate or float(config.get("fps") or USUAL_RATE), tuple(range(probe.length))
            return Plan(form, probe.sides, None, numbers, tuple(one / rate for one in numbers))
        if not probe.rate or probe.rate <= 0:
            raise ValueError("The video does not say how many frames it has in a second.")
        numbers, fixes = _numbers(rules, config, probe, limits), probe.fixes
        if not numbers and "short_videos" in rules.fixes:
            numbers, fixes = _evenly(probe, STEP), fixes | {"short_videos"}
        elif not numbers:
            raise ValueError("The video is too short to sample, unless the server has +short_videos.")
        seconds = tuple(probe.times[one] if probe.times else one / probe.rate for one in numbers)
        size = _size(form, config.get(_CAP), probe.sides, len(numbers), limits)
        return Plan(form, probe.sides, size and Resize(size), numbers, seconds, fixes=fixes)

    def positions(
        self, owner: upstream.Processor, ids: torch.Tensor, items: object, data: Mapping[str, torch.Tensor]
    ) -> upstream.Positioned:
        positions, delta = load(upstream.Positions).MRotaryEmbedding.get_rope_index_glm4v(
            input_ids=ids[None],
            hf_config=owner.hf_config,
            image_grid_thw=data.get("image_grid_thw"),
            video_grid_thw=data.get("video_grid_thw"),
            attention_mask=torch.ones_like(ids[None]),
        )
        return positions.squeeze(1), delta

    def forgets_grids(self, items: list[upstream.Item]) -> bool:
        return len({item.modality for item in items}) < len(items)

    def output_fields(self, owner: upstream.Processor) -> dict[str, object]:
        return {
            "im_token_id": owner.mm_tokens.image_token_id,
            "video_token_id": owner.mm_tokens.video_token_id,
        }


class Glm41(Glm46):
    """Unlike its successors' sampler, this one uses the rate that it is given."""

    def known_to_stock(self, url: object) -> frozenset[str]:
        return frozenset({"max_frames", "fps"} if isinstance(url, str | bytes) else ())


def _numbers(rules: Rules, config: Config, probe: Probe, limits: Limits) -> tuple[int, ...]:
    """By stock's samplers, and evenly where those cannot be told a limit."""
    servers = request_limits.of_a_config({key: rules.config.get(key) for key in ("fps", "max_frames")})
    if probe.origin == "list":
        return _evenly(probe, min(limits.most_frames(), servers.most_frames()))
    if limits.nframes:
        usual = int(config.get("_max_duration", 0) * USUAL_RATE) or _USUAL_MOST_FRAMES
        servers = servers._replace(max_frames=servers.max_frames or usual)
        return _evenly(probe, min(servers.most_frames(probe.seconds), limits.most_frames(probe.seconds)))
    if limits.fps and limits.fps < (config.get("fps") or USUAL_RATE):
        config = {**config, "fps": limits.fps}
    numbers = _sampled(rules.form, config, probe)
    if limits.max_frames and len(numbers) > limits.max_frames:  # any limit makes stock sample otherwise
        numbers = _sampled(rules.form, {**config, "max_frames": even(limits.max_frames)}, probe)
    most = limits.most_frames(probe.seconds)
    return _evenly(probe, most) if len(numbers) > most + STEP else numbers


def _sampled(form: Form, config: Config, probe: Probe) -> tuple[int, ...]:
    stock, clip = load(upstream.GlmModule), (probe.length, probe.rate, probe.seconds)
    numbers = stock._hf_sample_frame_indices(form.part, *clip, config)
    if numbers is None:
        limits: dict[str, Any] = {
            "target_fps": config.get("fps"),
            "max_frame_count": config.get("max_frames"),
        }
        numbers = stock.glm_sample_frame_indices(*clip, **limits)
    return tuple(numbers)


def _evenly(probe: Probe, most: float) -> tuple[int, ...]:
    return tuple(np.linspace(0, probe.length - 1, even(min(probe.length, most))).round().astype(int).tolist())


def _size(form: Form, cap: int | None, sides: Sides, count: int, limits: Limits) -> Sides | None:
    """Before transformers' resize. Stock rounds a frame's sides under any cap, so none is set in vain."""
    least, most = limits.frame_bounds(count)
    most = min(most, limits.share_of_the_total(count))
    pixels = math.prod(form.final_size(sides, count)) if any(limits) else 0
    if least <= pixels <= most:
        return None if cap is None else _capped(sides, cap)
    most = min(most, form.bounds[1] / count, (cap or math.inf) * _CAP_PIXELS)
    if pixels > most and math.prod(smart_resize(*sides, _CAP_FACTOR, 1, most)) <= most:
        return _capped(sides, int(most) // _CAP_PIXELS)
    # The cap neither enlarges a frame nor lets a side fall below its factor.
    height, width = smart_resize(*sides, form.factor, fitting_floor(sides, least, most, form.factor), most)
    return max(height, form.factor), max(width, form.factor)


def _capped(sides: Sides, tokens: int) -> Sides:
    """As under stock's `max_tokens_per_frame`."""
    most = max(int(tokens) * _CAP_PIXELS, _CAP_FACTOR**2)
    blocks = [max(round(side / _CAP_FACTOR), 1) for side in sides]
    if math.prod(blocks) * _CAP_FACTOR**2 > most:
        excess = math.sqrt(math.prod(sides) / most)
        blocks = [max(math.floor(side / excess / _CAP_FACTOR), 1) for side in sides]
    return blocks[0] * _CAP_FACTOR, blocks[1] * _CAP_FACTOR
