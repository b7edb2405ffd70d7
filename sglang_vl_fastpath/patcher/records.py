"""How a patch is declared. A target is written `package.module:Class.function`."""

from typing import Literal, NamedTuple


class Patch(NamedTuple):
    name: str
    kind: Literal["exact", "rounding"]
    models: str
    why: str
    retire_when: str
    # Applied once this module is imported. Of several, a release has one.
    modules: tuple[str, ...]
    # Target -> adapter, which is called as adapter(site, *args, **kwargs). A target that a recorded
    # release lacks is left out on that release.
    replaces: dict[str, str] = {}  # noqa: RUF012 (a named tuple's default, never written to)
    # Code whose work the patch does itself. Must be as recorded, and not hooked by anyone else.
    takes_over: tuple[str, ...] = ()
    # Code whose behaviour the patch counts on but still calls. Must be as recorded; may be hooked.
    relies_on: tuple[str, ...] = ()
    # The patch whose adapters run this one.
    needs: str | None = None
    default: bool = True
    # The class that the patch serves, for adapters on a function that many models share.
    subject: str | None = None

    @property
    def targets(self) -> tuple[str, ...]:
        return (*self.replaces, *self.takes_over, *self.relies_on)


def module_of(target: str) -> str:
    return target.partition(":")[0]


def package_of(target: str) -> str:
    return module_of(target).partition(".")[0]
