"""Real servers of the models that derive from our families, stock against patched."""

import pytest
from parameterized import parameterized

from support.servers import ServerTestCase, ask_all, booted, server_for

STAGES = {
    "media_cache",
    "glm_checks",
    "glm_pixels",
    "glm_media",
    "byte_pixels",
    "encode_once",
    "frame_slices",
}


@pytest.mark.rare
class TestRelatives(ServerTestCase):
    @parameterized.expand([("glm46v", "glm4v"), ("glm4v_moe", "glm4v"), ("glm_ocr", "glm_ocr")])
    def test_it_starts_under_strict_and_agrees(self, family, tower):
        chunks = ("--chunked-prefill-size", "128")
        with booted(*(server_for(family, side, *chunks) for side in ("off", "on,strict"))) as (
            stock,
            ours,
        ):
            self.assert_agree(ask_all(ours, family), ask_all(stock, family), "on")
            used = set().union(*ours.patches("using").values())
            self.assertLessEqual(STAGES | {f"{tower}_layout", f"{tower}_norm", "glm_mrope"}, used)
            self.assertLessEqual(used, set().union(*ours.patches("patched").values()))
            self.assertNotRegex(ours.log(), r"sglang_vl_fastpath\[pid \d+\] WARNING")
