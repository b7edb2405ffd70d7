"""The fused norms as modules, and the flow of a vision tower that is built on them. Needs no SGLang."""

from sglang_vl_fastpath.layers.fused_norms import FusedAddLayerNorm, FusedAddRMSNorm

__all__ = ["FusedAddLayerNorm", "FusedAddRMSNorm"]
