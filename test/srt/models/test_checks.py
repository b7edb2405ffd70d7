"""Bad input gets a ValueError, which is a 400, before it can break the processor or stop the scheduler."""

import random
import re
from itertools import product
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture
from support import TestCase, needs_sglang, outcome
from support.faults import clip_that_changes_resolution, intra_refresh_clip, process, scheduler_for, serving

IMAGE = encode_image(picture(300, 260))
CLIP = gif_clip(64, 64, 4)


def pads(family):
    return [f"<|{dict(FAMILIES[family].tokens)[name]}|>" for name in ("image", "video")]


def special_tokens(family):
    return [f"<|{token}|>" for _, token in FAMILIES[family].tokens]


def preprocessed(processor):
    """Ids and an item, as a client with transformers' processor makes them."""
    made = processor.sglang._processor(
        text=[processor.family.prompt(1)], images=[picture(300, 260)], return_tensors="pt"
    )
    item = {key: made[key] for key in ("pixel_values", "image_grid_thw")}
    return made["input_ids"][0].tolist(), {"format": "processor_output", **item}


def embedding_for(processor, item, missing_rows=0):
    config = processor.config.hf_config
    width = 64 * (1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ())))
    return torch.ones(len(item["pixel_values"]) // 4 - missing_rows, width, dtype=torch.bfloat16)


@needs_sglang
@pytest.mark.also_on("system_ffmpeg", case="clip")
class TestReports(TestCase):
    def assert_refused(self, processor, cause, *request):
        with self.assertRaisesRegex(ValueError, cause):
            process(processor, *request)
        self.assertIn(f"{processor.family.processor.prefix}_checks", parts.used())
        self.assertEqual(len(processor.prepared([IMAGE])["items"]), 1)

    @parameterized.expand([*product(FAMILIES, [0]), ("qwen2_5_vl", 64)])
    def test_a_stray_pad_token(self, family, sglangs_cache):
        image_pad, video_pad = pads(family)
        with serving(family, "on", mm_preprocess_cache_size_mb=sglangs_cache) as processor:
            prompt = processor.family.prompt
            cause = "placeholder|pad|<.image.>|<.video.>"
            self.assert_refused(processor, cause, prompt(1) + f" {image_pad} {image_pad}", [IMAGE])
            self.assert_refused(processor, cause, prompt(0, 1) + f" {video_pad}", [], [CLIP])

    @parameterized.expand(TOWERS)
    def test_preprocessed_input_that_does_not_fit(self, family):
        with serving(family, "on") as processor:
            ids, item = preprocessed(processor)
            pixels = item["pixel_values"]
            self.assertEqual(len(scheduler_for(processor)(process(processor, ids, [item]))), len(ids))
            for cause, change in (
                ("tensor|preprocessed", {"pixel_values": pixels.tolist()}),
                ("that 2 divides", {"image_grid_thw": torch.tensor([[1, 3, 3]]), "pixel_values": pixels[:9]}),
                ("whole numbers", {"image_grid_thw": torch.tensor([[1, 2.5, 2]])}),
                ("whole numbers", {"image_grid_thw": [[1, 2.5, 2]]}),
                ("rows", {"pixel_values": pixels[:-4]}),
                ("rows|fit", {"pixel_values": pixels[:-4], "offsets": []}),  # which the prompt does not use
                ("rows", {"pixel_values": pixels[:, :-1]}),
            ):
                with self.subTest(cause):
                    self.assert_refused(processor, cause, ids, [item | change])

    @parameterized.expand(TOWERS)
    def test_an_embedding_with_a_row_too_few(self, family):
        with serving(family, "on") as processor:
            ids, item = preprocessed(processor)
            grid = {"image_grid_thw": item["image_grid_thw"]}
            whole, short = (embedding_for(processor, item, missing) for missing in (0, 1))
            given = {"format": "processor_output", **grid}
            output = process(processor, ids, [given | {"precomputed_embeddings": whole}])
            self.assertEqual(len(scheduler_for(processor)(output)), len(ids))
            cause = f"{len(short)} rows for the prompt's {len(whole)}"
            self.assert_refused(processor, cause, ids, [given | {"precomputed_embeddings": short}])
            given = {"format": "precomputed_embedding", "feature": short, **grid}
            self.assert_refused(processor, cause, ids, [given])

    def test_pixels_beside_an_embedding(self):
        with serving("qwen2_5_vl", "on") as processor:
            ids, item = preprocessed(processor)
            embedded = {**item, "precomputed_embeddings": embedding_for(processor, item)}
            del embedded["pixel_values"]
            # SGLang takes one preprocessed item of each kind, and does not look at what it holds.
            self.assert_refused(processor, "all pixels or all precomputed", ids, [item], [embedded])

    @parameterized.expand(product(TOWERS[1:], (clip_that_changes_resolution, intra_refresh_clip)))
    def test_a_clip_that_the_decoder_fails_on(self, family, clip):
        request = FAMILIES[family].prompt(0, 1), [], [clip()]
        self.enterContext(mock.patch("os.cpu_count", return_value=2))
        with serving(family, "off") as processor, self.assertRaises(RuntimeError):
            process(processor, *request)
        with serving(family, "on") as processor:
            self.assert_refused(processor, "video cannot be decoded", *request)

    def test_values_with_which_the_scheduler_would_index_past_a_table(self):
        with serving("qwen2_5_vl", "on") as processor:
            far = {"mrope_positions": [[0, 1, 10**9]] * 3, "mrope_position_delta": [0]}
            for cause, own in (
                ("positions", far),
                ("positions", {"mrope_positions": [[0, 1, 2]] * 3, "mrope_position_delta": [10**9]}),
                ("padded ids", {"padded_input_ids": [5, 6, "x"]}),
            ):
                self.assert_refused(processor, cause, [5, 6, 7], [{"format": "processor_output", **own}])
            ids = processor.sglang._tokenizer.encode(processor.family.prompt(1))
            for wrong in (-1, 2**40):
                self.assert_refused(processor, "token ids", [wrong, *ids], [IMAGE])

    def test_a_lack_of_memory_in_the_decoder_is_not_blamed_on_the_video(self):
        error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
        with (
            serving("glm4v", "on") as processor,
            mock.patch("torchcodec.decoders.VideoDecoder.get_frames_at", side_effect=error),
            self.assertRaises(RuntimeError),
        ):
            processor.prepared([], [CLIP])

    @parameterized.expand([(MemoryError(),), (RuntimeError("CUDA error"),), (KeyError("a bug"),)])
    def test_the_servers_own_faults_are_not_blamed_on_the_client(self, error):
        with (
            serving("glm4v", "on") as processor,
            mock.patch("sglang_vl_fastpath.processor.patchify.patchify_images", side_effect=error),
            self.assertRaises(type(error)),
        ):
            processor.prepared([IMAGE])


def malformed_prompt(rng, processor):
    family = processor.family
    pieces = [family.image_mark, family.video_mark, *pads(family.name), "<image>", " a ", "7"]
    pieces += [f"<|{token}|>" for role, token in family.tokens if role.endswith(("start", "end"))]
    images = rng.choices([IMAGE, IMAGE, IMAGE, IMAGE[:700], b"", "nonsense", 7, {}], k=rng.randint(0, 2))
    videos = rng.choices([CLIP, CLIP, CLIP, CLIP[:99], IMAGE, [], 7], k=rng.randint(not images, 1))
    chosen = [family.image_mark] * len(images) + [family.video_mark] * len(videos)
    chosen = chosen[rng.random() < 0.3 :] + rng.choices(pieces, k=rng.randint(0, 2))
    rng.shuffle(chosen)
    text = "Look" + "".join(chosen) + rng.choice(["", "?"])
    return processor.sglang._tokenizer.encode(text) if rng.random() < 0.3 else text, images, videos


def malformed_item(rng, processor):
    ids, item = preprocessed(processor)
    pixels, grid, rows = item["pixel_values"], item["image_grid_thw"], embedding_for(processor, item)
    middle = len(ids) // 2
    choices = {
        "pixel_values": [None, "x", pixels[0], pixels[None], pixels[:0], pixels.numpy(), pixels.repeat(2, 1)],
        "image_grid_thw": [
            None,
            [],
            grid[0],
            grid.tolist(),
            grid * 2,
            grid * 0,
            grid.repeat(2, 1),
            grid.float(),
        ],
        "precomputed_embeddings": [rows, rows[1:], rows[:, 1:], rows[0], rows.tolist(), rows.repeat(2, 1)],
        "offsets": [[(0, 3)], [(5, 2)], [(0, 10**6)], "x"],
        "mrope_positions": [torch.zeros(3, 2, dtype=torch.long), "x"],
        "format": ["precomputed_embedding", "other", None],
        "ids": [ids[:middle], ids[middle:], ids * 2, ids[:3], [*ids[:middle], 5, *ids[middle:]]],
    }
    changes = {key: rng.choice(choices[key]) for key in rng.sample(list(choices), rng.randint(1, 2))}
    return changes.pop("ids", ids), [item | changes] * rng.choice([1, 1, 1, 2]), []


@needs_sglang
@pytest.mark.slow
@pytest.mark.also_on("system_ffmpeg")
class TestMalformedRequests(TestCase):
    @parameterized.expand(product(TOWERS, (malformed_prompt, malformed_item)))
    def test_each_is_served_or_refused_and_so_is_the_next(self, family, make):
        """What is served is stock's answer, and what is refused does not get through stock either."""
        outcomes = {}
        for setting in ("exact,-qwen_checks,-glm_checks", "exact", "exact,+fixes"):
            with serving(family, setting) as processor:
                embed, rng, found = scheduler_for(processor), random.Random(0), []
                good = embed(process(processor, processor.family.prompt(1), [IMAGE]))
                # Which of the random ones break stock depends on FFmpeg, and this one always does.
                start, _ = processor.family.processor.marks["video"]
                stray = start + processor.family.prompt(1) + start, [IMAGE], []
                for request in (
                    *[stray] * (make is malformed_prompt),
                    *(make(rng, processor) for _ in range(60)),
                ):
                    output = outcome(process, processor, *request)
                    found.append(output if isinstance(output, type) else ("sent", outcome(embed, output)))
                assert_identical(embed(process(processor, processor.family.prompt(1), [IMAGE])), good)
            outcomes[setting] = found
        unchecked, checked, fixed = outcomes.values()
        self.assertTrue(any(map(breaks, unchecked)) and any(map(is_served, unchecked)))
        for number, (before, after, with_fixes) in enumerate(zip(unchecked, checked, fixed)):
            with self.subTest(number):
                self.assertFalse(breaks(after) or breaks(with_fixes), (after, with_fixes))
                if is_served(before):
                    assert_identical(after, before)

    @parameterized.expand(product(TOWERS, ("on", "on,+fixes")))
    def test_every_special_token_at_every_position(self, family, setting):
        """Beside an image, a video or both, as text and as ids. What is served gets through the scheduler."""
        image, rng, served = encode_image(picture(56, 56)), random.Random(0), 0
        small = (
            {"mm_process_config": {"video": {"max_pixels": 3136, "min_pixels": 3136}}}
            if "qwen" in family
            else {}
        )
        with serving(family, setting, **small) as processor:
            embed, marks = (
                scheduler_for(processor),
                (processor.family.image_mark, processor.family.video_mark),
            )
            for counts in ((1, 0), (0, 1), (1, 1)):
                pieces = re.findall(r"<\|.*?\|>|.", f"a{marks[0] * counts[0]}{marks[1] * counts[1]}b")
                for token, place in product(special_tokens(family), range(len(pieces) + 1)):
                    text = "".join([*pieces[:place], token, *pieces[place:]])
                    prompt = processor.sglang._tokenizer.encode(text) if rng.random() < 0.3 else text
                    output = outcome(process, processor, prompt, [image] * counts[0], [CLIP] * counts[1])
                    result = output if isinstance(output, type) else ("sent", outcome(embed, output))
                    self.assertFalse(breaks(result), (text, type(prompt), result))
                    served += is_served(result)
        self.assertGreater(served, 20)


def is_served(result):
    return isinstance(result, tuple) and not isinstance(result[1], type)


def breaks(result):
    """With a 500 or a hang in the HTTP process, or with any exception in the scheduler."""
    return not is_served(result) and not (isinstance(result, type) and issubclass(result, ValueError))
