"""How a patch is declared.

A target is written `package.module:Class.function`. It is followed through the package's imports, so it
may name a module that uses the code in place of the one that defines it today.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

_NONE: Mapping = MappingProxyType({})


class Models(NamedTuple):
    """Those that a patch serves."""

    text: str
    why_not: Callable[[Any], str | None] = lambda model: None

    def __str__(self) -> str:
        return self.text


class Trait(NamedTuple):
    """It holds if the code of `target` has `word`, or with `is_an_absence` if it has not."""

    target: str
    word: str
    is_an_absence: bool = False


class Hook(NamedTuple):
    """What a patch changes in SGLang's code, and what it must find there."""

    # Target -> adapter, which is called as adapter(site, *args, **kwargs).
    # One that does the target's work needs it to be as recorded. One that calls it needs its signature.
    replaces: Mapping[str, str] = _NONE
    wraps: Mapping[str, str] = _NONE
    # Other code whose work the patch does. It must be as recorded, and not hooked by anyone else.
    takes_over: tuple[str, ...] = ()
    # Code that the patch skips, and that only has to be free of others' hooks.
    bypasses: tuple[str, ...] = ()
    # Code that the patch calls, and whose behaviour an answer depends on. It must be as recorded.
    # `target#name` narrows that to the statements which mention `name`.
    relies_on: tuple[str, ...] = ()
    # The Protocols that describe what else it uses. `Protocol@target` looks for the names in another place.
    reads: tuple[str, ...] = ()
    # What its adapters must know of the release at hand.
    traits: Mapping[str, Trait] = _NONE
    # Trait -> why the patch cannot act on a release that has it.
    idle_with: Mapping[str, str] = _NONE
    # A function that returns whether the loaded code behaves as the patch assumes.
    probe: str | None = None
    # It changes nothing in the calls that it wraps, and so may go around others' hooks.
    only_observes: bool = False
    # Under `strict`, the process ends as soon as it is skipped.
    is_vital: bool = False
    # The class that the patch serves, for adapters on a function that many models share.
    subject: str | None = None

    @property
    def digested(self) -> tuple[str, ...]:
        """The targets that must be as they were recorded."""
        return (*self.replaces, *self.takes_over, *self.relies_on)


class Patch(NamedTuple):
    """Something that the setting switches. Most have no hook, and are a branch in another patch's adapter."""

    name: str
    kind: Literal["exact", "rounding", "fix"]
    models: Models
    why: str
    retire_when: str
    module: str  # the patch is applied once this is imported
    hook: Hook = Hook()

    # The patches whose adapters run this one. It goes off with the last of them.
    needs: tuple[str, ...] = ()
    # Further groups like `needs`: it needs one patch of each.
    also_needs: tuple[tuple[str, ...], ...] = ()
    # The patches that this one's adapters ask about, and can do without.
    uses: tuple[str, ...] = ()
    # The kinds of process in which it can act: `http`, `scheduler` and `encoder`.
    roles: tuple[str, ...] = ("http",)
    default: bool = True
    # It only holds wrappers that other patches share. No setting names it: it is on while one of those is.
    is_internal: bool = False
    # The patches that it takes to a further place. A server that has that place loses them with it.
    carries: tuple[str, ...] = ()
    # Gives a reason, if a setting of its own turns it off. Raises ValueError if that setting is wrong.
    why_off: Callable[[], str | None] | None = None

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """It needs one patch of each."""
        return tuple(filter(None, (*self.also_needs, self.needs)))

    @property
    def dependencies(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    def lacking(self, lost: Container[str]) -> tuple[str, ...]:
        """The patches among the `lost` of which it would need one."""
        return next((group for group in self.groups if all(name in lost for name in group)), ())

    def lack(self, lost: Container[str]) -> str | None:
        return f"needs {' or '.join(names)}" if (names := self.lacking(lost)) else None


def check_dependencies(patches: Sequence[Patch]) -> None:
    names = [patch.name for patch in patches]
    for place, patch in enumerate(patches):
        if wrong := (set(patch.dependencies) - set(names[:place])) | (set(patch.uses) - set(names)):
            raise ValueError(
                f"{patch.name} depends on {', '.join(sorted(wrong))}: unknown, or listed too late"
            )


def module_of(target: str) -> str:
    return target.partition(":")[0]


def package_of(target: str) -> str:
    return module_of(target).partition(".")[0]
