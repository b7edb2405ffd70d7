"""Models that reuse the patched towers either get the fast paths with parity, or stock's code."""

import importlib
import inspect
import pkgutil

import torch

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding
from sglang_vl_fastpath.testing.families import FAMILIES, family_named
from support import TestCase
from support.towers import build, run, tower_patches


def model(name):
    parts.start_ranks()
    return pkgutil.resolve_name(f"sglang.srt.models.{name}")


def with_config(tower_class, config_class, family, **options):
    """Builds `tower_class` from the inheriting model's own configuration class."""

    def make(_):
        config = pkgutil.resolve_name(config_class)(**family_named(family).small_vision | options)
        config.num_dummy_heads = 0
        return tower_class(config)

    return make


class TestInheritedModels(TestCase):
    def check_fast(self, family, make):
        tower = build(family, torch.float32, tower_class=make)
        stock, _ = run(tower, "off")
        assert_identical(run(tower, "exact")[0], stock)
        ours, used = run(tower, "on")
        self.assertEqual(used, tower_patches(family))
        assert_within_rounding(ours, stock, stock)

    def test_qwen3_5_gets_the_fast_paths(self):
        for name in ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"):
            self.assertTrue(
                issubclass(model(f"qwen3_5:{name}"), model("qwen3_vl:Qwen3VLForConditionalGeneration"))
            )
        config = "sglang.srt.configs.qwen3_5:Qwen3_5VisionConfig"
        tower_class = model("qwen3_vl:Qwen3VLMoeVisionModel")
        self.check_fast("qwen3_vl", with_config(tower_class, config, "qwen3_vl", deepstack_visual_indexes=[]))

    def test_glm_4_5v_gets_the_fast_paths(self):
        config = "transformers.models.glm4v_moe.configuration_glm4v_moe:Glm4vMoeVisionConfig"
        self.check_fast("glm4v", with_config(model("glm4v_moe:Glm4vVisionModel"), config, "glm4v"))

    def test_glm_ocr_gets_the_fast_paths(self):
        self.check_fast("glm_ocr", None)

    def test_qwen3_omni_gets_stock(self):
        config = "sglang.srt.configs.qwen3_omni:Qwen3OmniMoeVisionEncoderConfig"
        make = with_config(model("qwen3_omni_moe:Qwen3OmniMoeVisionEncoder"), config, "qwen3_vl")
        tower = build("qwen3_vl", tower_class=make)
        assert_identical(run(tower, "on"), run(tower, "off"))

    def test_glm_5_next_inherits_a_patched_forward_and_gets_stock(self):
        config = "transformers.models.glm_ocr.configuration_glm_ocr:GlmOcrVisionConfig"
        make = with_config(model("glm5_next:Glm5NextVisionModel"), config, "glm_ocr", swiglu_limit=10.0)
        tower = build("glm_ocr", tower_class=make)
        assert_identical(run(tower, "on"), run(tower, "off"))

    def test_a_tower_with_its_own_forward_keeps_every_method(self):
        tower_class = model("points_v15_chat:Qwen2VisionTransformerForNavitPOINTS")

        def methods():
            # These two only compile kernels after calling stock, and not for a subclass.
            return {
                k: v
                for k, v in inspect.getmembers(tower_class, inspect.isfunction)
                if k not in ("__init__", "_apply")
            }

        stock = methods()
        with parts.setting("on"):
            self.assertEqual(methods(), stock)

    def test_no_other_model_subclasses_a_tower(self):
        """Fails when a release adds one, which then belongs in the docs' list."""
        parts.start_ranks()
        importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()

        def below(base):
            return {name for child in base.__subclasses__() for name in (child.__name__, *below(child))}

        found = set().union(
            *(below(model(f"{family.tower.name}:{family.tower.tower_class}")) for family in FAMILIES.values())
        ) - {"Other"}
        known = {"Qwen2VisionTransformerForNavitPOINTS", "Qwen3OmniMoeVisionEncoder", "GlmOcrVisionModel"}
        self.assertEqual(found, known | {"Glm5NextVisionModel"})
