"""`status`: which patches apply to the installed SGLang, from its source alone."""

import importlib.util
import json
import os
import textwrap
from importlib import metadata

import sglang_vl_fastpath
from sglang_vl_fastpath.patcher.settings import VARIABLE


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown version)" if importlib.util.find_spec(package) else None


def show(as_json: bool) -> int:
    rows = sglang_vl_fastpath._engine.forecast()
    versions = {"sglang_vl_fastpath": sglang_vl_fastpath.__version__} | {
        package: _version(package) for package in ("sglang", "transformers")
    }
    setting = os.environ.get(VARIABLE) or "on"
    if as_json:
        patches = [{key: value for key, value in row._asdict().items() if key != "calls"} for row in rows]
        print(json.dumps({"versions": versions, "setting": setting, "patches": patches}, indent=1))
        return 0
    print(", ".join(f"{name} {version or 'is not installed'}" for name, version in versions.items()))
    print(f"setting: {setting}\n\n{'patch':22}{'state':9}{'class':10}models")
    for row in rows:
        print(f"{row.name:22}{row.state:9}{row.kind:10}{row.models}")
        if row.reason:
            print(textwrap.indent(textwrap.fill(row.reason, 80), " " * 22))
    return 0
