"""Builds the towers, checks each side against stock, and times the sides in turn until the time is up."""

import pkgutil
import time
from collections import defaultdict
from typing import Any

import torch
from tqdm import tqdm

from sglang_vl_fastpath.commands.measure.sides import STOCK, Level, Side, other_backends
from sglang_vl_fastpath.common.families import TowerFamily
from sglang_vl_fastpath.layers.graphs import SIZES
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import distance

IMAGES = {"448x448": (448, 448), "720p": (1280, 720), "1080p": (1920, 1080)}
_ROUNDS = 5
_CALLS = 3  # for each image in a round
_FARTHEST = 0.08  # from stock. Rounding to bfloat16 adds up to about 0.02 over a real tower's blocks


class Trial:
    def __init__(self, family: TowerFamily, config: Any, dtype: torch.dtype, deadline: float) -> None:
        self.family, self.config, self.dtype, self.deadline = family, config, dtype, deadline
        self.seconds: dict[Side, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.problems: dict[Side, str] = {}
        self.sides: list[Side] = []
        self.images: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # those for which there is time
        self._towers: dict[str, Any] = {}
        self._expected: dict[str, torch.Tensor] = {}

    def run(self, backend: str | None, levels: list[Level], tries_backends: bool) -> None:
        """`backend` is the one that the flags chose, if they did."""
        with tqdm(desc="building the tower", unit="step", leave=False) as progress:
            current = self._build(backend, levels[-1])
            backends = [current, *(other_backends(current) if tries_backends else ())]
            self.sides = [Side(name, level) for name in backends for level in levels]
            self._choose_images(current)
            progress.reset(len(self.sides) * _ROUNDS)
            for side in self.sides * _ROUNDS:
                progress.set_description(f"timing {side.level.label} with {side.backend}")
                if side not in self.problems and time.monotonic() < self.deadline and self.images:
                    self._take_a_turn(side)
                progress.update()

    def _take_a_turn(self, side: Side) -> None:
        """A side is timed straight after its check, since a later one may compile until the time is up."""
        try:
            if side not in self.seconds:
                self._check(side)
            if side not in self.problems:
                self._time(side)
        except Exception as error:  # a back end may be missing, or refuse this tower
            self.problems[side] = f"cannot run: {error!r}"[:200]

    def _build(self, backend: str | None, fullest: Level) -> str:
        """Under the fullest setting, so that it has every kernel. All towers share their weights."""
        parts.start_ranks()
        parts.publish(**({"mm_attention_backend": backend} if backend else {}))
        kind = pkgutil.resolve_name(f"{self.family.module}:{self.family.tower_class}")
        with parts.setting(fullest.setting):
            tower = parts.build_seeded(kind, self.config, self.dtype, next(iter(self._towers.values()), None))
        self._towers[name := tower.blocks[0].attn.qkv_backend_name] = tower
        return name

    def _choose_images(self, backend: str) -> None:
        """Keep stock's outputs. On a slow device, leave out the images that would take too long."""
        tower, rate, planned = self._towers[backend], 0.0, 0.0
        for name, (width, height) in IMAGES.items():
            merge = tower.spatial_merge_size
            block = merge * self.config.patch_size
            inputs = parts.tower_inputs(
                tower, [(1, merge * round(height / block), merge * round(width / block))]
            )
            work = len(inputs[0]) ** 1.25  # attention grows faster than the rest
            # Each side is checked once and timed at least once.
            if time.monotonic() + planned + rate * work * 2 * (len(self.sides) + 1) > self.deadline:
                return
            self._expected[name] = tower(*inputs)
            seconds = _seconds(tower, inputs)
            self.images[name], rate, planned = inputs, seconds / work, planned + 2 * len(self.sides) * seconds

    def _check(self, side: Side) -> None:
        if side.backend not in self._towers:
            self._build(side.backend, self.sides[-1].level)
        tower = self._towers[side.backend]
        parts.publish(mm_attention_backend=side.backend)
        with parts.setting(side.level.setting):
            if side.level.patch == "tower_graph":
                rows = [len(pixels) for pixels, _ in self.images.values() if len(pixels) <= SIZES[-1]]
                parts.capture_graphs(tower, [min(size for size in SIZES if size >= n) for n in rows])
            for name, inputs in self.images.items():
                found = distance(tower(*inputs), self._expected[name])
                if not found <= _FARTHEST:
                    self.problems[side] = f"DIFFERS from stock by {found:.2g} on {name}"
                    return
            if side.level is not STOCK and side.level.patch not in parts.used():
                self.problems[side] = f"{side.level.patch} does not run"

    def _time(self, side: Side) -> None:
        tower = self._towers[side.backend]
        parts.publish(mm_attention_backend=side.backend)
        with parts.setting(side.level.setting):
            slow = _seconds(tower, next(iter(self.images.values()))) > 1  # this call makes the setting's plan
            for name, inputs in self.images.items():
                self.seconds[side][name] += [_seconds(tower, inputs) for _ in range(1 if slow else _CALLS)]


def _seconds(tower: Any, inputs: tuple[torch.Tensor, torch.Tensor]) -> float:
    """From an idle card to the result, as a lone request sees it."""
    wait = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    tower(*inputs)
    wait()
    return time.perf_counter() - start
