"""Runs a part of one of `verify`'s checks under the user's setting."""

import contextlib
from collections.abc import Iterator

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.patcher.settings import switched_off
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_same_media


def is_applied(name: str) -> bool:
    return any((row.name, row.state) == (name, "applied") for row in sglang_vl_fastpath.status())


class Patched:
    """`with patched():` runs a block under the user's setting, and notes which patches it used."""

    def __init__(self, setting: str) -> None:
        self.setting = setting
        self.used: set[str] = set()
        self.reasons: dict[str, str] = {}  # for which each patch last left a call to stock
        self.raised = False

    def selects(self, name: str) -> bool:
        return name not in switched_off(self.setting, PATCHES)

    def assert_same_media(self, ours: object, stock: object) -> None:
        (assert_same_media if self.selects("byte_pixels") else assert_identical)(ours, stock)

    @contextlib.contextmanager
    def __call__(self, *switches: str, fix: str | None = None) -> Iterator[None]:
        """Of the patches that are meant to give other items than stock, only `fix` is on."""
        differing = ["chat_prefix", *(patch.name for patch in PATCHES if patch.kind == "fix")]
        others = [f"-{name}" for name in differing if name != fix]
        with parts.setting(",".join([self.setting, *switches, *others])):
            try:
                yield
            except Exception:
                self.raised = True
                raise
            finally:
                self.used |= parts.used()
                for record in PATCHES:
                    patch = sglang_vl_fastpath._engine.applied(record.name)
                    if patch and (
                        reason := patch.unused or patch.idle or next(reversed(patch.left_to_stock), None)
                    ):
                        self.reasons[record.name] = reason
