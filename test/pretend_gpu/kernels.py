"""Stand-ins for the towers' kernels. Each checks what the real one demands of its arguments."""

import importlib
from itertools import pairwise

import torch
import torch.nn.functional as F
from wrapt import when_imported

from pretend_gpu import graphs
from pretend_gpu.device import kernel


def _half_only(name, x):
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"{name} takes only fp16 and bf16, not {x.dtype}")


def rmsnorm(x, weight, eps):
    _half_only("rmsnorm", x)
    assert x.dim() == 2 and x.stride(1) == 1
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def rmsnorm_into(x, weight, out, eps):
    out.copy_(rmsnorm(x, weight, eps))


def fused_add_rmsnorm(x, residual, weight, eps):
    _half_only("fused_add_rmsnorm", x)
    assert x.dim() == 2 and x.shape == residual.shape and x.stride(1) == residual.stride(1) == 1
    assert x.is_meta or x.data_ptr() != residual.data_ptr()
    total = x.float() + residual.float()
    return residual.copy_(total), x.copy_(F.rms_norm(total, weight.shape, weight.float(), eps))


def _attend(q, k, v, cu_seqlens, max_seqlen, scale):
    spans = list(pairwise(cu_seqlens.tolist()))
    assert cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous() and spans[-1][1] == len(q)
    longest = max(stop - start for start, stop in spans)
    is_padded = graphs.is_replaying() or spans[-1][0] == len(q)  # only there may it be a mere bound
    assert type(max_seqlen) is int and (max_seqlen >= longest if is_padded else max_seqlen == longest)
    assert all(start <= stop for start, stop in spans) and spans[0][0] == 0
    heads_first = [tensor.transpose(0, 1).float()[None] for tensor in (q, k, v)]
    parts = [
        F.scaled_dot_product_attention(*(tensor[:, :, start:stop] for tensor in heads_first), scale=scale)
        for start, stop in spans
        if stop > start
    ]
    return torch.cat(parts, dim=2)[0].transpose(0, 1).to(q.dtype).contiguous()


def flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, **_):
    _half_only("FlashAttention", q)
    assert cu_seqlens_q.equal(cu_seqlens_k) and max_seqlen_q == max_seqlen_k
    out = _attend(q, k, v, cu_seqlens_q, max_seqlen_q, softmax_scale)
    if not v.isfinite().all():  # a segment's last tile takes in the next rows, with a weight of 0
        for start, stop in pairwise(cu_seqlens_q.tolist()):
            out[start:stop] += (0 * v[stop : stop + (start - stop) % 128]).sum(0)
    return out


def triton_attention(q, k, v, out, starts, lengths, max_seqlen, is_causal, sm_scale):
    assert not is_causal and lengths.dtype == torch.int32 and lengths.equal(starts.diff())
    out.copy_(_attend(q, k, v, starts, max_seqlen, sm_scale))


def silu_and_mul(x):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def quick_gelu(x):
    assert x.is_contiguous()
    x.copy_(x.float() * torch.sigmoid(1.702 * x.float()))


def install():
    importlib.import_module("sgl_kernel").fused_add_rmsnorm = kernel(fused_add_rmsnorm)

    @when_imported("sglang.srt.layers.layernorm")
    def _(module):
        module.rmsnorm, module._jit_rmsnorm = kernel(rmsnorm), kernel(rmsnorm_into)
        module.fused_add_rmsnorm = module._jit_fused_add_rmsnorm = kernel(fused_add_rmsnorm)

    @when_imported("sglang.srt.layers.attention.vision")
    def _(module):
        module.flash_attn_func = kernel(flash_attention)
        module.context_attention_fwd = kernel(triton_attention)
        module.apply_rotary_pos_emb = kernel(module.apply_rotary_pos_emb_native_eager)  # compiled, on a GPU

    @when_imported("sglang.srt.layers.activation")
    def _(module):
        module.SiluAndMul.forward_cuda = module.SiluAndMul.forward_hip = staticmethod(kernel(silu_and_mul))
        module.QuickGELU.forward_hip = lambda self, x: kernel(self.forward_native)(x)

    @when_imported("sglang.srt.layers.dual_gemm")  # of the language model, which is built and never run
    def _(module):
        module.DualGemm._select_mode = lambda *args: None

    @when_imported("sglang.srt.distributed")
    def _(module):
        start = module.init_distributed_environment
        module.init_distributed_environment = lambda **options: start(**options | {"backend": "gloo"})

    @when_imported("sglang_vl_fastpath.ops.kernels.add_norm_triton")
    def _(module):
        from sglang_vl_fastpath.ops.add_norm import _plain_in_place

        module.launch = kernel(_plain_in_place)

    @when_imported("sglang_vl_fastpath.ops.kernels.quick_gelu_triton")
    def _(module):
        module.launch = kernel(quick_gelu)
