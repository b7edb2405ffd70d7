import contextlib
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
