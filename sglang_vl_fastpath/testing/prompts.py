"""Token-level prompts with images and videos, laid out as each family's processor lays them out."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

IMAGE, VIDEO, VISION_START, VISION_END, VIDEO_START, VIDEO_END = range(901, 907)
MERGE, TOKENS_PER_SECOND = 2, 2
MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v")
GLM_CONFIG = SimpleNamespace(
    image_token_id=IMAGE,
    video_start_token_id=VIDEO_START,
    video_end_token_id=VIDEO_END,
    vision_config=SimpleNamespace(spatial_merge_size=MERGE),
)


@dataclass
class Prompt:
    model_type: str
    ids: list[int] = field(default_factory=list)
    images: list[Sequence[int]] = field(default_factory=list)
    videos: list[Sequence[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    # A count of text tokens, or a span's (times, rows, columns)
    parts: list[int | tuple[list[int], int, int]] = field(default_factory=list)

    @property
    def function(self) -> str:
        return "get_rope_index_glm4v" if self.model_type == "glm4v" else "get_rope_index"

    def text(self, count: int, token: int = 7) -> "Prompt":
        self.ids += [token] * count
        self.parts += [count] if count else []
        return self

    def image(self, h: int, w: int) -> "Prompt":
        self.images.append((1, h, w))
        return self._span(IMAGE, [0], h, w)

    def video(self, t: int, h: int, w: int, seconds: float = 1.0) -> "Prompt":
        self.videos.append((t, h, w))
        self.seconds.append(seconds)
        if self.model_type == "qwen2_vl":
            return self._span(VIDEO, list(range(t)), h, w)
        if self.model_type == "qwen2_5_vl":
            times = np.arange(t, dtype=np.float32) * np.float32(seconds) * np.float32(TOKENS_PER_SECOND)
            return self._span(VIDEO, times.astype(int).tolist(), h, w)
        is_glm = self.model_type == "glm4v"
        self.text(is_glm, VIDEO_START)
        for frame in range(t):
            self.text(len(str(frame)) + 5)._span(IMAGE if is_glm else VIDEO, [0], h, w)  # after its timestamp
        return self.text(is_glm, VIDEO_END)

    def _span(self, token: int, times: list[int], h: int, w: int) -> "Prompt":
        self.text(1, VISION_START)
        self.ids += [token] * (len(times) * (h // MERGE) * (w // MERGE))
        self.parts.append((times, h // MERGE, w // MERGE))
        return self.text(1, VISION_END)

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `function`."""
        shared = {
            "input_ids": torch.tensor([self.ids]),
            "image_grid_thw": torch.tensor(self.images) if self.images else None,
            "video_grid_thw": torch.tensor(self.videos) if self.videos else None,
        }
        if self.model_type == "glm4v":
            return shared | {
                "hf_config": GLM_CONFIG,
                "attention_mask": torch.ones(1, len(self.ids), dtype=torch.long),
            }
        return shared | {
            "spatial_merge_size": MERGE,
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "vision_start_token_id": VISION_START,
            "model_type": self.model_type,
            "tokens_per_second": TOKENS_PER_SECOND,
            "second_per_grid_ts": torch.tensor(self.seconds) if self.model_type == "qwen2_5_vl" else None,
        }


def random_prompt(model_type: str, rng: random.Random) -> Prompt:
    prompt = Prompt(model_type)
    for _ in range(rng.randint(1, 5)):
        prompt.text(rng.choice([0, 1, 5, 70, 2500]))
        h, w = (2 * rng.randint(1, 7) for _ in range(2))
        if rng.random() < 0.5:
            for _ in range(rng.randint(1, 3)):
                prompt.image(h, w)
        else:
            prompt.video(rng.randint(1, 12), h, w, rng.choice([0.04, 0.7, 1.0, 2.5]))
    return prompt.text(rng.choice([0, 3]))


def sglang_function(name: str) -> Callable[..., Any]:
    """SGLang's M-RoPE function as its processors call it, patched or not."""
    from sglang.srt.layers.rotary_embedding import MRotaryEmbedding

    return getattr(MRotaryEmbedding, name)
