"""The default setting on real servers, against transformers' own models fed as the model cards say."""

import functools
import math
from itertools import groupby

import pytest
import torch
from parameterized import parameterized
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support.fixes import makers
from support.servers import ServerTestCase, server_for

NEAR = 2e-3


def page():
    image = Image.new("RGBA", (448, 224))
    ImageDraw.Draw(image).text((10, 60), "TOTAL 42", fill="black", font_size=64)
    return image


@functools.cache
def files(family):
    """Each case's images and videos."""
    side = 24 * FAMILIES[family].patch_size  # which needs no resize
    contents = {
        "photo.png": encode_image(picture(500, 333), "PNG"),
        "tall.jpg": encode_image(picture(270, 420, seed=1)),
        "page.png": encode_image(page(), "PNG"),
        "resized.mp4": mp4_clip(200, 120, 47, fps=15),
        "whole.mp4": mp4_clip(side, side, 23, fps=10),
    }
    paths = {name: parts.scratch() / f"{family}-{name}" for name in contents}
    for name, data in contents.items():
        paths[name].write_bytes(data)
    photo, tall, clear, resized, whole = paths.values()
    # transformers cannot mix GLM's images and videos.
    mixed = ([], [whole, resized]) if family == "glm4v" else ([tall], [resized])
    return {
        "images": ([photo, tall], []),
        "a transparent image": ([clear], []),
        "a resized video": ([], [resized]),
        "a video at its own size": ([], [whole]),
        "mixed": mixed,
    }


def qwens_inputs(family, processor, text, images, videos):
    content = [{"type": "image", "image": str(file)} for file in images]
    content += [{"type": "video", "video": str(file)} for file in videos]
    pictures, clips, options = makers().process_vision_info(
        [{"role": "user", "content": content}], True, True, FAMILIES[family].patch_size
    )
    frames, metadata = map(list, zip(*clips)) if clips else (None, None)
    options |= {"video_metadata": metadata, "do_resize": False}
    return processor(text=[text], images=pictures, videos=frames, return_tensors="pt", **options)


def glms_inputs(_, processor, text, images, videos):
    """Its processor would blank a transparent page, so there the file's own meaning counts."""
    pictures = [makers().to_rgb(Image.open(file)) for file in images]
    return processor(
        text=[text], images=pictures or None, videos=list(map(str, videos)) or None, return_tensors="pt"
    )


def positions(model, inputs):
    """After a video the text resumes at the largest position plus one, as in Qwen's training code."""
    found, start = model.model.get_rope_index(**inputs)[0], 0
    for _, run in groupby(inputs["mm_token_type_ids"][0].tolist()):
        if start:
            found[..., start:] += found[..., :start].max() + 1 - found[..., start].min()
        start += len(list(run))
    return found


def differences(family, server):
    """For each case, how far the five best logprobs are from the makers'. Another token count is infinite."""
    processor = AutoProcessor.from_pretrained(parts.checkpoint(family))
    model = AutoModelForImageTextToText.from_pretrained(parts.checkpoint(family), dtype=torch.float32)
    feed, found = glms_inputs if family == "glm4v" else qwens_inputs, {}
    for name, media in files(family).items():
        body = answers.request(FAMILIES[family], *([f.read_bytes() for f in some] for some in media))
        inputs, reply = feed(family, processor, body["text"], *media), server.post("/generate", body).json()
        logits = model(**inputs, position_ids=positions(model, inputs)).logits[0, -1]
        served = torch.tensor(answers.logprobs(reply)[0])
        expected, best = logits.log_softmax(-1)[: len(served)].topk(5)
        has_its_tokens = reply["meta_info"]["prompt_tokens"] == inputs["input_ids"].numel()
        found[name] = float((served[best] - expected).abs().max()) if has_its_tokens else math.inf
    return found


@pytest.mark.also_on("older_sglang_rarely", case="qwen3")
class TestMakers(ServerTestCase):
    @parameterized.expand(TOWERS)
    def test_the_same_tokens_and_logprobs(self, family):
        with server_for(family, "on,strict", "--dtype", "float32") as server:
            found = differences(family, server)
            self.assertLessEqual(max(found.values()), NEAR, found)
            self.assertIn(f"{family}_layout", set().union(*server.patches("using").values()))


@pytest.mark.rare
class TestStock(ServerTestCase):
    @parameterized.expand(TOWERS)
    def test_where_it_agrees_with_the_makers(self, family):
        """The README gives this count."""
        with server_for(family, "off", "--dtype", "float32") as server:
            found = differences(family, server)
        agreeing = {name for name, difference in found.items() if difference <= NEAR}
        self.assertEqual(agreeing, set(found) if family == "glm4v" else {"images"}, found)
