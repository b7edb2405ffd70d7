"""The two fixes in the towers, where stock's code runs. Qwen2.5-VL's flow has its own rotary step."""

import math

import numpy as np
import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.towers import upstream


def small_angles(site: Site, tower: upstream.Tower, *args: object, **kwargs: object) -> torch.Tensor:
    """Stock rounds the angles to the model's type. Within half a turn of zero, that costs under 0.008."""
    angles = site.original(tower, *args, **kwargs)
    if tower.dtype == torch.float32:
        return angles
    site.patch.count_fast()
    return (angles + math.pi).remainder(math.tau) - math.pi


def aligned_corners(site: Site, tower: upstream.Qwen3GraphTower, dim_size: int) -> np.ndarray:
    """Where each row or column lies in the position table. Only ViT graph mode asks this."""
    if tower.align_corners:
        return site.original(tower, dim_size)
    site.patch.count_fast()
    return np.linspace(0, tower.num_grid_per_side - 1, dim_size, dtype=np.float32)
