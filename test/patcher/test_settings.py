import unittest

from parameterized import parameterized

from sglang_vl_fastpath.catalog import PATCHES, RECORDS
from sglang_vl_fastpath.patcher.settings import switched_off

OF_THE_ROUTES = ("batch_rows", "request_bodies", "reply_details", "engine_options")
ALL = {patch.name for patch in PATCHES}
EXACT = {patch.name for patch in PATCHES if patch.kind == "exact"}
FIXES = {patch.name for patch in PATCHES if patch.kind == "fix"}
TOWER_FIXES = {"rotary_angles", "aligned_corners"}
DEFAULT = ALL - {"triton", "tower_graph"}


class TestSettings(unittest.TestCase):
    @parameterized.expand(
        [
            *((setting, DEFAULT) for setting in ("", "on", "1", " TRUE ", "on,")),
            *((setting, set()) for setting in ("off", "0", "False")),
            ("Exact", EXACT),
            ("strict", DEFAULT),
            ("exact, Strict", EXACT),
            ("on, + Triton,+tower_graph", ALL),
            ("+triton,+tower_graph,+fixes", ALL),
            ("exact,+fixes", EXACT | FIXES),
            ("on,-fixes", DEFAULT - FIXES),
            ("on,+deep_grey,-fixes", DEFAULT - FIXES | {"deep_grey"}),
            ("on,-deep_grey,+fixes", DEFAULT - {"deep_grey"}),
            ("off,+fixes", set()),
            ("off,+fixes,+triton,+qwen_mrope", {"qwen_mrope"}),
            (
                "off,+fixes,+qwen_checks",
                {"qwen_checks"}
                | FIXES
                - {"long_videos", "glm_server_limits", "short_videos", "fresh_embeddings"}
                - TOWER_FIXES,
            ),
            ("on,-qwen_mrope", DEFAULT - {"qwen_mrope"}),
            ("exact,+glm4v_norm", EXACT | {"glm4v_norm"}),
            ("off,+cu_seqlens", {"cu_seqlens"}),
            ("on,-glm_media", DEFAULT - {"glm_media"}),
            ("on,-glm_media,-qwen_media", DEFAULT - {"glm_media", "qwen_media", "disconnects"}),
            ("on,+fixes,-qwen_checks", DEFAULT - {"qwen_checks", "video_time"}),
            ("off,+media_cache", {"media_cache"}),
            ("on,-glm4v_layout", DEFAULT - {"glm4v_layout", "glm4v_norm", "glm4v_pos_embed"}),
        ]
    )
    def test_selection(self, setting, expected):
        self.assertEqual(ALL - switched_off(setting, RECORDS).keys(), expected)

    @parameterized.expand(
        [
            ("off,+cu_seqlens", set()),
            ("off,+glm_pixels", {"processor_choice", "glm_processor", "embedding_salts", *OF_THE_ROUTES}),
            (
                "off,+qwen_checks",
                {"processor_choice", "qwen_processor", "encoder_pipeline", "embedding_salts", *OF_THE_ROUTES},
            ),
        ]
    )
    def test_shared_wrappers_are_in_place_only_for_a_stage_that_is_on(self, setting, expected):
        internal = {patch.name for patch in RECORDS} - ALL
        self.assertEqual(internal - switched_off(setting, RECORDS).keys(), expected)

    @parameterized.expand(
        ["fast", "on,+nothing", "on,triton", "on,+strict", "on,-", "on;+triton", "-glm_processor"]
    )
    def test_an_unknown_word_lists_the_valid_ones(self, setting):
        with self.assertRaisesRegex(ValueError, "on, exact and off.*cu_seqlens, qwen_mrope"):
            switched_off(setting, RECORDS)

    def test_two_modes(self):
        self.assertRaisesRegex(ValueError, "one mode", switched_off, "on,exact", PATCHES)
