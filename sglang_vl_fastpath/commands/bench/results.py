"""Measurements, how two sides are compared, and the stored form."""

import dataclasses
import json
import os
import platform
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from scipy import stats

FORMAT_VERSION = 1
CONFIDENCE = 0.99  # a report has dozens of rows; at 95% some would differ by chance alone
NOISE_FLOOR = 1.02  # two boots of one server differ by this much, and repeating rounds does not reveal it
_PACKAGES = ("sglang-vl-fastpath", "sglang", "torch", "transformers", "numpy", "numba", "triton")

# What a stored file must hold
Samples = Annotated[list[Annotated[float, Field(strict=True, allow_inf_nan=False)]], Field(min_length=1)]


class Ratio(NamedTuple):
    """How many times better ours is, with its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low > NOISE_FLOOR:
            return "better"
        return "worse" if self.high < 1 / NOISE_FLOOR else "no measurable difference"


@dataclass
class Row:
    """One metric of one case. The first side is the baseline, the second is ours, and the rest are peers."""

    name: str
    case: str
    metric: str
    unit: str
    samples: dict[str, Samples]  # for each side, one value a round
    higher_is_better: bool = False

    def ratio(self) -> Ratio | None:
        """From the ratios within each round, which cancels the drift of a noisy machine."""
        baseline, ours = self._pairs()
        if len(ours) < 2 or min(*ours, *baseline) <= 0:
            return None
        logs = np.log(baseline / ours) * (-1 if self.higher_is_better else 1)
        return Ratio(*np.exp(_interval(logs)).tolist())

    def difference(self) -> tuple[float, float, float] | None:
        """Ours less the baseline, with its interval. For memory, whose ratios near zero mean nothing."""
        baseline, ours = self._pairs()
        return _interval(ours - baseline) if len(ours) > 1 else None

    @property
    def rounds(self) -> int:
        return len(self._pairs()[0])

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the rounds that both sides have finished."""
        baseline, ours, *_ = [*self.samples.values(), []]
        return np.array(baseline[: len(ours)]), np.array(ours[: len(baseline)])


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return values.mean(), values.mean() - margin, values.mean() + margin


@dataclass
class Results:
    command: str
    options: dict[str, Any]
    hardware: dict[str, Any]
    packages: dict[str, str]
    created: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    agreement: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def start(cls, command: str, options: dict[str, Any]) -> "Results":
        installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
        packages = {name: installed[name] for name in _PACKAGES if name in installed}
        packages |= {"python": platform.python_version()}
        return cls(command, options, _hardware(), packages, datetime.now(UTC).isoformat(timespec="seconds"))

    @classmethod
    def joined(cls, runs: list["Results"]) -> "Results":
        if any((run.hardware, run.packages) != (runs[0].hardware, runs[0].packages) for run in runs):
            raise ValueError("these results come from different hardware or package versions")
        lists = ("rows", "notes", "agreement")
        merged: dict[str, Any] = {
            name: [item for run in runs for item in getattr(run, name)] for name in lists
        }
        return dataclasses.replace(runs[0], **merged)

    def as_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        for entry, row in zip(stored["rows"], self.rows):
            ratio = row.ratio()  # for other readers; `load` works it out again
            entry["ratio"] = ratio and ratio._asdict() | {"verdict": ratio.verdict}
        return stored

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(self.as_stored(), indent=1, default=str) + "\n")

    @classmethod
    def load(cls, file: Path) -> "Results":
        try:
            return cls._from_stored(json.loads(file.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} cannot be read as a result: {error}") from None

    @classmethod
    def _from_stored(cls, stored: object) -> "Results":
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; this release reads version {FORMAT_VERSION}")
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            [first, *_] = error.errors()
            raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": model[1] if model else platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }
