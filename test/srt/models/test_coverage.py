"""What we say that a model gets is what it gets."""

import contextlib
from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath.catalog import coverage
from sglang_vl_fastpath.catalog.engines import patching
from sglang_vl_fastpath.common import describing
from sglang_vl_fastpath.common.known import KNOWN
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.ops.mrope import QWEN_MODEL_TYPES
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, assert_same_media, distance
from sglang_vl_fastpath.testing.families import FAMILIES, RELATIVES
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture
from support import TestCase
from support.faults import process, serving

GENERATED = dict(zip(KNOWN, (*[*FAMILIES][:4], *[*RELATIVES][:2], "glm4v", *[*RELATIVES][2:]), strict=True))
MEDIA = [encode_image(picture(200, 150))], [gif_clip(112, 84, 12)]


def gets(model, setting="on"):
    with parts.setting(setting):
        rows = coverage.for_model(patching, patching.forecast(with_internal=True), model).rows
    return {row.name for row in rows if row.state == "applies"}, {row.name: row.reason for row in rows}


def described(processor, architecture=None, model_type=None):
    config = processor.config.hf_config
    with mock.patch.multiple(
        config,
        architectures=[architecture or config.architectures[0]],
        model_type=model_type or config.model_type,
    ):
        return describing.describe(processor.config, processor.sglang)


class TestCoverage(TestCase):
    @parameterized.expand(GENERATED.items())
    def test_the_known_models_are_as_their_classes_say(self, name, family):
        with serving(family, "off") as processor:
            model = described(processor)
        self.assertIn(KNOWN[name].classes[0], model.classes)
        self.assertEqual(model._replace(classes=()), KNOWN[name]._replace(classes=()))

    @parameterized.expand(RELATIVES)
    def test_a_relative_gets_what_we_say_up_to_the_language_models_input(self, family):
        from sglang.srt.managers import mm_schedule

        found = {}
        for setting in ("off", "exact", "on,-fixes"):
            mm_schedule.init_mm_embedding_cache(0 if setting != "off" else 1 << 30)
            with serving(family, setting) as processor:
                model, prompt = path.build_model(processor), processor.family.prompt(1, 1)
                self.assertEqual(type(model.visual).__name__, (facts := described(processor)).tower)
                media = [processor.prepared(*MEDIA) for _ in range(2)]
                ids, inputs = path.deliver(processor, process(processor, prompt, *MEDIA))
                rows = torch.cat(
                    [path.embed(model, (ids, inputs, at, at + 32)) for at in range(0, len(ids), 32)]
                )
                found[setting], used = (media, rows), parts.used()
        assert_identical(found["exact"], found["off"])
        assert_same_media(found["on,-fixes"][0], found["off"][0])
        self.assertLess(distance(found["on,-fixes"][1], found["off"][1]), 0.02)
        tower, prefix = processor.family.tower.name, processor.family.processor.prefix
        own = {
            f"{tower}_layout",
            f"{tower}_norm",
            *(f"{prefix}_{name}" for name in ("checks", "pixels", "mrope")),
        }
        self.assertLessEqual(own | {"media_cache", "byte_pixels", "encode_once", "frame_slices"}, used)
        self.assertLessEqual(used, gets(facts)[0])

    @parameterized.expand(
        [
            ("InternS2PreviewForConditionalGeneration", "intern_s2_preview", True),
            ("Cosmos3ForConditionalGeneration", "cosmos3_omni", True),
            ("Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe", False),
        ]
    )
    def test_another_type_with_qwen3_vls_parts(self, architecture, model_type, has_our_tower):
        with serving("qwen3_vl", "off") as processor:
            model = described(processor, architecture, model_type)
        patches, reasons = gets(model, "on,+tower_graph")
        self.assertTrue(coverage.is_covered(model))
        self.assertEqual([name in patches for name in ("qwen3_vl_norm", "tower_graph")], [has_our_tower] * 2)
        self.assertEqual(reasons["qwen_mrope"], f"we do not know the positions of {model_type}")

    def test_the_positions_that_we_claim_are_those_of_the_op(self):
        claimed = {model.type for model in KNOWN.values() if "qwen_mrope" in gets(model)[0]}
        self.assertEqual(claimed, QWEN_MODEL_TYPES)

    def test_a_processor_that_we_do_not_know_is_claimed_by_nothing_that_cannot_act(self):
        model = KNOWN["GLM-4.1V"]._replace(hf_classes=("OtherProcessor", "OtherImages", "OtherVideos"))
        patches, reasons = gets(model, "on,-media_cache,+fixes")
        self.assertEqual(
            patches & {"glm_media", "glm_checks", "glm_pixels", "byte_pixels", "deep_grey", "expanded_ids"},
            set(),
        )
        self.assertIn("OtherProcessor", reasons["deep_grey"])
        self.assertIn("glm4v_layout", patches)

    @parameterized.expand([("encoder_pipeline", "on_an_encoder"), ("encoder_requests", "has_encoders")])
    def test_a_fix_that_cannot_reach_an_encoder_is_skipped_there_alone(self, carrier, kind):
        with parts.setting("on"):
            rows = patching.forecast(with_internal=True)
        rows = [
            row._replace(state="skipped", reason="it differs") if row.name == carrier else row for row in rows
        ]
        for is_of_the_kind, expected in ((False, ("applies", "")), (True, ("skipped", "it differs"))):
            model = KNOWN["Qwen3-VL"]._replace(hf_classes=(), **{kind: is_of_the_kind})
            found = {row.name: row[1:3] for row in coverage.for_model(patching, rows, model).rows}
            self.assertEqual(found["request_options"], expected)

    def test_a_model_without_media_gets_nothing(self):
        model = Model("llama", ("LlamaForCausalLM",), has_media=False, has_mrope=False)
        self.assertEqual((gets(model)[0], coverage.is_covered(model)), (set(), False))

    def test_an_encoder_server_is_promised_only_what_runs_there(self):
        patches, _ = gets(KNOWN["Qwen3-VL"]._replace(on_an_encoder=True))
        self.assertLessEqual({"qwen3_vl_layout", "media_cache", "qwen_checks", "clear_background"}, patches)
        self.assertEqual(
            patches & {"encode_once", "qwen_media", "qwen_mrope", "expanded_ids", "byte_pixels"}, set()
        )


