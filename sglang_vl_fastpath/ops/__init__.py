"""The mathematics. Imports NumPy, torch and kernel compilers, and never SGLang."""

from sglang_vl_fastpath.ops.add_norm import add_layer_norm, add_rms_norm
from sglang_vl_fastpath.ops.cu_seqlens import compute_cu_seqlens_from_grid_numpy
from sglang_vl_fastpath.ops.layout import vision_layout
from sglang_vl_fastpath.ops.mrope import get_rope_index, get_rope_index_glm4v
from sglang_vl_fastpath.ops.pixels import patchify
from sglang_vl_fastpath.ops.pos_embed import add_pos_embed
from sglang_vl_fastpath.ops.spans import IrregularPrompt

__all__ = [
    "IrregularPrompt",
    "add_layer_norm",
    "add_pos_embed",
    "add_rms_norm",
    "compute_cu_seqlens_from_grid_numpy",
    "get_rope_index",
    "get_rope_index_glm4v",
    "patchify",
    "vision_layout",
]
