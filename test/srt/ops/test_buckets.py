import random
from itertools import pairwise

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.layers.graphs import SIZES
from sglang_vl_fastpath.ops import buckets
from sglang_vl_fastpath.ops.layout import Style
from support import TestCase

WINDOWS = Style(2, window=4, leading_zeros=2)
STYLES = [
    (Style(2),),
    (WINDOWS,),
    (WINDOWS._replace(attend_across_frames=True),),
    (Style(2, table=(48, "bilinear")),),
    (Style(2, table=(24, "bicubic")),),
]
EXTREMES = [
    ((1, 2, 2),),
    ((1, 2, 3000),),
    ((1, 3000, 2),),
    ((1500, 2, 2),),
    ((1, 10, 10),) * 60,
    ((150, 2, 10),),
]


def patches(grid):
    return sum(t * h * w for t, h, w in grid)


def grids(count):
    rng, found = random.Random(0), list(EXTREMES)
    while len(found) < count:
        side = rng.choice((2, 6, 40))
        rows = range(rng.choice((1, 1, 3, 30)))
        grid = tuple((rng.choice((1, 1, 5)), 2 * rng.randint(1, side), 2 * rng.randint(1, 40)) for _ in rows)
        found += [grid] * (patches(grid) <= SIZES[-1])
    return found


def padded(grid, style, any_frames=True):
    bucket, indices = buckets.smallest_fit(grid, tuple(buckets.buckets_for(SIZES, style, any_frames)), style)
    return bucket, buckets.padded_layout(torch.tensor(indices), bucket, style)


class TestBuckets(TestCase):
    @parameterized.expand(STYLES)
    def test_every_grid_fits_with_a_quarter_of_padding_at_most(self, style):
        for grid in [*grids(200), *(((1, 2, size // 2 + 2),) for size in SIZES[:-1])]:
            self.assertLessEqual(padded(grid, style)[0].patches, max(1.25 * patches(grid), SIZES[0]), grid)

    @parameterized.expand(STYLES)
    def test_the_real_layout_comes_first_and_the_padding_keeps_to_itself(self, style):
        for grid in grids(60):
            (bucket, ours), real = padded(grid, style), ops.vision_layout(grid, **style._asdict())
            self.assertTrue(ours.coordinates[: real.patches].equal(real.coordinates))
            self.assertFalse(ours.coordinates[real.patches :].any())
            for name in ("full", "windowed") if style.window else ("full",):
                segments, ends = getattr(ours, name), getattr(real, name).cu_seqlens
                self.assertTrue(segments.cu_seqlens[: len(ends)].equal(ends))
                self.assertEqual(segments.cu_seqlens[-1], bucket.patches)
                self.assertTrue(segments.seq_lens.equal(segments.cu_seqlens.diff()))
                self.assertTrue(
                    0 <= segments.seq_lens.min() <= segments.seq_lens.max() <= segments.max_seqlen
                )
                self.assertEqual([tensor.data_ptr() % 16 for tensor in segments[:2]], [0, 0])
            for name in ("window_order", "window_inverse") if style.window else ():
                rest = torch.arange(real.patches // 4, bucket.patches // 4, dtype=torch.int32)
                self.assertTrue(getattr(ours, name).equal(torch.cat([getattr(real, name), rest])))

    @parameterized.expand(STYLES[-2:])
    def test_the_position_embedding_is_that_of_the_real_layout(self, style):
        table = torch.randn(style.table[0] ** 2, 8)
        for grid in grids(30):
            (bucket, ours), real = padded(grid, style), ops.vision_layout(grid, **style._asdict())
            expected = torch.zeros(bucket.patches, 8)
            ops.add_pos_embed(expected[: real.patches], table, real)
            torch.testing.assert_close(ops.add_pos_embed(torch.zeros_like(expected), table, ours), expected)

    def test_an_everyday_image_pays_for_few_windows(self):
        for h in range(16, 78, 2):
            for w in range(16, 78, 2):
                bucket, _ = padded(((1, h, w),), WINDOWS)
                self.assertLessEqual(bucket.windows, bucket.patches / 32 + 6)
                self.assertEqual(bucket.frames, buckets.USUAL_FRAMES)

    def test_a_back_end_that_pays_for_empty_segments_takes_few_frames_of_any_shape(self):
        few = tuple(buckets.buckets_for(SIZES, WINDOWS, any_frames=False))
        for grid in grids(200):
            found = buckets.smallest_fit(grid, few, WINDOWS)
            self.assertEqual(found is not None, sum(t for t, _, _ in grid) <= buckets.USUAL_FRAMES, grid)
        self.assertTrue(all(a.patches <= b.patches for a, b in pairwise(few)))

    def test_a_grid_that_does_not_fit_is_refused(self):
        with self.assertRaisesRegex(ValueError, "does not fit"):
            buckets.pack([(1, 4, 4)], buckets.Bucket(12, 1, 0), Style(2))
