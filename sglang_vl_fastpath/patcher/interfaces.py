"""Checks a package's source against a Protocol that says what a patch uses of it."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar, cast

from sglang_vl_fastpath.patcher import outline
from sglang_vl_fastpath.patcher.records import package_of

_T = TypeVar("_T")
_homes: dict[type, tuple[str, bool]] = {}
_import = functools.cache(importlib.import_module)  # adapters ask on every call


def defined_in(home: str = "") -> Callable[[type[_T]], type[_T]]:
    """The module or class `home` must have each member. Left empty, each patch's record names it."""
    return lambda protocol: _register(protocol, home, True)


def used_in(module: str) -> Callable[[type[_T]], type[_T]]:
    """For attributes that are made at run time: the code of `module` must use each of them."""
    return lambda protocol: _register(protocol, module, False)


def _register(protocol: type[_T], home: str, is_defined: bool) -> type[_T]:
    _homes[protocol] = (home, is_defined)
    return protocol


def load(protocol: type[_T]) -> _T:
    """The module that `protocol` describes."""
    return cast(_T, _import(_homes[protocol][0]))


def describe(reference: str) -> tuple[str, bool, dict[str, Callable[..., object] | None]]:
    """The home of `package.module:Protocol[@home]`, whether it must define the members, and those."""
    name, _, elsewhere = reference.partition("@")
    protocol = pkgutil.resolve_name(name)
    home, is_defined = _homes[protocol]
    methods = {
        name: value
        for name, value in vars(protocol).items()
        if inspect.isfunction(value) and not name.startswith("__")
    }
    return elsewhere or home, is_defined, dict.fromkeys(inspect.get_annotations(protocol)) | methods


def problems(reference: str, folders: Mapping[str, Path | None]) -> list[str]:
    home, is_defined, wanted = describe(reference)
    folder, label = folders[package_of(home)], home.rpartition(":" if ":" in home else ".")[2]
    if is_defined:
        found = folder and outline.members(folder, home)
    else:
        found = (module := folder and outline.of(folder, home)) and dict.fromkeys(module.attributes)
    if not found:
        return [f"{label} is missing"]
    return [f"{label}.{name} is missing" for name in wanted if name not in found] + [
        f"{label}.{name} has another signature"
        for name, method in wanted.items()
        if method
        and isinstance(theirs := found.get(name), outline.Signature)
        and not _accepts(theirs, method)
    ]


def _accepts(theirs: outline.Signature, method: Callable[..., object]) -> bool:
    """Whether a call that fits our `method` fits theirs. With *args, we hand on all that we do not name."""
    ours = list(inspect.signature(method).parameters.values())[1:]
    positional = tuple(p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD)
    keywords = {p.name for p in ours if p.kind is p.KEYWORD_ONLY}
    hands_on = any(p.kind is p.VAR_POSITIONAL for p in ours)
    return (
        theirs.is_async == inspect.iscoroutinefunction(method)
        and theirs.positional[: len(positional)] == positional
        and (theirs.takes_any or keywords <= {*theirs.positional, *theirs.keywords})
        and (hands_on or theirs.required <= {*positional, *keywords})
    )
