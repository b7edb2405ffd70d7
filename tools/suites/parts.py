"""The parts in which the tests run. Each is one pytest process."""

import ctypes.util
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}  # other parts need the cores
_OLDER_SGLANG = {"SGLANG_VERSION": "0.5.23", **_UNCOMPILED}
_MODELS = "test/srt/models"
_CARDS = f"{_MODELS}/test_cards.py"
# These run with torch.compile, and with every thread.
_TOWERS = [f"{_MODELS}/test_{name}.py" for name in ("towers", "tower_fixes", "scheduler", "work_counts")]
_MEDIA = [_MODELS, *(f"--ignore={file}" for file in (_CARDS, *_TOWERS))]
_OPS_AND_PATCHER = ["test/srt/ops", "test/patcher"]


class Part(NamedTuple):
    name: str
    arguments: Sequence[str]  # for pytest
    env: Mapping[str, str] = {}
    is_rare: bool = False  # whether only `--all` runs it
    command: Sequence[str] = ("tools/test",)


def all_parts() -> list[Part]:
    """Returns the usual parts and then the rare ones, each with the longest first."""
    groups = [
        Part("servers", ["test/servers"]),  # one part, so that its tests can share their servers
        Part("media", _MEDIA, _UNCOMPILED),
        Part("towers", _TOWERS),
        Part("tools", ["test/tools"]),
        Part("cards", [_CARDS]),
        Part("ops", _OPS_AND_PATCHER),
    ]
    usual = [group._replace(arguments=[*group.arguments, "-m", "not rare"]) for group in groups]
    usual.append(Part("older", ["test/servers", "test/patcher", "-m", "older_sglang"], _OLDER_SGLANG))
    usual.append(Part("without-sglang", [], command=("tools/test-plain", "3.13")))

    rare = [
        Part(f"{group.name}-rare", [*group.arguments, "-m", "rare and not older_sglang_only"], group.env)
        for group in groups
    ]
    rare.append(Part("older-models", [_MODELS, "-m", "not newest_sglang_only"], _OLDER_SGLANG))
    rare.append(
        Part("older-servers", ["test/servers", "test/tools", "-m", "older_sglang_rarely"], _OLDER_SGLANG)
    )
    rare.append(
        Part("older-ops", [*_OPS_AND_PATCHER, "-m", "sglang and not newest_sglang_only"], _OLDER_SGLANG)
    )
    # torchcodec seeks differently with each FFmpeg. All other parts use PyAV's.
    if ctypes.util.find_library("avcodec"):
        env = {"FASTPATH_FFMPEG": "system", **_UNCOMPILED}
        rare.append(Part("system-ffmpeg", [_MODELS, "-m", "system_ffmpeg"], env))
    return [*usual, *(part._replace(is_rare=True) for part in rare)]
