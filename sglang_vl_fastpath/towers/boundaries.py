"""The adapter of `cu_seqlens`."""

import torch

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.patcher.sites import Site


def cu_seqlens(site: Site, grid_thw: torch.Tensor) -> torch.Tensor:
    site.patch.count_fast()
    return ops.compute_cu_seqlens_from_grid_numpy(grid_thw)
