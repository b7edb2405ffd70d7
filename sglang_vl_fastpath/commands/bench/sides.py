"""The servers that `serve` compares: their names, their settings and their flags."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands.bench.workloads import NEW_VIDEO_PIXELS, TOKENS_OF_A_CHAT, Workload
from sglang_vl_fastpath.patcher.settings import switched_off

_GENERATED_CONTEXT = 65536  # also the smallest --max-total-tokens that a generated model gets
_MOST_FRAMES = 480  # of 720p: SGLang refuses a clip whose sampled frames exceed 1,280 MiB
_NEW_VIDEO_FRAMES = 60
_GLMS_FEWEST_PIXELS = 12544


class Side(NamedTuple):
    name: str
    setting: str  # SGLANG_VL_FASTPATH
    flags: tuple[str, ...] = ()
    only_repeats: bool = False
    env: tuple[tuple[str, str], ...] = ()

    def takes(self, workload: Workload) -> bool:
        return workload.repeats_media or not self.only_repeats


SGLANG_CACHE = Side("SGLang's cache", "off", ("--mm-preprocess-cache-size-mb", "4096"), only_repeats=True)


def _side(setting: str, name: str, own: str) -> Side:
    """`own` holds flags for this side alone, after any variables in the form NAME=VALUE."""
    if len(switched_off(setting, PATCHES)) == len(PATCHES):
        name, setting = "stock", "off"
    flags, env = shlex.split(own), []
    while flags and (variable := re.fullmatch(r"(\w+)=(.*)", flags[0], re.DOTALL)):
        env.append((variable[1], variable[2]))
        flags.pop(0)
    return Side(f"{name} {own}".strip(), setting, tuple(flags), env=tuple(env))


def choose(
    baseline: str, setting: str, workloads: Sequence[Workload], first_flags: str = "", second_flags: str = ""
) -> list[Side]:
    """The baseline, ours, and SGLang's own cache if a workload gives it something to do."""
    first = _side(baseline, f"fastpath {baseline}", first_flags)
    second = _side(setting, "fastpath" if first.setting == "off" else f"fastpath {setting}", second_flags)
    if second.name == first.name:
        second = second._replace(name=f"{first.name} again")
    return [first, second, *([SGLANG_CACHE] if any(map(SGLANG_CACHE.takes, workloads)) else [])]


def video_limits(workloads: Sequence[Workload], scale: int) -> list[str]:
    """The flags that the workloads' videos need. They hold for every workload of the run."""
    names = {workload.name for workload in workloads}
    limits = {}
    if "same_video" in names and 60 * scale > _MOST_FRAMES:  # SGLang samples 60 frames a unit of scale
        limits["max_frames"] = _MOST_FRAMES
    if "new_video" in names:
        limits["max_pixels"] = NEW_VIDEO_PIXELS
    return ["--mm-process-config", json.dumps({"video": limits})] if limits else []


def for_glms_new_video(side: Side) -> Side:
    """Stock's GLM answers 500 to `max_pixels`. Its `size` sets the same limit, for all frames together."""
    if "glm_server_limits" not in switched_off(side.setting, PATCHES):
        return side
    size = {"shortest_edge": _GLMS_FEWEST_PIXELS, "longest_edge": NEW_VIDEO_PIXELS * _NEW_VIDEO_FRAMES}
    return side._replace(flags=("--mm-process-config", json.dumps({"video": {"size": size}}), *side.flags))


def room_for_chats(scale: int, concurrency: int) -> tuple[list[str], dict[str, str]]:
    """Flags and variables with which a generated model takes a round's chats, and keeps them all cached."""
    context = TOKENS_OF_A_CHAT * scale
    if context * concurrency <= _GENERATED_CONTEXT:
        return [], {}
    flags = ["--max-total-tokens", str(max(context * concurrency, 2 * _GENERATED_CONTEXT))]
    if context <= _GENERATED_CONTEXT:
        return flags, {}
    # SGLang allocates a row as long as the context for each running request, and allows thousands.
    flags += ["--context-length", str(context), "--max-running-requests", str(64 * concurrency)]
    return flags, {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
