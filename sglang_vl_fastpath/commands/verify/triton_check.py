"""Compares the Triton kernels with their references. With TRITON_INTERPRET=1 it needs no GPU."""

from itertools import product
from typing import Any

import torch

from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES
from sglang_vl_fastpath.ops.kernels import quick_gelu_triton
from sglang_vl_fastpath.ops.kernels.add_norm_triton import launch
from sglang_vl_fastpath.testing import reference


def check(device: str) -> None:
    torch.manual_seed(0)
    _check_add_norm(device)
    _check_quick_gelu(device)


def _check_quick_gelu(device: str) -> None:
    for dtype, width in product(FLOAT_TYPES, (72, 2048, 5120)):
        # The row after the last shows a write past the end. Large values must not turn into NaN.
        x = (torch.randn(4, width, device=device) * torch.logspace(-2, 4, width, device=device)).to(dtype)
        expected = x.float()
        expected = torch.cat([(expected * torch.sigmoid(1.702 * expected))[:3], expected[3:]])
        quick_gelu_triton.launch(x[:3])
        torch.testing.assert_close(x.float(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)


def _check_add_norm(device: str) -> None:
    for dtype, width, centred, adds in product(
        FLOAT_TYPES, (72, 1152, 1280, 1536), (False, True), (False, True)
    ):
        x, residual = (torch.randn(3, width, device=device).add(0.5).to(dtype) for _ in range(2))
        parameters = [torch.randn(width, device=device).to(dtype) for _ in range(1 + centred)]
        plain: Any = reference.add_layer_norm if centred else reference.add_rms_norm
        expected = plain(*(tensor.float() for tensor in (x, residual * adds, *parameters)))

        out = x if adds else torch.empty_like(x)
        launch(
            out,
            x,
            residual if adds else None,
            parameters[0],
            parameters[1] if centred else None,
            1e-6,
            centred,
        )
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        for found, wanted in zip((out, residual if adds else x), expected):
            torch.testing.assert_close(found.float(), wanted, rtol=tolerance, atol=1e-5)


if __name__ == "__main__":
    check("cpu")
