"""An item's identity depends on all of that item alone. `test/servers/test_chats.py` has the hits."""

import functools
from itertools import pairwise, permutations, product

from parameterized import parameterized

from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, picture
from support import TestCase
from support.faults import process, scheduler_for, serving

SMALL = {"image": {"size": {"shortest_edge": 3136, "longest_edge": 40000}}}


@functools.cache
def item(name, duration=500):
    """An image for a small letter, and a video for a capital."""
    if name.islower():
        return encode_image(picture(128, 128, ord(name)), "PNG")
    first, *rest = (picture(64, 64, 10 * ord(name) + step) for step in range(4))
    return encode_image(first, "GIF", save_all=True, append_images=rest, duration=duration)


def output_for(processor, names, duration=500, **fields):
    marks = {True: processor.family.image_mark, False: processor.family.video_mark}
    images, videos = (
        [item(one, duration) for one in names if one.islower() == kind] for kind in (True, False)
    )
    return process(
        processor, "".join(f"{marks[one.islower()]} and " for one in names), images, videos, **fields
    )


def padded(processor, *chat, **fields):
    """The ids on which the prefix cache matches, and the place of the first item in them."""
    ids, inputs = path.deliver(processor, output_for(processor, *chat, **fields))
    spans = [span for one in inputs.mm_items for span in one.offsets]
    assert spans == sorted(spans)
    return ids, spans[0][0]


class TestChatPrefix(TestCase):
    @parameterized.expand(product(TOWERS, ("on", "on,-media_cache,-byte_pixels,-fixes")))
    def test_a_turn_starts_with_the_turn_before(self, family, setting):
        with serving(family, setting, mm_process_config=SMALL) as processor:
            for chat in ("Aa", "aA", "AB", "aAbB"):
                turns = [padded(processor, chat[:end])[0] for end in range(1, len(chat) + 1)]
                for before, after in pairwise(turns):
                    self.assertEqual(after[: len(before)], before)
            self.assertIn("chat_prefix", parts.used())

    @parameterized.expand(product(TOWERS, ("on", "on,-media_cache,-byte_pixels,-fixes")))
    def test_other_media_shares_not_even_its_first_token(self, family, setting):
        with serving(family, setting, mm_process_config=SMALL) as processor:
            chats = [padded(processor, names) for names in ("AB", "BA", "ab", "ba")]
            chats += [
                padded(processor, "AB", 400),
                *(padded(processor, names, cache_salt="s") for names in ("AB", "ab")),
            ]
        firsts = [ids[at] for ids, at in chats]
        self.assertEqual(len(set(firsts)), len(firsts))

    @parameterized.expand(TOWERS)
    def test_the_model_gets_stocks_input_in_any_order(self, family):
        found = []
        for setting in ("off", "exact,+chat_prefix"):
            with serving(family, setting, mm_process_config=SMALL) as processor:
                embed = scheduler_for(processor)
                outputs = [output_for(processor, names) for names in permutations("aAB")]
                found.append([(list(one.input_ids), one.mrope_positions, embed(one)) for one in outputs])
        assert_identical(*found)

    @parameterized.expand(["qwen3_vl", "glm4v"])
    def test_an_image_is_kept_once_for_any_company(self, family):
        with serving(family, "on", mm_process_config=SMALL) as processor:
            for names in ("a", "aA", "Aa"):
                processor.contents(output_for(processor, names))
            self.assertEqual((processor.cache.hits, processor.cache.misses), (3, 2))
