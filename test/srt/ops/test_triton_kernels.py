import importlib.util
import unittest
from itertools import product

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.testing import reference
from support import TestCase, needs_gpu, run_python

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "gfx942")


@unittest.skipUnless(importlib.util.find_spec("triton"), "needs Triton, which comes with torch for GPUs")
class TestTritonKernels(TestCase):
    def test_in_the_interpreter(self):
        done = run_python(
            "-m",
            "sglang_vl_fastpath.commands.verify.triton_check",
            setting="off",
            env={"TRITON_INTERPRET": "1"},
        )
        self.assertEqual(done.returncode, 0, done.stderr)

    def compiles(self, kernel, signature, constants, architecture):
        import triton
        from triton.backends.compiler import GPUTarget

        source = triton.compiler.ASTSource(
            kernel, signature | dict.fromkeys(constants, "constexpr"), constants
        )
        if architecture.startswith("sm_"):
            target, binary, assembly = GPUTarget("cuda", int(architecture[3:]), 32), "cubin", "ptx"
        else:
            target, binary, assembly = GPUTarget("hip", architecture, 64), "hsaco", "amdgcn"
        compiled = triton.compile(source, target=target)
        self.assertTrue(compiled.asm[binary])
        self.assertRegex(compiled.asm[assembly], f"target .*{architecture}")
        self.assertRegex(compiled.asm["ttir"], r"arith\.muli .* : i64")

    @parameterized.expand(product(ARCHITECTURES, (False, True)))
    def test_add_norm_compiles_with_64_bit_offsets(self, architecture, centred):
        from sglang_vl_fastpath.ops.kernels.add_norm_triton import add_norm_kernel

        constants = {"WIDTH": 1152, "BLOCK": 2048, "CENTRED": centred} | ({} if centred else {"bias": None})
        signature = dict.fromkeys(["out", "x", "residual", "weight", "bias"], "*bf16") | {"eps": "fp32"}
        self.compiles(add_norm_kernel, signature, constants, architecture)

    @parameterized.expand(ARCHITECTURES)
    def test_quick_gelu_compiles_with_64_bit_offsets(self, architecture):
        from sglang_vl_fastpath.ops.kernels.quick_gelu_triton import quick_gelu_kernel

        self.compiles(quick_gelu_kernel, {"x": "*bf16"}, {"WIDTH": 5120, "BLOCK": 2048}, architecture)

    @needs_gpu
    def test_on_a_gpu(self):
        from sglang_vl_fastpath.commands.verify.triton_check import check

        check("cuda")

    @needs_gpu
    def test_rows_past_two_to_the_31_elements(self):
        rows = 2**31 // 1280 + 8
        if torch.cuda.mem_get_info()[0] < 10 << 30:
            self.skipTest("needs a GPU with 10 GiB free")
        x, residual = (torch.randn(rows, 1280, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        weight = torch.randn(1280, device="cuda", dtype=torch.bfloat16)
        expected = reference.add_rms_norm(x[-16:].float(), residual[-16:].float(), weight.float())[0]
        torch.testing.assert_close(ops.add_rms_norm(x, residual, weight)[0][-16:], expected.bfloat16())

    @needs_gpu
    def test_runs_on_the_current_stream(self):
        x, residual, weight = (torch.randn(shape, device="cuda") for shape in ((64, 1536), (64, 1536), 1536))
        expected = ops.add_rms_norm(x + 1, residual.clone(), weight)[0]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # on another stream, the kernel would run before the add
            ops.add_rms_norm(x.add_(1), residual, weight)
        torch.cuda.synchronize()
        torch.testing.assert_close(x, expected)
