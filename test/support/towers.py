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
        return tower(*parts.patches_for(tower, grid)), parts.used()


def tower_patches(family):
    concerns = ["layout", "norm"] + ["pos_embed"] * (family in ("qwen3_vl", "glm4v"))
    return {f"{family}_{concern}" for concern in concerns}


@contextlib.contextmanager
def recording(modules):
    """Lists the arguments of each module's `forward`."""
    calls = []

    def spy(forward):
        def call(*args, **kwargs):
            # Later steps overwrite some tensors; strides of single-entry axes are kept too.
            keep = lambda v: (
                torch.empty_strided(v.shape, v.stride(), dtype=v.dtype).copy_(v) if torch.is_tensor(v) else v
            )  # noqa: E731
            calls.append({name: keep(value) for name, value in (dict(enumerate(args)) | kwargs).items()})
            return forward(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, "forward", spy(module.forward)))
        yield calls
