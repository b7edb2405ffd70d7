"""Makes the server's warm-up compile a rotary embedding that serves every later image too.

torch.compile takes sizes that are equal in its first call to be equal always. SGLang's warm-up image has 16
patches on Qwen2-VL and Qwen2.5-VL, whose towers have 16 heads.
"""

import torch

from sglang_vl_fastpath.patcher.sites import Site

_ROWS = 4 * 1031  # about a usual image's, since the compiler tunes for it. No tower has this width
_warm: set[tuple[torch.dtype, torch.device]] = set()


def rotary(site: Site, *args: torch.Tensor, **kwargs: object) -> object:
    """Returns stock's result. Before the first call, it compiles the function for a usual number of rows."""
    if torch.compiler.is_compiling() or len(args) != 4:
        return site.original(*args, **kwargs)
    key = (args[0].dtype, args[0].device)
    if key not in _warm:
        _warm.add(key)
        if _rows_equal_another_size(args):
            site.patch.count_fast()
            site.original(*map(_longer, args), **kwargs)
    return site.original(*args, **kwargs)


def _rows_equal_another_size(tensors: tuple[torch.Tensor, ...]) -> bool:
    rows = len(tensors[0])
    others = {size for tensor in tensors for size in (*tensor.shape[1:], *tensor.stride())}
    return tensors[0].dim() == 3 and all(len(tensor) == rows for tensor in tensors) and rows in others


def _longer(tensor: torch.Tensor) -> torch.Tensor:
    """Returns zeros with more rows and the same strides and offset, on which the compiled code
    depends too.
    """
    shape, offset = (_ROWS, *tensor.shape[1:]), tensor.storage_offset()
    extent = offset + sum(size * step for size, step in zip(shape, tensor.stride()))
    return tensor.new_zeros(extent).as_strided(shape, tensor.stride(), offset).detach()
