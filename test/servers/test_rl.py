"""An RL worker's ways: the manual's example, and new weights in the middle of a video."""

import json
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import mp4_clip, picture
from support import run_python
from support.servers import QUICK_BOOT, ServerTestCase, ask, requests_for, server_for, with_a_silent_tower

FAMILY = "qwen2_5_vl"
PAGE = Path(__file__).parents[2] / "docs/rl.md"
DRIVER = """
if __name__ == "__main__":
    import json, sys
    options = dict(
        device="cpu", attention_backend="torch_native", mm_attention_backend="sdpa",
        sampling_backend="pytorch",
        disable_overlap_schedule=True, max_total_tokens=8192, mem_fraction_static=0.95, sleep_on_idle=True,
        preferred_sampling_params='{"temperature": 0}',
    )
    steps = rollouts(*sys.argv[1:], **options)
    firsts = [[one["meta_info"]["output_token_logprobs"][0][0] for one in step] for step in steps]
    used = [patch.name for patch in sglang_vl_fastpath.status() if patch.calls]
    print("RESULT", json.dumps([firsts, used]))
"""
# Prints the size of each chunk's rows, and waits while a file exists.
WATCH = """
import os, time
from sglang.srt.managers import mm_utils

def watched(*args, embed=mm_utils.get_embedding_and_mask, **kwargs):
    result = embed(*args, **kwargs)
    if result[0] is not None:
        print("ROWS", float(result[0].abs().max()), flush=True)
    time.sleep(0.5 * os.path.exists({slow!r}))
    return result

mm_utils.get_embedding_and_mask = watched
"""


class TestRl(ServerTestCase):
    @pytest.mark.rare
    def test_the_manuals_example(self):
        script, image = parts.scratch() / "rollouts.py", parts.scratch() / "photo.jpg"
        script.write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1] + DRIVER)
        (sideways := Image.Exif())[274] = 6
        picture(400, 200).save(image, exif=sideways)
        done = run_python(
            script, parts.checkpoint(FAMILY), with_a_silent_tower(FAMILY), image, env=QUICK_BOOT
        )
        self.assertIn("RESULT", done.stdout, done.stderr[-3000:])
        (before, after), used = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
        self.assertEqual((len(before), len(after)), (4, 4))
        self.assertTrue(set(before).isdisjoint(after), (before, after))
        self.assertLessEqual({"expanded_ids", "media_cache"}, set(used))

    def test_no_old_row_is_used_after_an_update_during_a_prefill(self):
        self.check_an_update_during_a_prefill("on")

    @pytest.mark.rare
    def test_nor_under_exact(self):
        self.check_an_update_during_a_prefill("exact")

    def check_an_update_during_a_prefill(self, setting):
        slow, key = parts.scratch() / f"slow-{setting}", uuid.uuid4().hex
        env, watch = {"SGLANG_VLM_CACHE_SIZE_MB": "0"}, WATCH.format(slow=str(slow))
        server = server_for(FAMILY, setting, "--admin-api-key", key, env=env, prelude=watch)
        server._http.headers["Authorization"] = f"Bearer {key}"
        body = answers.request(FAMILIES[FAMILY], [], [mp4_clip(320, 240, 40, fps=2)])

        def rows():
            return [float(size) for size in re.findall(r"ROWS (\S+)", server.log())]

        with server, ThreadPoolExecutor() as pool:
            slow.touch()
            start, reply = len(rows()), pool.submit(server.post, "/generate", body)
            while len(rows()) == start and not reply.done():
                time.sleep(0.05)
            server.post("/pause_generation", {"mode": "in_place"}).raise_for_status()
            update = {"model_path": str(with_a_silent_tower(FAMILY)), "flush_cache": False}
            server.post("/update_weights_from_disk", update).raise_for_status()
            paused_at = len(rows())
            slow.unlink()
            server.post("/continue_generation", {}).raise_for_status()
            reply.result().raise_for_status()
            self.assertTrue(all(rows()[start:paused_at]))
            self.assertEqual(set(rows()[paused_at:]), {0})

    def test_no_cache_has_an_old_embedding_after_an_update_without_a_flush(self):
        key, watch = uuid.uuid4().hex, WATCH.format(slow=str(parts.scratch() / "never"))
        server = server_for(FAMILY, "on", "--admin-api-key", key, prelude=watch)
        server._http.headers["Authorization"] = f"Bearer {key}"
        body = requests_for(FAMILY)["both"]

        def rows(start):
            """Another start of the prompt gets past the prefix cache."""
            before = len(server.log())
            ask(server, body | {"text": start + body["text"]})
            return {bool(float(size)) for size in re.findall(r"ROWS (\S+)", server.log()[before:])}

        with server:
            self.assertEqual([rows(start) for start in "abc"], [{True}] * 3)
            update = {"model_path": str(with_a_silent_tower(FAMILY)), "flush_cache": False}
            server.post("/update_weights_from_disk", update).raise_for_status()
            self.assertEqual((rows("d"), server.fixes()["fresh_embeddings"]), ({False}, 1))
