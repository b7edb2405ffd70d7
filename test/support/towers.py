import contextlib
import functools
import sys
from unittest import mock

import torch

from sglang_vl_fastpath.testing import parts

GRID = [(1, 8, 12), (3, 20, 18), (1, 2, 2), (1, 8, 12), (1, 16, 8)]


def build(family, dtype=torch.bfloat16, **options):
    """Built under `on`, as in a server, so that its kernels are ready."""
    with parts.setting("on"):
        return parts.build_tower(family, dtype, **options)


def run(tower, setting, grid=GRID):
    """The tower's output, and the patches that were used."""
    with parts.setting(setting):
        return tower(*parts.tower_inputs(tower, grid)), parts.used()


def tower_patches(family):
    concerns = ["layout", "norm"] + ["pos_embed"] * (family in ("qwen3_vl", "glm4v"))
    return {f"{family}_{concern}" for concern in concerns}


def _kept(value):
    """A copy with the very same strides, since later steps overwrite some tensors."""
    if not torch.is_tensor(value):
        return value
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)


@contextlib.contextmanager
def recording(modules):
    """Lists the arguments of each module's `forward`."""
    calls = []

    def spy(forward):
        def call(*args, **kwargs):
            calls.append({name: _kept(value) for name, value in (dict(enumerate(args)) | kwargs).items()})
            return forward(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, "forward", spy(module.forward)))
        yield calls


@contextlib.contextmanager
def reclassed(module):
    original = type(module)
    module.__class__ = type("Other", (original,), {})
    yield
    module.__class__ = original


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2)


def on_npu(tower):
    stock = sys.modules[type(tower).__module__]
    has_flag = hasattr(stock, "_is_npu")
    return mock.patch.object(stock, *(("_is_npu", True) if has_flag else ("is_npu", lambda: True)))


UNCOVERED = {
    "subclass": reclassed,
    "block_subclass": lambda tower: reclassed(tower.blocks[2]),
    "other_back_end": lambda tower: reclassed(tower.blocks[0].attn.qkv_backend),
    "block_hook": lambda tower: tower.blocks[1].register_forward_hook(lambda _, args, out: out * 2),
    "norm_pre_hook": lambda tower: tower.blocks[3].norm2.register_forward_pre_hook(
        lambda _, args: args[0] * 2
    ),
    "global_hook": lambda tower: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    "wrapped_block": lambda tower: mock.patch.object(
        tower.blocks[1], "forward", doubling(tower.blocks[1].forward)
    ),
    "wrapped_block_class": lambda tower: mock.patch.object(
        type(tower.blocks[0]), "forward", doubling(type(tower.blocks[0]).forward)
    ),
    "wrapped_helper": lambda tower: mock.patch.object(
        tower, "rot_pos_emb", functools.partial(tower.rot_pos_emb)
    ),
    "npu": on_npu,
}
