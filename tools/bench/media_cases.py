"""Cases of SGLang's and transformers' processors."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.peers import STOCK, has_sglang
from bench.timing import OURS, Case, Side
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.media import encode_image, join_clips, mp4_clip, picture


def _pixels_patch(family: str) -> str:
    return "glm_pixels" if family == "glm4v" else "qwen_pixels"


def image_processor(device: torch.device) -> Iterator[Case]:
    """transformers' whole call on the CPU, from a decoded image to float32 patches."""
    for family in ("qwen2_5_vl", "qwen3_vl", "glm4v") if has_sglang() else ():
        with parts.setting("on"):
            owner = parts.Processor(family)
        owner.close()
        for width, height in ((640, 480), (1920, 1080), (4032, 3024)):
            call = partial(
                owner.sglang._processor.image_processor, [picture(width, height)], return_tensors="pt"
            )
            sides = {STOCK: Side(call), OURS: Side(call, _pixels_patch(family))}
            yield Case("image_processor", f"{family}, {width}x{height}", sides)


def media_processor(device: torch.device) -> Iterator[Case]:
    """SGLang's whole preparation of a request, from files to hashed features, at two sizes."""
    if not has_sglang():
        return
    part = mp4_clip(640, 360, 180)
    requests = {f"{6 * n} s of 360p": {"videos": [join_clips(*[part] * n)]} for n in (1, 10)}
    requests |= {
        f"{n} images of 720p": {"images": [encode_image(picture(1280, 720, i)) for i in range(n)]}
        for n in (3, 30)
    }
    for family in ("qwen3_vl", "glm4v"):
        with parts.setting("on"):
            ours = parts.Processor(family)
        stock = parts.Processor(family)
        for size, media in requests.items():
            sides = {STOCK: Side(partial(stock.prepared, **media))}
            sides[OURS] = Side(partial(ours.prepared, **media), _pixels_patch(family))
            yield Case("media_processor", f"{family}, {size}", sides, with_memory=True)
        ours.close()
        stock.close()
