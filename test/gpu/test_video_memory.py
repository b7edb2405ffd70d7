"""The memory that a tower of the real width and its input take on the device. `-s` prints the figures."""

import pytest
import torch
from parameterized import parameterized

from pretend_gpu.shapes import shapes_only
from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from support import TestCase, needs_gpu, needs_sglang
from support.calls import PeakMemory
from support.cards import IS_PRETEND
from support.prefill import SPANNING, prepared

CHUNK, HEIGHT, WIDTH = 8192, 40, 72  # an H100's chunk, and about the image patches of a 720p frame


def video(family, seconds, as_bytes):
    """At two frames a second, which is one time step."""
    from sglang.srt.managers.mm_schedule import MultimodalDataItem
    from sglang.srt.managers.mm_utils import Modality

    data = {"video_grid_thw": torch.tensor([[seconds, HEIGHT, WIDTH]])}
    if as_bytes:
        data[byte_tables.KEY] = byte_tables.Table(torch.zeros(3, 256, dtype=torch.bfloat16), 1).pack()
    shape = (seconds * HEIGHT * WIDTH, 6 * FAMILIES[family].patch_size ** 2)
    feature = torch.empty(shape, dtype=torch.uint8 if as_bytes else torch.bfloat16)
    offsets = [(0, len(feature) // 4 - 1)]
    item = MultimodalDataItem(
        modality=Modality.VIDEO, feature=feature[:1], offsets=offsets, model_specific_data=data
    )
    item.set_pad_value()
    item.feature = feature
    return item


def peak_mib(model, family, setting, seconds):
    from sglang.srt.managers import mm_schedule

    mm_schedule.init_mm_embedding_cache(0)
    item, ids = video(family, seconds, setting == "on"), torch.zeros(1, device="cuda")
    starts = range(0, len(item.feature) // 4, CHUNK)
    with parts.setting(setting), shapes_only(), PeakMemory(on_gpu=True) as memory:
        for start in starts if setting == "on" else starts[:1]:  # stock's chunks are all alike
            mm_schedule._get_chunked_prefill_embedding(
                model.get_video_feature, [item], [0, 1], [start], [CHUNK], [item.offsets], ids
            )
    return memory.peak >> 20


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestVideoMemory(TestCase):
    @parameterized.expand(sorted(set(TOWERS) - SPANNING))
    def test_it_does_not_grow_with_the_clip(self, family):
        model = prepared.__wrapped__(family)[0]
        # Weights are left out, so three blocks take as much as all do.
        shallow = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "fullatt_block_indexes": [2]}
        model.visual = parts.build_tower(family, **FAMILIES[family].real_vision | shallow)
        ours = [peak_mib(model, family, "on", seconds) for seconds in (60, 600)]
        stock = [peak_mib(model, family, "off", seconds) for seconds in (60, 600)[: 1 + IS_PRETEND]]
        print(f"{family}, MiB for 60 s and 600 s: stock {stock}, ours {ours}")
        self.assertLessEqual(ours[1], 1.1 * ours[0])
        self.assertLess(3 * ours[0], stock[0])
