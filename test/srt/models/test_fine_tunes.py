"""Checkpoints that were saved otherwise than their makers' own get our processor too."""

from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS, family_named
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase, needs_sglang
from support.faults import edited_checkpoint, serving

OLDER_CLASS = {"processor_config": {"processor_class": "Qwen2VLProcessor"}}
NEWER_CLASS = {"processor_config": {"processor_class": "Qwen2_5_VLProcessor"}}
TENSORS = {"tokenizer_config": {"return_tensors": "pt"}}
NO_RESIZE = {"processor_config": {"image_processor": {"do_resize": False}}}
CLIP = mp4_clip(112, 112, 16, 2)


def image_for(family):
    side = 2 * family_named(family).patch_size
    return encode_image(picture(10 * side, 8 * side))


@needs_sglang
class TestFineTunes(TestCase):
    @parameterized.expand(
        [
            ("qwen2_5_vl", OLDER_CLASS),
            ("qwen2_vl", NEWER_CLASS),
            *((family, edits) for family in TOWERS[1:] for edits in (TENSORS, NO_RESIZE)),
        ]
    )
    def test_exact_gives_stocks_bits(self, family, edits):
        model, results = str(edited_checkpoint(family, **edits)), []
        for setting in ("off", "exact"):
            with serving(family, setting, model_path=model) as processor:
                results.append([processor.prepared([image_for(family)], videos) for videos in ([], [CLIP])])
                self.assertEqual("media_cache" in parts.used(), setting == "exact")
        assert_identical(*results)

    def test_a_video_has_its_true_times_under_the_older_class(self):
        results = []
        for edits in ({}, OLDER_CLASS):
            with serving(
                "qwen2_5_vl", "on", model_path=str(edited_checkpoint("qwen2_5_vl", **edits))
            ) as processor:
                results.append(processor.prepared([], [CLIP], video_config={"fps": 0.5})["positions"])
                self.assertIn("video_time", parts.used())
        assert_identical(*results)

    def test_without_resizing_another_size_gets_a_400(self):
        with serving(
            "qwen3_vl", "on", model_path=str(edited_checkpoint("qwen3_vl", **NO_RESIZE))
        ) as processor:
            self.assertRaisesRegex(
                ValueError, "multiples of 32", processor.prepared, [encode_image(picture(330, 250))]
            )
