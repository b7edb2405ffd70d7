"""An SGLang platform for a CPU without AMX or `sgl_kernel`.

`environment.py` copies this file out of the package, so that a stock server can load it without
importing `sglang_vl_fastpath`. It must therefore import nothing from the package.
"""

from typing import Any


def activate() -> str:
    return f"{__name__}:PlainCpuPlatform"


def __getattr__(name: str) -> Any:
    # Built on demand: SGLang imports this module while its platform package is still loading.
    if name != "PlainCpuPlatform":
        raise AttributeError(name)

    import torch
    from sglang.srt.platforms.cpu import CpuSRTPlatform
    from sglang.srt.platforms.interface import PlatformCapabilities, PlatformEnum

    class PlainCpuPlatform(CpuSRTPlatform):
        _enum = PlatformEnum.OOT
        capabilities = PlatformCapabilities()

        def get_default_attention_backend(self) -> str:
            return "torch_native"

    if not torch.cuda.is_available():
        # SGLang 0.5 pins video frames, which fails without an accelerator.
        torch.Tensor.pin_memory = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    globals()[name] = PlainCpuPlatform
    return PlainCpuPlatform
