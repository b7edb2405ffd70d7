"""The tower of GLM-OCR, which is GLM-4.1V's without the first norm and the position table."""

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.towers import glm4v


class Flow(glm4v.Flow):
    family = TOWERS["glm_ocr"]
    interpolation = None

    def embed(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        return x
