"""What kind of layer one of SGLang's linear layers is."""

from torch import nn


def is_quantised(module: nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def is_sharded(module: nn.Module) -> bool:
    """Whether this rank holds only a part of its weight. Ask only of a module that is not quantised."""
    whole = getattr(module, "output_size", None), getattr(module, "input_size", None)
    return None not in whole and module.weight.shape != whole
