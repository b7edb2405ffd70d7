"""The cards that the GPU tests know, and what docs/patches.md says runs on each."""

import os
import re
from pathlib import Path

import torch

from pretend_gpu.cards import CARDS
from sglang_vl_fastpath.testing.environment import PLATFORM
from sglang_vl_fastpath.testing.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/patches.md"
IS_PRETEND = bool(os.environ.get("PRETEND_GPU"))


def this_card():
    """A real card counts as the pretend one on which SGLang makes the same choices."""
    if torch.version.hip:
        return "rocm"
    return {9: "h100", 10: "b200", 12: "b200"}.get(torch.cuda.get_device_capability()[0], "l40s")


def pretending(card):
    """Changes to the environment that give a child process this card, in place of the CPU platform."""
    path = [
        p for p in os.environ.get("PYTHONPATH", "").split(":") if p and not Path(p, f"{PLATFORM}.py").exists()
    ]
    path.append(str(Path(__file__).with_name("startup")))
    return {
        "PRETEND_GPU": card,
        "PYTHONPATH": ":".join(path),
        "SGLANG_PLATFORM": "",
        "OMP_NUM_THREADS": "1",  # its kernels are small, and waking a second thread costs more than it saves
        "CUDA_VISIBLE_DEVICES": "0",
    }


def documented_patches(card, family, kind):
    """Those that serve a request of this `kind` (images or video), by the table "What runs where"."""
    table = PAGE.read_text().partition("## What runs where")[2].partition("\n## ")[0]
    header, _, *rows = (
        re.split(r" *\| *", line)[1:-1] for line in table.splitlines() if line.startswith("|")
    )
    place = header.index(CARDS[card].name)
    tower, prefix = FAMILIES[family].tower.name, FAMILIES[family].processor.prefix
    found = set()
    for row in rows:
        if row[place] in ("yes", kind):
            found |= set(re.findall(r"`(\w+)`", row[0]))
    own = (f"{tower}_", f"{prefix}_", *(["qwen3_image"] if tower == "qwen3_vl" else []))
    found = {name for name in found if name.startswith(own) or not name.startswith(("qwen", "glm"))}
    return found - ({"qwen_mrope"} if "qwen3_image_mrope" in found else set())
