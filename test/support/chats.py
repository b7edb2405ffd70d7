"""A chat that adds one item a turn. A small letter is an image, and a capital a video."""

import functools

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture

ORDERS = ("Aa", "aA", "AB", "aAb", "AaBb")


@functools.cache
def item(name, fps=2):
    return (
        encode_image(picture(200, 150, ord(name))) if name.islower() else mp4_clip(96, 64, 4, fps, ord(name))
    )


def turn(family, names, fps=2, **fields):
    kind = family_named(family)
    images, videos = (
        [item(one, fps) for one in names if one.islower() == is_one] for is_one in (True, False)
    )
    text = "".join(f"{kind.image_mark if one.islower() else kind.video_mark} And now?" for one in names)
    return answers.request(kind, images, videos) | {"text": text} | fields


def send(server, body):
    """The logprobs, the prompt's tokens, and those of them that the prefix cache had."""
    reply = server.post("/generate", body).json()
    return answers.logprobs(reply), reply["meta_info"]["prompt_tokens"], reply["meta_info"]["cached_tokens"]
