"""An SGLang platform for a CPU without AMX or `sgl_kernel`.

`environment.py` copies this file out of the package, so that a stock server can load it without
importing `sglang_vl_fastpath`. It must therefore import nothing from the package.
"""

from itertools import accumulate
from typing import Any


def activate() -> str:
    return f"{__name__}:PlainCpuPlatform"


def __getattr__(name: str) -> Any:
    # Built on demand: SGLang imports this module while its platform package is still loading.
    if name != "PlainCpuPlatform":
        raise AttributeError(name)

    import torch
    import wrapt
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
    wrapt.register_post_import_hook(_replace_prefill, "sglang.srt.layers.attention.torch_native_backend")
    globals()[name] = PlainCpuPlatform
    return PlainCpuPlatform


def _replace_prefill(module: Any) -> None:
    import wrapt

    wrapt.wrap_function_wrapper(module, "TorchNativeAttnBackend._run_sdpa_forward_extend", _prefill)


def _prefill(stock: Any, _backend: Any, args: Any, options: Any) -> Any:
    """SGLang's plain attention computes the whole prefix again for every chunk. No GPU back end does."""
    query, output, keys, values, slots_of, requests, lengths, _, new_lengths, encoder_lengths = args
    if encoder_lengths is not None or not options["causal"] or options["sliding_window_size"] is not None:
        return stock(*args, **options)
    ends = accumulate(new_lengths.tolist())
    for request, length, new, end in zip(requests.tolist(), lengths.tolist(), new_lengths.tolist(), ends):
        slots = slots_of[request, :length]
        if new:
            output[end - new : end] = _attend(
                query[end - new : end], keys[slots], values[slots], options["scaling"]
            )
    return output


def _attend(query: Any, key: Any, value: Any, scale: float) -> Any:
    """Causal attention of the last tokens, each tensor (tokens, heads, width), in float32."""
    import torch

    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    prefix, groups = len(key) - len(query), query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(groups, dim=1) for tensor in (key, value))
    query, key, value = (tensor.float().transpose(0, 1)[None].contiguous() for tensor in (query, key, value))
    result, weight = flash(query, key[:, :, prefix:], value[:, :, prefix:], is_causal=True, scale=scale)
    if prefix:  # the two softmaxes are joined through the logarithms of their sums
        earlier, earlier_weight = flash(query, key[:, :, :prefix], value[:, :, :prefix], scale=scale)
        result = result.lerp(earlier, (earlier_weight - weight).sigmoid()[..., None])
    return result[0].transpose(0, 1)
