"""Makes the server's warm-up compile a rotary embedding that serves every later image too.

torch.compile takes sizes that are equal in its first call to be equal always. SGLang's warm-up image has 16
patches on Qwen2-VL and Qwen2.5-VL, whose towers have 16 heads.
"""

import torch

from sglang_vl_fastpath.patcher.sites import Site

_ROWS = 4 * 1031  # of a usual image, since the compiler tunes for it, and no tower's width
_warm: set[tuple[torch.dtype, torch.device]] = set()


def rotary(site: Site, *args: torch.Tensor, **kwargs: object) -> object:
    if (
        not torch.compiler.is_compiling()
        and len(args) == 4
        and (key := (args[0].dtype, args[0].device)) not in _warm
    ):
        _warm.add(key)
        if _rows_equal_another_size(args):
            site.patch.ran()
            site.original(*map(_longer, args), **kwargs)
    return site.original(*args, **kwargs)


def _rows_equal_another_size(tensors: tuple[torch.Tensor, ...]) -> bool:
    rows = len(tensors[0])
    others = {size for tensor in tensors for size in (*tensor.shape[1:], *tensor.stride())}
    return tensors[0].dim() == 3 and all(len(tensor) == rows for tensor in tensors) and rows in others


def _longer(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros with more rows, and the same strides and offset, on which the compiled code also depends."""
    shape, offset = (_ROWS, *tensor.shape[1:]), tensor.storage_offset()
    extent = offset + sum(size * step for size, step in zip(shape, tensor.stride()))
    return tensor.new_zeros(extent).as_strided(shape, tensor.stride(), offset).detach()
