"""A client's ids reach the model as they were sent, since its trainer scores those very ids."""

from itertools import product

from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import gif_clip, picture
from support import needs_sglang
from support.faults import serving
from support.fixes import FixTestCase, png

IMAGE, CLIP = png(picture(140, 112)), gif_clip(140, 112, 8)


@needs_sglang
class TestOwnIds(FixTestCase):
    @parameterized.expand(product((*TOWERS[1:], "glm46v"), ("on", "on,-media_cache")))
    def test_ids_that_no_text_gives(self, family, setting):
        """Half of a character, before the media and after it. The oracle has one letter in each place."""
        with serving(family, setting) as processor:
            encode = processor.sglang._tokenizer.encode
            half, letter = encode("é")[0], encode("~")[0]
            for counts in ((2, 0), (0, 1), (1, 2)):
                media, text = (
                    ([IMAGE] * counts[0], [CLIP] * counts[1]),
                    f"~{processor.family.prompt(*counts)}~",
                )
                expected = processor.prepared(*media, text)
                short, whole = (
                    [half if token == letter else token for token in ids]
                    for ids in (encode(text), expected["input_ids"])
                )
                for ids in (short, whole):
                    with self.subTest((counts, len(ids))):
                        assert_identical(processor.prepared(*media, ids), expected | {"input_ids": whole})
            self.assertIn("own_ids", parts.used())

    @parameterized.expand(TOWERS[1:])
    def test_ids_that_a_text_gives_need_no_fix(self, family):
        with serving(family, "exact,+own_ids") as processor:
            request = [IMAGE], [CLIP], processor.sglang._tokenizer.encode(processor.family.prompt(1, 1))
            ours = processor.prepared(*request)
            self.assertNotIn("own_ids", parts.used())
        assert_identical(ours, self.stock(family, *request))

    def test_under_the_servers_own_limit_on_an_image(self):
        config = {"image": {"size": {"shortest_edge": 3136, "longest_edge": 6272}}}
        with serving("qwen2_5_vl", "on", mm_process_config=config) as processor:
            ids = processor.sglang._tokenizer.encode(processor.family.prompt(1) + "é")[:-1]
            self.assertEqual(processor.prepared([IMAGE], text=ids)["input_ids"][-3:], ids[-3:])

    @parameterized.expand(["on", "exact,+request_options"])
    def test_a_hit_under_a_requests_limits_has_the_ids_of_the_miss(self, setting):
        image, limits = png(picture(500, 380)), {"min_pixels": 100000, "max_pixels": 100000}
        with serving("qwen2_5_vl", setting) as processor:
            ids = processor.sglang._tokenizer.encode(processor.family.prompt(2) + "é")[:-1]
            miss, hit = (processor.prepared([image] * 2, text=ids, images_config=limits) for _ in range(2))
            self.assertTrue(processor.cache.hits)
        assert_identical(hit, miss)
        self.assertEqual(miss["input_ids"][-3:], ids[-3:])
