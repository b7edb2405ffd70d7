"""The command itself, in a process that has SGLang's environment. Its first argument is the setting."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sglang_vl_fastpath.catalog import coverage
from sglang_vl_fastpath.catalog.engines import patching
from sglang_vl_fastpath.commands import checkpoint
from sglang_vl_fastpath.commands.inspect import files, picture, report
from sglang_vl_fastpath.commands.inspect.report import Finding
from sglang_vl_fastpath.commands.inspect.views import PLAIN_FEATURES, View, Viewer
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.patcher.settings import without_strict
from sglang_vl_fastpath.telemetry.log import logger
from sglang_vl_fastpath.testing import parts

# These keep the features in this process, and the request on the path that tells its details.
_PLAIN_FLAGS = ("--mm-feature-transport", "cpu", "--mm-preprocess-cache-size-mb", "0")


def main(setting: str, arguments: Mapping[str, Any], flags: Sequence[str]) -> int:
    warnings.simplefilter("ignore")
    save_to = Path(arguments["save"]) if arguments["save"] else None
    paths = files.find(list(map(Path, arguments["paths"])), without=save_to)
    if not paths:
        print("There is no file to inspect.", file=sys.stderr)
        return 1

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel("WARNING")
        viewer = None
        with contextlib.redirect_stdout(sys.stderr):  # SGLang's own words must not get into the JSON
            resolved = checkpoint.resolve([*flags, *_PLAIN_FLAGS, *_flags_for_local_files()])
            if coverage.is_covered(resolved.model):
                cleanup.enter_context(parts.setting(f"{setting},{PLAIN_FEATURES}"))
                viewer = cleanup.enter_context(contextlib.closing(Viewer(resolved)))
        if viewer is None or not viewer.is_ours:
            print(
                f"Under {setting}, our processor does not serve this {resolved.model.type}.", file=sys.stderr
            )
            return 2
        changes_the_tower = _changes_the_tower(resolved.model)

        findings = []
        for finding in _inspect(paths, viewer, arguments["options"], save_to):
            findings.append(finding)
            if not arguments["json"]:
                tqdm.write("\n".join(report.lines_of(finding)))

    if arguments["json"]:
        print(report.as_json(findings, setting))
    else:
        if changes_the_tower:
            print("\nOn this model, rotary_angles also changes the embedding of every file a little.")
        print(f"\n{report.summary_line(findings)}")
    return 0 if any(finding.is_readable for finding in findings) else 1


def _flags_for_local_files() -> list[str]:
    from sglang.srt.server_args import ServerArgs

    return ["--allow-local-media-files"] if hasattr(ServerArgs, "allow_local_media_files") else []


def _inspect(
    paths: Sequence[Path], viewer: Viewer, options: Mapping[str, Any], save_to: Path | None
) -> Iterator[Finding]:
    taken_names: set[str] = set()
    for path in tqdm(paths, unit="file", disable=len(paths) == 1, leave=False):
        try:
            kind, content = files.read(path)
        except OSError as error:
            unread = View([], [], refusal=f"{str(error.strerror).capitalize()}.")
            yield Finding(path, unread, unread)
            continue
        views = viewer.views(kind, content, options)
        finding = Finding(path, *(view._replace(features=[]) for view in views))
        if save_to and finding.is_readable:
            picture.side_by_side(views, viewer.config(kind)).save(save_to / _free_name(path, taken_names))
        yield finding


def _free_name(path: Path, taken: set[str]) -> str:
    """Returns `photo.jpg.png` for `photo.jpg`, with a number if another folder had that name too."""
    names = chain([f"{path.name}.png"], (f"{path.name}.{number}.png" for number in count(2)))
    name = next(name for name in names if name not in taken)
    taken.add(name)
    return name


def _changes_the_tower(model: Model) -> bool:
    rows = coverage.for_model(patching, patching.forecast(with_internal=True), model).rows
    return any(row.name == "rotary_angles" and row.state == "applies" for row in rows)


if __name__ == "__main__":
    sys.exit(main(without_strict(sys.argv[1] or "on"), json.loads(sys.argv[2]), sys.argv[3:]))
