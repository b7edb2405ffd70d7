"""The names that a package's files define, import and use, read without importing it."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sglang_vl_fastpath.patcher.records import module_of

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Signature(NamedTuple):
    positional: tuple[str, ...]
    keywords: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # has both *args and **kwargs
    is_async: bool


class Class(NamedTuple):
    members: "dict[str, Signature | None]"  # None for an attribute
    bases: tuple[str, ...]


class Module(NamedTuple):
    members: "dict[str, Class | Signature | None]"
    imports: dict[str, str]  # name -> target, for every `from ... import`, those inside functions too
    attributes: frozenset[str]  # that its code reads or writes, on anything
    starred: tuple[str, ...]  # the modules of its `from ... import *`


def module_file(package: Path, module: str) -> Path | None:
    """The file of `module`, in the top-level package whose folder is `package`."""
    path = package.joinpath(*module.split(".")[1:])
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def version_of(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_mtime_ns, stat.st_size


@functools.cache
def tree(file: Path, _version: tuple[int, int]) -> ast.Module:
    """Large, so the caller clears this cache when it is done."""
    return ast.parse(file.read_bytes())


def of(package: Path, module: str) -> Module | None:
    file = module_file(package, module)
    return _outline(file, version_of(file), module) if file else None


def resolve(package: Path, target: str) -> str:
    """`target` in the module that defines it, or as it is if none does."""
    module, _, qualified_name = target.partition(":")
    name, dot, rest = qualified_name.partition(".")
    for _ in range(8):  # imports can go round in a circle
        found = of(package, module)
        source = _imported(package, found, name) if found and not found.members.get(name) else None
        if source is None or source.partition(".")[0] != module.partition(".")[0]:
            break
        module, _, name = source.partition(":")
    return f"{module}:{name}{dot}{rest}"


def _imported(package: Path, module: Module, name: str) -> str | None:
    if name in module.imports:
        return module.imports[name]
    homes = (
        home for home in reversed(module.starred) if (there := of(package, home)) and there.members.get(name)
    )
    return next((f"{home}:{name}" for home in homes), None)


def members(package: Path, home: str) -> "dict[str, Class | Signature | None] | None":
    """Those of a module, or of a class with its bases in the package. None if `home` is not there."""
    if ":" not in home:
        found = of(package, home)
        return found.members if found else None
    home = resolve(package, home)
    found = of(package, module_of(home))
    definition = found and found.members.get(home.partition(":")[2])
    if not isinstance(definition, Class):
        return None
    inherited: dict[str, Class | Signature | None] = {}
    for base in reversed(definition.bases):
        inherited |= members(package, f"{module_of(home)}:{base}") or {}
    return inherited | definition.members


@functools.cache
def _outline(file: Path, version: tuple[int, int], module: str) -> Module:
    root, imports, attributes, starred = tree(file, version), {}, set(), []
    parents = module.split(".") + ["__init__"] * (file.stem == "__init__")
    for node in ast.walk(root):
        if isinstance(node, ast.Attribute):
            attributes.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            source = (
                ".".join([*parents[: -node.level], *filter(None, [node.module])])
                if node.level
                else node.module
            )
            imports.update({alias.asname or alias.name: f"{source}:{alias.name}" for alias in node.names})
            starred += [str(source)] * (node.names[0].name == "*")
    classes = {node.name: _class(node) for node in _statements(root) if isinstance(node, ast.ClassDef)}
    return Module({**_defined(root), **classes}, imports, frozenset(attributes), tuple(starred))


def _class(node: ast.ClassDef) -> Class:
    assigned = {
        part.attr: None
        for part in ast.walk(node)
        if isinstance(part, ast.Attribute)
        and isinstance(part.ctx, ast.Store)
        and getattr(part.value, "id", None) == "self"
    }
    bases = tuple(base.id for base in node.bases if isinstance(base, ast.Name))
    return Class({**assigned, **_defined(node)}, bases)


def _defined(scope: ast.AST) -> dict[str, Signature | None]:
    found: dict[str, Signature | None] = {}
    for node in _statements(scope):
        if isinstance(node, FUNCTIONS):
            is_property = any("property" in ast.unparse(mark) for mark in node.decorator_list)
            found[node.name] = None if is_property else _signature(node)
        elif isinstance(node, ast.ImportFrom):
            found |= dict.fromkeys(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                found |= {name.id: None for name in ast.walk(target) if isinstance(name, ast.Name)}
    return found


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Those of the scope itself, under `if` and `try` too, less those that only a type checker sees."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            continue
        yield node
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(node)


def _signature(node: ast.FunctionDef | ast.AsyncFunctionDef) -> Signature:
    given = node.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    required = positional[: len(positional) - len(given.defaults)]
    required += [
        argument.arg for argument, default in zip(given.kwonlyargs, given.kw_defaults) if default is None
    ]
    return Signature(
        tuple(name for name in positional if name not in ("self", "cls")),
        frozenset(argument.arg for argument in given.kwonlyargs),
        frozenset(required) - {"self", "cls"},
        bool(given.vararg and given.kwarg),
        isinstance(node, ast.AsyncFunctionDef),
    )
