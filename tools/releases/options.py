"""Scans a release's source for the flags and the options that its media processors may follow."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path

from releases.trees import Tree
from sglang_vl_fastpath.common import known_options
from sglang_vl_fastpath.common.known_options import Options

# The code that our processor stands in for. Not every release has every file.
_PROCESSORS = (
    "processors/base_processor.py",
    "processors/qwen_vl.py",
    "processors/glm4v.py",
    "media_artifacts/base.py",
    "qwen_vl_media_processing.py",
    "serving_preprocessing.py",
)
_DECLARATIONS = ("server_args.py", "arg_groups/fields/*.py", "environ.py")


def scan(tree: Tree) -> Options:
    """Returns the flags that concern media or that a processor mentions, and the processors' own words."""
    files = [tree.folder / "srt/multimodal" / name for name in _PROCESSORS]
    texts, attributes = known_options.mentioned_in(file.read_text() for file in files if file.exists())
    mentioned = texts | attributes
    declared = _declared(tree.folder / "srt")
    return Options(
        {name for name in declared if name in mentioned or known_options.is_about_media(name)}, texts
    )


def unknown(tree: Tree) -> list[str]:
    """Returns the names in this release that no recorded release has."""
    found, known = scan(tree), known_options.load()
    return sorted((found.flags - known.flags) | (found.keys - known.keys))


def record(tree: Tree) -> None:
    found, recorded = scan(tree), json.loads(known_options.FILE.read_text())
    recorded[tree.version] = {"flags": " ".join(sorted(found.flags)), "keys": " ".join(sorted(found.keys))}
    known_options.FILE.write_text(json.dumps(recorded, indent=1) + "\n")


def _declared(folder: Path) -> Iterator[str]:
    """Yields the fields of the classes that hold the server's arguments and environment variables."""
    for file in (file for pattern in _DECLARATIONS for file in folder.glob(pattern)):
        for definition in ast.parse(file.read_bytes()).body:
            if not isinstance(definition, ast.ClassDef):
                continue
            for statement in definition.body:
                if isinstance(statement, ast.AnnAssign):
                    yield ast.unparse(statement.target)
                elif isinstance(statement, ast.Assign):
                    yield ast.unparse(statement.targets[0])
