import unittest

from parameterized import parameterized

from sglang_vl_fastpath.patcher.settings import switched_off
from sglang_vl_fastpath.patches import PATCHES

ALL = {patch.name for patch in PATCHES}
EXACT = {patch.name for patch in PATCHES if patch.kind == "exact"}
FIXES = {patch.name for patch in PATCHES if patch.kind == "fix"}
DEFAULT = ALL - {"triton", "tower_graph"} - FIXES


class TestSettings(unittest.TestCase):
    @parameterized.expand(
        [
            *((setting, DEFAULT) for setting in ("", "on", "1", " TRUE ", "on,")),
            *((setting, set()) for setting in ("off", "0", "False")),
            ("Exact", EXACT),
            ("strict", DEFAULT),
            ("exact, Strict", EXACT),
            ("on, + Triton,+tower_graph", ALL - FIXES),
            ("+triton,+tower_graph,+fixes", ALL),
            ("exact,+fixes", EXACT | FIXES),
            ("on,+deep_grey", DEFAULT | {"deep_grey"}),
            ("on,-deep_grey,+fixes", DEFAULT | FIXES - {"deep_grey"}),
            ("off,+fixes", set()),
            ("on,-qwen_mrope", DEFAULT - {"qwen_mrope"}),
            ("exact,+glm4v_norm", EXACT | {"glm4v_norm"}),
            ("off,+cu_seqlens", {"cu_seqlens"}),
            ("on,-glm_media", DEFAULT - {"glm_media", "glm_checks"}),
            (
                "on,-glm_media,-qwen_media",
                DEFAULT
                - {
                    "glm_media",
                    "qwen_media",
                    "qwen_video_stream",
                    "disconnects",
                    "early_hash",
                    "media_cache",
                    "glm_checks",
                    "qwen_checks",
                },
            ),
            ("on,-glm4v_layout", DEFAULT - {"glm4v_layout", "glm4v_norm", "glm4v_pos_embed"}),
        ]
    )
    def test_selection(self, setting, expected):
        self.assertEqual(ALL - switched_off(setting, PATCHES).keys(), expected)

    @parameterized.expand(["fast", "on,+nothing", "on,triton", "on,+strict", "on,-", "on;+triton"])
    def test_an_unknown_word_lists_the_valid_ones(self, setting):
        with self.assertRaisesRegex(ValueError, "on, exact and off.*cu_seqlens, qwen_mrope"):
            switched_off(setting, PATCHES)

    def test_two_modes(self):
        self.assertRaisesRegex(ValueError, "one mode", switched_off, "on,exact", PATCHES)
