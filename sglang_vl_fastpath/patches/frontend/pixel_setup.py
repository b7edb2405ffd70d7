"""Prepares the pixel pass: builds its kernel, and tells it which type SGLang will cast the pixels to."""

import contextlib
from dataclasses import replace
from typing import cast

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import family_of
from sglang_vl_fastpath.patches.frontend import byte_pixels
from sglang_vl_fastpath.patches.frontend.workers import device_of


def build_kernel(patch: AppliedPatch, owner: upstream.Placement) -> None:
    """Build the one variant that this process will use, if any: numba stays in memory once it is loaded."""
    if isinstance(owner, patch.subject):
        patch_size = getattr(getattr(owner._processor, "image_processor", None), "patch_size", None)
        if patch_size and "cpu" in (device_of(owner), owner.video_preprocessing_device):
            dtype = _pixel_dtype(patch, owner, owner._processor) or torch.float32
            CPU_KERNEL.build(1 if byte_pixels.is_equipped(owner) else dtype.itemsize, patch_size)


def built_in_an_encoder(site: Site, self: upstream.PixelProcessor, *args: object, **kwargs: object) -> None:
    """An encoder server calls transformers' processors without one of SGLang's around them."""
    site.original(self, *args, **kwargs)
    with contextlib.suppress(ValueError):  # no server's arguments are known
        settings: upstream.Encoder = load(upstream.Context).get_disagg()
        on_gpu = load(upstream.Environment).envs.SGLANG_ENCODER_IMAGE_PROCESSOR_USE_GPU.get()
        if settings.encoder_only and not on_gpu:
            CPU_KERNEL.build(torch.float32.itemsize, self.patch_size)


def with_pixel_dtype(site: Site, self: upstream.Placement, *args: object, **kwargs: object) -> object:
    """Around SGLang's calls of transformers' processor, which is their first argument."""
    dtype = _pixel_dtype(site.patch, self, args[0] if args else None)
    with job.JOB.holding(replace(job.current(), pixel_dtype=dtype)):
        return site.original(self, *args, **kwargs)


def _pixel_dtype(patch: AppliedPatch, owner: upstream.Placement, processor: object) -> torch.dtype | None:
    # With these, casting early equals SGLang's cast afterwards.
    is_plain = type(owner) is patch.subject and family_of(processor)
    casts = is_plain and patch.traits["casts_pixels"]
    return cast(upstream.Casting, owner)._pixel_values_dtype if casts else None
