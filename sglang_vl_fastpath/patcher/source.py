"""Digests a package's definitions from its files, without importing it."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from sglang_vl_fastpath.patcher import outline
from sglang_vl_fastpath.patcher.records import module_of

_DEFINITIONS = (*outline.FUNCTIONS, ast.ClassDef)
_NO_BEHAVIOUR = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


class Summary(NamedTuple):
    digest: str
    decorators: int


def definition(package: Path, target: str) -> Any:
    """The syntax tree of `target`, or None where the package does not define it."""
    target, _, word = outline.resolve(package, target).partition("#")
    file = outline.module_file(package, module_of(target))
    node = file and _find(outline.tree(file, outline.version_of(file)), target)
    return _excerpt(node, word) if node and word else node


def digest(package: Path, target: str) -> str | None:
    """The same on every Python version, and blind to layout, comments, docstrings and annotations."""
    found = summary(package, target)
    return found.digest if found else None


def summary(package: Path, target: str) -> Summary | None:
    target = outline.resolve(package, target)
    file = outline.module_file(package, module_of(target))
    return _summary(package, target, outline.version_of(file)) if file else None


@functools.cache
def _summary(package: Path, target: str, _file_version: tuple[int, int]) -> Summary | None:
    node = definition(package, target)
    return node and Summary(
        hashlib.sha256(ascii(_plain(node)).encode()).hexdigest()[:16],
        len(getattr(node, "decorator_list", ())),
    )


def _find(node: Any, target: str) -> Any:
    for name in target.partition(":")[2].split("."):
        found = [n for n in getattr(node, "body", ()) if isinstance(n, _DEFINITIONS) and n.name == name]
        node = found[-1] if found else None
    return node


def _excerpt(node: ast.AST, word: str) -> ast.Module:
    """The simple statements and the conditions that mention the variable `word`, in their order."""
    parts: list[ast.stmt] = []
    for part in sorted((n for n in ast.walk(node) if isinstance(n, ast.stmt)), key=lambda n: n.lineno):
        part = ast.Expr(part.test) if isinstance(part, ast.If | ast.While) else part
        if not hasattr(part, "body") and any(getattr(name, "id", None) == word for name in ast.walk(part)):
            parts.append(part)
    return ast.Module(parts, [])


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
