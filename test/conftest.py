import os

# Tests choose their own setting; between them, everything is stock.
os.environ["SGLANG_VL_FASTPATH"] = "off"


def pytest_collection_modifyitems(items):
    # These boot three servers at once and fill every core, so CI's other jobs get their turn first.
    items.sort(key=lambda item: item.path.name == "test_servers.py")
