"""GLM-4.1V and its successors: which frames of a video they get, how large, and at which positions."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.families import GLM
from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.hooks.upstream import Settings
from sglang_vl_fastpath.processor.inputs.options import MediaOptions, SentOptions
from sglang_vl_fastpath.processor.models.base import ModelFamily, ServerConfig
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.models.sizing import (
    FRAMES_A_STEP,
    MOST_FRAMES,
    USUAL_FPS,
    fitting_floor,
    whole_steps,
)
from sglang_vl_fastpath.processor.plan import Plan, Resize, VideoProbe

# The settings of Qwen's on which GLM's processor raises. `glm_server_limits` follows them.
QWENS_SETTINGS: Mapping[Kind, tuple[str, ...]] = {
    "image": ("min_pixels", "max_pixels"),
    "video": ("min_pixels", "max_pixels", "total_pixels", "nframes"),
}

_TOKEN_CAP = "max_tokens_per_frame"
_CAP_FACTOR = 112  # stock rounds a capped frame's sides to this
_CAP_PIXELS_A_TOKEN = 28 * 28
_SGLANGS_SETTINGS = ("fps", "max_frames", _TOKEN_CAP)  # stock follows these itself


class Glm46(ModelFamily):
    record = GLM
    frames_kind = "image"
    kinds_that_need_marks = ("video",)
    stock_chooses_background = True
    stock_has_channels_last = True
    stock_takes_dicts_for = ("video",)
    sampler_takes_a_rate = False

    def has_sound_marks(self, text: str, counts: Mapping[Kind, int]) -> bool:
        """Returns whether each video has its two marks, by which stock tells a frame from an image."""
        tokens = (self.pad_token("video"), *self.record.marks["video"])
        return all(text.count(token) == counts["video"] for token in tokens)

    def server_config(self, kind: Kind, settings: Settings, fixes: frozenset[str]) -> ServerConfig:
        has_fix = "glm_server_limits" in fixes
        withheld: set[str] = set()
        if kind == "video":
            withheld.update(_SGLANGS_SETTINGS)
        if has_fix:
            withheld.update(QWENS_SETTINGS[kind])
        config = self.processor_config(
            kind, {name: settings[name] for name in settings if name not in withheld}
        )
        if has_fix and kind == "image" and settings.keys() & QWENS_SETTINGS["image"]:
            least, most = config.pixel_bounds
            frames = config.temporal_patch_size  # GLM's `size` counts an image as two frames
            least = int((settings.get("min_pixels") or 0) * frames or least)
            most = int((settings.get("max_pixels") or 0) * frames or most)
            config = config.with_kwargs(size={"shortest_edge": min(least, most), "longest_edge": most})
        return ServerConfig(config, settings, fixes)

    def options_that_stock_follows(self, url: object, options: SentOptions) -> frozenset[str]:
        return frozenset({"max_frames"} if isinstance(url, str | bytes) else ())

    def with_server_limits(
        self, config: ServerConfig, options: MediaOptions
    ) -> tuple[MediaOptions, frozenset[str]]:
        kind = config.processor_config.kind
        limits = {name: config.settings[name] for name in QWENS_SETTINGS[kind] if name in config.settings}
        if not limits or "glm_server_limits" not in config.fixes:
            return options, frozenset()
        if kind == "video":  # `server_config` has put an image's limits into its processor's config
            lowest = {
                name: min(value, getattr(options, name) or math.inf)
                for name, value in limits.items()
                if value
            }
            lowest["min_pixels"] = options.min_pixels or lowest.get("min_pixels")
            options = options.model_copy(update=lowest)
        return options, frozenset({"glm_server_limits"})

    def plan_video(
        self, config: ServerConfig, probe: VideoProbe, options: MediaOptions, sent: object
    ) -> Plan:
        stock = upstream.load(upstream.GlmModule)
        processor_config = config.processor_config
        defaults = stock.glm_processor_video_config(processor_config.hf_media_processor) | dict(
            config.settings
        )
        _, items_own = stock.split_glm_video_items([sent])
        [settings] = stock._merge_glm_video_configs(defaults, items_own)
        if probe.origin == "ready":
            fps = probe.fps or float(settings.get("fps") or USUAL_FPS)
            indices = tuple(range(probe.num_frames))
            return Plan(
                processor_config, probe.size_hw, None, indices, tuple(index / fps for index in indices)
            )

        if not probe.fps or probe.fps <= 0:
            raise ValueError("The video does not say how many frames it has in a second.")
        indices = _frame_indices(config, settings, probe, options, self.sampler_takes_a_rate)
        fixes = probe.fixes
        if not indices:
            if "short_videos" not in config.fixes:
                raise ValueError("The video is too short to sample, unless the server has +short_videos.")
            indices = _evenly_spaced(probe, FRAMES_A_STEP)
            fixes |= {"short_videos"}
        size_hw = _pre_resize_hw(
            processor_config, settings.get(_TOKEN_CAP), probe.size_hw, len(indices), options
        )
        resize = Resize(size_hw) if size_hw else None
        timestamps = tuple(map(probe.timestamp_of, indices))
        return Plan(processor_config, probe.size_hw, resize, indices, timestamps, fixes=fixes)

    def frame_ceiling(self, config: ServerConfig, count: int) -> float:
        servers = MediaOptions.from_settings(config.settings)
        return min(
            (config.processor_config.pixel_bounds[1] or math.inf) / count,
            (config.settings.get(_TOKEN_CAP) or math.inf) * _CAP_PIXELS_A_TOKEN,
            servers.max_pixels or math.inf,
            servers.share_of_total_pixels(count),
        )

    def positions(
        self,
        sglang_processor: upstream.Processor,
        ids: torch.Tensor,
        items: list[upstream.Item],
        data: Mapping[str, torch.Tensor],
    ) -> upstream.MropePositions:
        positions, delta = upstream.load(upstream.Positions).MRotaryEmbedding.get_rope_index_glm4v(
            input_ids=ids[None],
            hf_config=sglang_processor.hf_config,
            image_grid_thw=data.get("image_grid_thw"),
            video_grid_thw=data.get("video_grid_thw"),
            attention_mask=torch.ones_like(ids[None]),
        )
        return positions.squeeze(1), delta

    def stock_forgets_grids(self, items: list[upstream.Item]) -> bool:
        return len({item.modality for item in items}) < len(items)

    def output_fields(self, sglang_processor: upstream.Processor) -> dict[str, object]:
        tokens = sglang_processor.mm_tokens
        return {"im_token_id": tokens.image_token_id, "video_token_id": tokens.video_token_id}


class Glm41(Glm46):
    """GLM-4.1V's sampler uses the rate that it is given, which those of its successors do not."""

    sampler_takes_a_rate = True

    def options_that_stock_follows(self, url: object, options: SentOptions) -> frozenset[str]:
        followed = super().options_that_stock_follows(url, options)
        fps = options.get("fps")
        is_followed = followed and isinstance(fps, int | float) and fps <= USUAL_FPS  # stock lowers any other
        return followed | {"fps"} if is_followed else followed


