"""Ways to run a block's MLP on a GPU with its activation fused. The module keeps its parameters and names."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from sglang_vl_fastpath.ops.kernel import Kernel

# (mlp, rows) -> rows. Its layers return their output and a bias that is left to add, as SGLang's do.
Mlp = Callable[[Any, torch.Tensor], torch.Tensor]

QUICK_GELU = Kernel("quick_gelu_triton")


def quick_gelu_variant(mlp: Any) -> tuple[Hashable, ...]:
    weight = mlp.fc1.weight
    return weight.device, weight.dtype, len(weight)


def with_quick_gelu(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """One pass over the hidden rows, where plain torch makes three."""
    hidden = mlp.fc1(x)[0].contiguous()
    QUICK_GELU.build(hidden.device, hidden.dtype, hidden.shape[-1])(hidden)
    return mlp.fc2(hidden)[0]


def with_gelu_in_the_product(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """On a GPU this GELU is the tanh form. On a CPU it would be the other."""
    first = mlp.linear_fc1
    return mlp.linear_fc2(torch._addmm_activation(first.bias, x, first.weight.t(), use_gelu=True))[0]
