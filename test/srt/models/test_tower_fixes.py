"""The fixes in the towers, against transformers and against SGLang's eager path."""

from itertools import product

import torch
from parameterized import parameterized

from sglang_vl_fastpath.commands.verify.tower_checks import cosines
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from support import TestCase, needs_sglang
from support.towers import GRID, build, run

A4_STRIP = [(1, 250, 2)]  # as many rows as the page has at 300 dpi


def transformers_cosines(grid):
    from transformers import AutoConfig
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

    config = AutoConfig.from_pretrained(parts.checkpoint("qwen2_5_vl", weights=False)).vision_config
    tower, seen = Qwen2_5_VisionTransformerPretrainedModel(config), []
    tower.blocks[0].attn.register_forward_pre_hook(
        lambda _, args, named: seen.append(named["position_embeddings"][0]), with_kwargs=True
    )
    tower(torch.zeros(sum(t * h * w for t, h, w in grid), 1176), torch.tensor(grid))
    return seen[0]


@needs_sglang
class TestRotaryAngles(TestCase):
    def error(self, setting, dtype):
        tower = build("qwen2_5_vl", dtype)
        with parts.setting(setting):
            found, used = cosines(tower, A4_STRIP), parts.used()
        return float((found - transformers_cosines(A4_STRIP).view_as(found)).abs().max()), used

    @parameterized.expand([("on", 0.002), ("off,+rotary_angles", 0.01)])
    def test_as_in_transformers_in_our_flow_and_in_stocks(self, setting, bound):
        error, used = self.error(setting, torch.bfloat16)
        self.assertEqual((error <= bound, "rotary_angles" in used), (True, True), error)
        self.assertGreater(self.error("off", torch.bfloat16)[0], 0.1)

    @parameterized.expand(["exact,+rotary_angles", "off,+rotary_angles"])
    def test_float32_stays_as_it_is(self, setting):
        tower = build("qwen2_5_vl", torch.float32)
        ours, used = run(tower, setting)
        assert_identical(ours, run(tower, "off")[0])
        self.assertNotIn("rotary_angles", used)


@needs_sglang
class TestAlignedCorners(TestCase):
    @parameterized.expand(product(("on", "off,+aligned_corners"), (GRID, GRID * 2)))
    def test_vit_graph_mode_embeds_as_the_eager_path_does(self, setting, grid):
        tower = build("qwen3_vl", torch.float32)
        pixels, rows = parts.tower_inputs(tower, grid)
        eager = tower.patch_embed(pixels) + tower.fast_pos_embed_interpolate_from_list(grid)
        with parts.setting(setting):
            torch.testing.assert_close(tower._prepare_graph_inputs(pixels, rows)[0], eager, rtol=0, atol=1e-4)
            self.assertIn("aligned_corners", parts.used())
        self.assertGreater((tower._prepare_graph_inputs(pixels, rows)[0] - eager).abs().max(), 0.1)
