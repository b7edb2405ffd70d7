import importlib
import os
import tempfile
from pathlib import Path

# Tests choose their own setting; between them, everything is stock.
os.environ["SGLANG_VL_FASTPATH"] = "off"

USE_A_GPU = [Path(__file__).resolve().parent / folder for folder in ("gpu", "srt/ops")]
# So that no worker starts a long file when the others are about to finish.
LONGEST_FIRST = (
    *("models/test_cards", "servers/test_families", "servers/test_ways_to_start", "servers/test_encode_once"),
    *(
        "servers/test_new_media",
        "tools/test_benchmark",
        "servers/test_media_cache",
        "servers/test_operating",
        "servers/test_packaging",
    ),
    *(
        "servers/test_rl",
        "servers/test_relatives",
        "tools/test_cli",
        "models/test_towers",
        "models/test_stepping_aside",
        "tools/test_measure",
        "servers/test_savings",
        "tools/test_demo",
    ),
)


def pytest_configure(config):
    """SGLang picks its device once a process, and all other tests are written for the CPU."""
    chosen = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    if not all(any(path.is_relative_to(folder) for folder in USE_A_GPU) for path in chosen):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "FASTPATH_TESTS_FOLDER" not in os.environ:  # which pytest's workers then share
        folder = tempfile.TemporaryDirectory(prefix="fastpath-tests-")
        os.environ["FASTPATH_TESTS_FOLDER"] = folder.name
        config.add_cleanup(folder.cleanup)
    importlib.import_module("torch")  # a pretend GPU arrives with it, and must before any test module


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(f"{item.path.parent.name}/{item.path.stem}", len(places)))
    for item in items:
        if item.path.parent.name in ("servers", "tools"):
            item.add_marker("slow")
