"""`status`: which patches apply to the installed SGLang, from its source alone."""

import importlib.util
import json
import os
import sys
import textwrap
from collections.abc import Sequence
from importlib import metadata

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import coverage
from sglang_vl_fastpath.common.families import GLM
from sglang_vl_fastpath.common.known import KNOWN
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.patcher.engine import Status
from sglang_vl_fastpath.patcher.settings import VARIABLE, wants_strict
from sglang_vl_fastpath.processor.video import decode_device

_PLUGIN = "sglang_vl_fastpath"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown version)" if importlib.util.find_spec(package) else None


def _why_serve_patches_nothing() -> str | None:
    if not os.environ.get(VARIABLE, "").strip():
        return f"{VARIABLE} is not set"
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and _PLUGIN not in map(str.strip, allowed.split(",")):
        return f"SGLANG_PLUGINS leaves out {_PLUGIN}"
    if _PLUGIN not in metadata.entry_points(group="sglang.srt.plugins").names:
        return "the package is importable but not installed"
    return None


def _headline(rows: Sequence[Status]) -> str:
    applying, selected = (
        sum(row.state in states for row in rows) for states in (["applies"], ["applies", "skipped"])
    )
    outcome = f"would apply {applying} of {selected} selected patches" if applying else "would patch nothing"
    if applying < selected and wants_strict(os.environ.get(VARIABLE, "")):
        outcome += ", and refuse to start a model that needs a skipped one"
    if reason := _why_serve_patches_nothing():
        return f"`sglang serve` would patch nothing, because {reason}; `import {_PLUGIN}` {outcome}."
    return f"`sglang serve` and `import {_PLUGIN}` {outcome}."


def _narrowed(rows: Sequence[Status]) -> list[Status]:
    """A patch that applies may still lack, for some of its models, another that it needs there."""
    engine = sglang_vl_fastpath._engine
    known = {name: coverage.for_model(engine, rows, model) for name, model in KNOWN.items()}
    found = []
    for place, row in enumerate(row for row in rows if not engine.record(row.name).is_internal):
        own = {name: one.rows[place] for name, one in known.items() if row.name not in one.foreign}
        if row.state == "applies" and (lost := [name for name in own if own[name].state != "applies"]):
            models = ", ".join(name for name in own if name not in lost)
            row = row._replace(models=models, reason=f"not for {', '.join(lost)}: {own[lost[0]].reason}")
        found.append(row)
    return found


def show(as_json: bool, strict: bool, required: Sequence[str] | None, model: Model | None = None) -> int:
    engine = sglang_vl_fastpath._engine
    rows = engine.forecast(with_internal=True)
    rows = coverage.for_model(engine, rows, model).rows if model else _narrowed(rows)
    versions = {"sglang_vl_fastpath": sglang_vl_fastpath.__version__} | {
        package: _version(package) for package in ("sglang", "transformers")
    }
    setting = os.environ.get(VARIABLE) or "on"
    decoding = (
        "on the CPU" if model and model.processor == GLM.processor_class else decode_device.on_this_machine()
    )
    if as_json:
        patches = [{key: value for key, value in row._asdict().items() if key != "calls"} for row in rows]
        print(
            json.dumps(
                {"versions": versions, "setting": setting, "videos": decoding, "patches": patches}, indent=1
            )
        )
    else:
        print(_headline(rows))
        print(", ".join(f"{name} {version or 'is not installed'}" for name, version in versions.items()))
        if model:
            print(f"model: {model.type}, as {model.classes[0]}")
        print(f"videos are decoded {decoding}")
        print(f"setting: {setting}\n\n{'patch':22}{'state':9}{'class':10}models")
        for row in rows:
            print(f"{row.name:22}{row.state:9}{row.kind:10}{row.models}")
            if row.reason:
                print(textwrap.indent(textwrap.fill(row.reason, 80), " " * 22))
    faults = _faults(rows, required) if strict or required else []
    for fault in faults:
        print(f"error: {fault}.", file=sys.stderr)
    return 1 if faults else 0


def _faults(rows: Sequence[Status], required: Sequence[str] | None) -> list[str]:
    if required:
        missing = [row for row in rows if row.name in required and (row.state != "applies" or row.reason)]
    else:
        missing = [row for row in (*rows, *sglang_vl_fastpath._reports.forecast()) if row.state == "skipped"]
    faults = [
        f"{row.name} is {row.reason}. To ask about one model, give --model-path"
        if row.state == "applies"
        else f"{row.name} would be {row.state}: {row.reason}"
        for row in missing
    ]
    is_meant_for_serve = not required and os.environ.get(VARIABLE) and sglang_vl_fastpath._engine.selected
    if is_meant_for_serve and (reason := _why_serve_patches_nothing()):
        faults.append(f"`sglang serve` would ignore {VARIABLE}, because {reason}")
    return faults
