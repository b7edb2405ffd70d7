import importlib
import os
from pathlib import Path

import pytest

# Tests choose their own setting; between them, everything is stock.
os.environ["SGLANG_VL_FASTPATH"] = "off"

USE_A_GPU = [Path(__file__).resolve().parent / folder for folder in ("gpu", "srt/ops")]


def pytest_configure(config):
    """SGLang picks its device once a process, and all other tests are written for the CPU."""
    chosen = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    if not all(any(path.is_relative_to(folder) for folder in USE_A_GPU) for path in chosen):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    importlib.import_module("torch")  # a pretend GPU arrives with it, and must before any test module


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the markers
def pytest_collection_modifyitems(items):
    # SGLang 0.5 writes a CPU's choices to the environment, which the pretend cards' processes would inherit.
    items.sort(key=lambda item: item.path.name != "test_cards.py")
    for item in items:
        if item.path.parent.name in ("servers", "tools") or item.get_closest_marker("rare"):
            item.add_marker("slow")
        # A marker cannot be put on one case of a parameterized test, so `also_on` names the case.
        for mark in list(item.iter_markers("also_on")):
            if mark.kwargs.get("case", "") in item.name:
                item.add_marker(mark.args[0])
