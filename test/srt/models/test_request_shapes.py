"""However a request is shaped: what stock serves with all its media we serve, and a row is as it is alone."""

import asyncio
import copy
import random
from itertools import product

from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support import TestCase, needs_sglang, outcome
from support.faults import serving

IMAGES = [data_url(encode_image(picture(420, 336 + 28 * seed, seed))) for seed in range(3)]
VIDEOS = [data_url(mp4_clip(96, 64, 8, 2, seed), "video/mp4") for seed in range(2)]
SMALL_VIDEOS = {"mm_process_config": {"video": {"min_pixels": 3136}}}
# For each kind, an option and the values that are drawn for it
OPTIONS = {"image": ("max_pixels", (70000, 100000, None)), "video": ("nframes", (2, 4, 6, None))}
FIELDS = {"image": "images_config", "video": "video_config"}


def prepare_rows(processor, body):
    """Each row's result, by way of SGLang's own normalising. A row without media has None."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(**copy.deepcopy(body))
    request.normalize_batch_and_arguments()
    rows = [request] if request.is_single else [request[index] for index in range(request.batch_size)]
    return [
        processor.contents(asyncio.run(processor.process_request(row))) if row.contains_mm_input() else None
        for row in rows
    ]


def draw_rows(rng):
    """Each has its items by kind, as pairs of a URL and the value of its option."""
    rows = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        counts = {"image": rng.choice([0, 1, 1, 2]), "video": rng.choice([0, 0, 1])}
        urls = {"image": IMAGES, "video": VIDEOS}
        rows.append(
            {
                kind: [(rng.choice(urls[kind]), rng.choice(OPTIONS[kind][1])) for _ in range(count)]
                for kind, count in counts.items()
            }
        )
    return rows


def write_media(rng, items_by_row, is_batch):
    """One field of a request, in one of the ways in which clients write it."""
    urls = [[url for url, _ in items] for items in items_by_row]
    if not is_batch:
        [own] = urls
        if not own:
            return rng.choice([None, None, [], [None], "", [[]]])
        return own[0] if len(own) == 1 and rng.random() < 0.5 else own
    if not any(urls):
        return rng.choice([None, [], [None] * len(urls)])
    if max(map(len, urls)) == 1 and rng.random() < 0.5:
        return [own[0] if own else None for own in urls]
    return [own or rng.choice([[], [None]]) for own in urls]


def write_options(rng, kind, items_by_row):
    """Returns the request's value of the kind's option. The items get the values that it stands for."""
    way = rng.choice(["none", "shared", "listed", "nested"])
    if way == "listed" or (way == "nested" and len(items_by_row) == 1):
        return [value for items in items_by_row for _, value in items]
    if way == "nested":
        return [[value for _, value in items] for items in items_by_row]
    shared = OPTIONS[kind][1][0] if way == "shared" else None
    for items in items_by_row:
        items[:] = [(url, shared) for url, _ in items]
    return shared


def draw_request(rng, processor):
    """Returns a request, and for each of its rows the plainest request that means the same."""
    rows = draw_rows(rng)
    is_batch = len(rows) > 1 or rng.random() < 0.2
    prompts = [processor.family.prompt(len(row["image"]), len(row["video"])) for row in rows]
    field = rng.choice(["text", "input_ids"])
    if field == "input_ids":
        prompts = [processor.sglang._tokenizer.encode(prompt) for prompt in prompts]
    body = {field: prompts if is_batch else prompts[0], "sampling_params": {"n": rng.choice([1, 1, 1, 2])}}
    body["audio_data"] = rng.choice([None, None, [None] * len(rows)])
    for kind, (option, _) in OPTIONS.items():
        items_by_row = [row[kind] for row in rows]
        body[f"{kind}_data"] = write_media(rng, items_by_row, is_batch)
        options = {option: write_options(rng, kind, items_by_row)}
        if rng.random() < 0.5:
            body[FIELDS[kind]] = options
        else:
            body.setdefault("mm_processor_kwargs", {})[f"{kind}s_kwargs"] = options
    plain = [{field: prompt} for prompt in prompts]
    for (alone, row), (kind, (option, _)) in product(zip(plain, rows), OPTIONS.items()):
        alone[f"{kind}_data"] = [url for url, _ in row[kind]] or None
        alone[FIELDS[kind]] = {option: [value for _, value in row[kind]]}
    return body, plain


def has_all_its_media(results, plain):
    counts = [len(alone["image_data"] or ()) + len(alone["video_data"] or ()) for alone in plain]
    return isinstance(results, list) and [len(grids(row)) if row else 0 for row in results] == counts


@needs_sglang
class TestRequestShapes(TestCase):
    @parameterized.expand(TOWERS[1:])
    def test_drawn_requests(self, family):
        rng, options = random.Random(0), SMALL_VIDEOS if family == "qwen2_5_vl" else {}
        with serving(family, "off", **options) as processor:
            drawn = [draw_request(rng, processor) for _ in range(40)]
            stocks = [outcome(prepare_rows, processor, body) for body, _ in drawn]
        served = [case for case, stock in zip(drawn, stocks) if has_all_its_media(stock, case[1])]
        self.assertGreater(len(served), 25)
        with serving(family, "on", **options) as processor:
            for number, (body, plain) in enumerate(served):
                with self.subTest(number):
                    for row, alone in zip(prepare_rows(processor, body), plain, strict=True):
                        if alone["image_data"] or alone["video_data"]:
                            assert_identical(row, prepare_rows(processor, alone)[0])
            self.assertLessEqual({"request_options", "chat_prefix"}, parts.used())

    @parameterized.expand(TOWERS[1:])
    def test_exact_gives_stocks_bits_for_a_mixed_batch(self, family):
        results = []
        for setting in ("off", "exact"):
            with serving(family, setting) as processor:
                prompt = processor.family.prompt
                batch = {"image_data": [None, IMAGES[0]], "video_data": [VIDEOS[0], None]}
                results.append(prepare_rows(processor, {"text": [prompt(0, 1), prompt(1)], **batch}))
                results[-1] += prepare_rows(
                    processor, {"text": prompt(1), "image_data": IMAGES[0], "video_data": ""}
                )
                self.assertEqual(
                    "early_hash" in parts.used() or "media_cache" in parts.used(), setting != "off"
                )
        assert_identical(*results)

    def test_a_list_with_a_value_for_each_row(self):
        with serving("qwen3_vl", "on") as processor:
            prompt = processor.family.prompt
            body = {"text": [prompt(1), prompt(2)], "image_data": [IMAGES[:1], IMAGES[:1] * 2]}
            rows = prepare_rows(processor, body | {"images_config": {"max_pixels": [None, 100000]}})
            self.assertEqual([grids(row) for row in rows], [[[1, 20, 26]], [[1, 16, 22]] * 2])
            with self.assertRaisesRegex(ValueError, "max_pixels has 5 values"):
                prepare_rows(processor, body | {"images_config": {"max_pixels": [100000] * 5}})

    @parameterized.expand(["on", "exact"])
    def test_an_error_names_its_row(self, setting):
        with (
            serving("qwen3_vl", setting) as processor,
            self.assertRaisesRegex(ValueError, "^Row 1 .*index 0"),
        ):
            prompt = processor.family.prompt(1)
            prepare_rows(processor, {"text": [prompt] * 2, "image_data": [IMAGES[0], "data:;base64,AAAA"]})
