"""The installed SGLang as if it were the next release: nothing is recorded for it, or for a later one."""

import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image
from sglang_vl_fastpath.testing.server import IMPORT_FIRST, ServerError
from support.fixes import is_old_line
from support.servers import NO_CACHE, ServerTestCase, ask, ask_all, live, right_answers_for, server_for

FAMILY = "qwen3_vl"
# The release before this one has no record of it.
NEW_FLAGS = ("--mm-io-worker-num", "3") if is_old_line() else ("--media-url-timeout", "17")
ANOTHER_FILTER = """
import sys
from unittest import mock
from sglang.srt.multimodal.processors import qwen_vl
home = sys.modules[qwen_vl.smart_nframes.__module__]
home.InterpolationMode = mock.Mock(BILINEAR=home.InterpolationMode.NEAREST)
"""


def package_before_this_release(folder):
    copy = Path(shutil.copytree(Path(sglang_vl_fastpath.__file__).parent, Path(folder, "sglang_vl_fastpath")))
    recorded = json.loads((file := copy / "catalog/digests.json").read_text())
    versions = list(recorded["sglang"])
    earlier = versions[: versions.index(importlib.metadata.version("sglang"))]
    recorded["sglang"] = {version: recorded["sglang"][version] for version in earlier}
    file.write_text(json.dumps(recorded))
    options = json.loads((file := copy / "common/known_options.json").read_text())
    file.write_text(json.dumps({version: options[version] for version in earlier if version in options}))
    return earlier[-1]


@pytest.mark.rare
class TestNextRelease(ServerTestCase):
    @pytest.mark.also_on("older_sglang_rarely")
    def test_the_caches_and_the_fixes_survive(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        known = package_before_this_release(folder)
        command = [
            "bash",
            "-c",
            f'cd {folder} && PYTHONPATH={folder}:$PYTHONPATH exec "$@"',
            "-",
            *IMPORT_FIRST,
        ]
        page = Image.new("RGBA", (448, 224))
        ImageDraw.Draw(page).text((10, 60), "TOTAL 42", fill="black", font_size=64)
        clear = answers.request(FAMILIES[FAMILY], [encode_image(page, "PNG")])
        with server_for(FAMILY, "on", *NEW_FLAGS, env=NO_CACHE, command=command) as server:
            self.assertRegex(server.log(), f"WARNING: we do not know .*{NEW_FLAGS[0]}")
            self.assertIn(f"compared with sglang {known}", server.log())
            self.assert_agree(ask_all(server, FAMILY), right_answers_for(FAMILY), "on")
            self.assert_agree({"": ask(server, clear)}, {"": ask(live(FAMILY, "exact,+fixes"), clear)}, "on")
            for start in "abc":
                ask(server, clear | {"text": start + clear["text"]})
            used = set().union(*server.patches("using").values())
            self.assertLessEqual({"media_cache", "embedding_cache", "chat_prefix", "clear_background"}, used)
            for fix in (patch.name for patch in PATCHES if patch.kind == "fix"):
                self.assertNotRegex(server.log(), rf"WARNING.*\b{fix}\b")

    def test_without_the_fixes_strict_stops_and_on_warns(self):
        with server_for("qwen2_5_vl", "on", prelude=ANOTHER_FILTER) as server:
            self.assertRegex(server.log(), "WARNING: .*answers will be stock's.*clear_background")
        strict = server_for("qwen2_5_vl", "on,strict", prelude=ANOTHER_FILTER)
        self.addCleanup(strict.stop)
        self.assertRaises(ServerError, strict.start().wait, 600)
        self.assertRegex(strict.log(), "refuses to start(?s:.*)clear_background: in a trial")