def _frame_indices(
    config: ServerConfig, settings: Settings, probe: VideoProbe, options: MediaOptions, takes_a_rate: bool
) -> tuple[int, ...]:
    """Returns the frames to take: by stock's samplers, or evenly where those cannot follow an option."""
    servers = MediaOptions.from_settings({name: config.settings.get(name) for name in ("fps", "max_frames")})
    if probe.origin == "list":
        return _evenly_spaced(probe, min(options.most_frames(), servers.most_frames()))
    most = min(options.most_frames(probe.duration), servers.max_frames or MOST_FRAMES)
    if options.nframes or (options.fps and not takes_a_rate):
        return _evenly_spaced(probe, min(most, servers.most_frames(probe.duration)))

    if options.fps:
        settings = {**settings, "fps": min(options.fps, servers.fps or math.inf, max(probe.fps, USUAL_FPS))}
    indices = _by_stocks_sampler(config.processor_config, settings, probe)
    # Any `max_frames` makes stock sample otherwise, so one is passed on only if it binds.
    if options.max_frames and len(indices) > options.max_frames:
        settings = {**settings, "max_frames": whole_steps(options.max_frames)}
        indices = _by_stocks_sampler(config.processor_config, settings, probe)
    has_too_many = options.has_sampling and len(indices) > most + FRAMES_A_STEP
    return _evenly_spaced(probe, most) if has_too_many else indices


def _by_stocks_sampler(config: HfProcessorConfig, settings: Settings, probe: VideoProbe) -> tuple[int, ...]:
    stock = upstream.load(upstream.GlmModule)
    clip = probe.num_frames, probe.fps, probe.duration
    indices = stock._hf_sample_frame_indices(config.hf_media_processor, *clip, settings)
    if indices is None:
        indices = stock.glm_sample_frame_indices(
            *clip, target_fps=settings.get("fps"), max_frame_count=settings.get("max_frames")
        )
    return tuple(indices)


def _evenly_spaced(probe: VideoProbe, most: float) -> tuple[int, ...]:
    count = whole_steps(min(probe.num_frames, most))
    return tuple(np.linspace(0, probe.num_frames - 1, count).round().astype(int).tolist())


def _pre_resize_hw(
    config: HfProcessorConfig, token_cap: int | None, size_hw: SizeHW, count: int, options: MediaOptions
) -> SizeHW | None:
    """Returns the size that frames need before transformers' resize, or None if that resize alone will do."""
    least, most = options.frame_bounds(count)
    most = min(most, options.share_of_total_pixels(count))
    usual_pixels = math.prod(config.resized_hw(size_hw, count)) if options.is_set else 0
    if least <= usual_pixels <= most:  # no option binds
        return None if token_cap is None else _capped_hw(size_hw, token_cap)
    _, clip_pixels = config.pixel_bounds
    most = min(most, clip_pixels / count, (token_cap or math.inf) * _CAP_PIXELS_A_TOKEN)
    if usual_pixels > most and math.prod(smart_resize(*size_hw, _CAP_FACTOR, 1, most)) <= most:
        return _capped_hw(size_hw, int(most) // _CAP_PIXELS_A_TOKEN)
    # Stock's cap neither enlarges a frame nor lets a side fall below its factor.
    least = fitting_floor(size_hw, least, most, config.factor)
    height, width = smart_resize(*size_hw, config.factor, least, most)
    return max(height, config.factor), max(width, config.factor)


def _capped_hw(size_hw: SizeHW, tokens: int) -> SizeHW:
    """Returns the size that stock gives a frame under `max_tokens_per_frame`."""
    most = max(int(tokens) * _CAP_PIXELS_A_TOKEN, _CAP_FACTOR**2)
    blocks = [max(round(side / _CAP_FACTOR), 1) for side in size_hw]
    if math.prod(blocks) * _CAP_FACTOR**2 > most:
        excess = math.sqrt(math.prod(size_hw) / most)
        blocks = [max(math.floor(side / excess / _CAP_FACTOR), 1) for side in size_hw]
    return blocks[0] * _CAP_FACTOR, blocks[1] * _CAP_FACTOR