class TestFaults(TestCase):
    @parameterized.expand(product(("on,-fixes", "on"), ("qwen2_5_vl", "qwen3_vl")))
    def test_the_warm_up_image_is_no_fault_and_a_real_one_is(self, setting, family):
        from sglang.srt.entrypoints.http_server import MINIMUM_PNG_PICTURE_BASE64

        from sglang_vl_fastpath.telemetry import metrics

        clear = picture(64, 64).convert("RGBA")
        clear.putalpha(100)
        with contextlib.ExitStack() as stack:
            processor = stack.enter_context(serving(family, f"{setting},-media_cache"))
            counted = stack.enter_context(mock.patch.object(metrics.FAULTS, "add"))
            processor.prepared([f"data:image/png;base64,{MINIMUM_PNG_PICTURE_BASE64}"])
            self.assertEqual(counted.call_count, 0)
            for _ in range(2):
                processor.prepared([encode_image(clear, "PNG")])
        self.assertEqual(counted.call_args_list, [mock.call(1, "clear_background")] * 2 * (setting == "on"))

    @parameterized.expand(product(("qwen2_5_vl", "qwen3_vl", "glm4v"), (False, True)))
    def test_expanded_ids_name_their_switch(self, family, as_pillow):
        with serving(family, "on,-fixes") as processor:
            ids = processor.prepared(MEDIA[0])["input_ids"]
            try:
                served = process(processor, ids, [picture(200, 150)] if as_pillow else MEDIA[0])
            except ValueError as error:
                self.assertRegex(str(error), r"already expanded.*\+expanded_ids")
            else:  # SGLang's own shorter way for Qwen3-VL's images may take them
                self.assertEqual((family, list(served.input_ids)), ("qwen3_vl", ids))

    @parameterized.expand(product(("qwen2_vl", "qwen3_vl", "glm4v"), ("narrow", "flat", "sound")))
    def test_an_embedding_that_cannot_be_used_is_called_an_embedding(self, family, form):
        with serving(family, "on,-fixes") as processor:
            result = processor.prepared(MEDIA[0])
            [grid] = parts.grids(result)
            rows, width = grid[1] * grid[2] // 4, 64 * (4 if family == "qwen3_vl" else 1)
            shape = {"narrow": (rows, 7), "flat": (rows,), "sound": (rows, width)}[form]
            item = {
                "format": "precomputed_embedding",
                "feature": torch.ones(shape),
                "image_grid_thw": torch.tensor([grid]),
            }
            with self.assertRaisesRegex(ValueError, "embedding") as caught:
                process(processor, result["input_ids"], [item])
        self.assertNotIn("pixels", str(caught.exception))
