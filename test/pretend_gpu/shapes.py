"""Lets a pretend GPU run work that is too large for a CPU. Of large tensors it computes only the shapes."""

import contextlib
from unittest import mock

import torch

from pretend_gpu import graphs, kernels, ledger
from pretend_gpu.nested import replaced

_LARGE = 1 << 20  # values


def _run(function, args, kwargs):
    given = ledger.tensors_in(args, kwargs)
    if not any(one.is_meta or one.numel() > _LARGE for one in given):
        return function(*args, **kwargs)
    if function is kernels.flash_attention:  # whose stand-in reads its segments
        return torch.empty_like(args[0], device="meta", memory_format=torch.contiguous_format)
    args, kwargs = replaced(torch.Tensor, lambda one: one.to("meta") if one.dim() else one, (args, kwargs))
    return function(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))


@contextlib.contextmanager
def shapes_only():
    """On a real GPU this changes nothing."""
    with mock.patch.object(graphs, "run", _run):
        yield
