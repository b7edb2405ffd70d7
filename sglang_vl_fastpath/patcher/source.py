"""Reads and digests a package's definitions from its files, without importing it."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from sglang_vl_fastpath.patcher.records import module_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NO_BEHAVIOUR = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


class Summary(NamedTuple):
    digest: str
    decorators: int


def module_file(package: Path, module: str) -> Path | None:
    """The file of `module`, in the top-level package whose folder is `package`."""
    path = package.joinpath(*module.split(".")[1:])
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def definition(package: Path, target: str) -> Any:
    """The syntax tree of `target`, or None where the package does not define it."""
    file = module_file(package, module_of(target))
    return file and _find(_parse(file.read_bytes()), target)


def digest(package: Path, target: str) -> str | None:
    """The same on every Python version, and blind to layout, comments, docstrings and annotations."""
    found = summary(package, target)
    return found.digest if found else None


def summary(package: Path, target: str) -> Summary | None:
    file = module_file(package, module_of(target))
    if file is None:
        return None
    stat = file.stat()
    return _summary(package, target, stat.st_mtime_ns, stat.st_size)


def forget_trees() -> None:
    _parse.cache_clear()


@functools.cache
def _parse(text: bytes) -> Any:
    return ast.parse(text)


@functools.cache
def _summary(package: Path, target: str, *_file_version: int) -> Summary | None:
    node = definition(package, target)
    return node and Summary(
        hashlib.sha256(ascii(_plain(node)).encode()).hexdigest()[:16], len(node.decorator_list)
    )


def _find(node: Any, target: str) -> Any:
    for name in target.partition(":")[2].split("."):
        found = [n for n in getattr(node, "body", ()) if isinstance(n, _DEFINITIONS) and n.name == name]
        node = found[-1] if found else None
    return node


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_bare_string(item)]
    if isinstance(node, ast.JoinedStr):
        # Python 3.12 leaves empty constants in f-strings.
        return ["JoinedStr", [_plain(part) for part in node.values if getattr(part, "value", None) != ""]]
    if isinstance(node, ast.AST):
        # Empty fields are left out, since newer Pythons add some.
        fields = [(k, v) for k, v in ast.iter_fields(node) if k not in _NO_BEHAVIOUR and v not in (None, [])]
        return [type(node).__name__, [(k, _plain(v)) for k, v in sorted(fields, key=lambda field: field[0])]]
    return node


def _is_bare_string(node: Any) -> bool:
    return (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and type(node.value.value) is str
    )
