import importlib.util
import unittest
from itertools import product

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.testing import reference
from support import TestCase, needs_gpu, run_python


@unittest.skipUnless(importlib.util.find_spec("triton"), "needs Triton, which comes with torch for GPUs")
class TestTritonKernel(TestCase):
    def test_in_the_interpreter(self):
        done = run_python(
            "-m", "sglang_vl_fastpath.commands.triton_check", setting="off", env={"TRITON_INTERPRET": "1"}
        )
        self.assertEqual(done.returncode, 0, done.stderr)

    @parameterized.expand(product((80, 90), (False, True)))
    def test_compiles_with_64_bit_offsets(self, capability, centred):
        import triton
        from triton.backends.compiler import GPUTarget

        from sglang_vl_fastpath.ops.kernels.add_norm_triton import add_norm_kernel

        constants = {"WIDTH": 1152, "BLOCK": 2048, "CENTRED": centred} | ({} if centred else {"bias": None})
        signature = dict.fromkeys(["out", "x", "residual", "weight", "bias"], "*bf16") | {"eps": "fp32"}
        source = triton.compiler.ASTSource(
            add_norm_kernel, signature | dict.fromkeys(constants, "constexpr"), constants
        )
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        self.assertTrue(compiled.asm["cubin"])
        self.assertIn(f".target sm_{capability}", compiled.asm["ptx"])
        self.assertRegex(compiled.asm["ttir"], r"arith\.muli .* : i64")

    @needs_gpu
    def test_on_a_gpu(self):
        from sglang_vl_fastpath.commands.triton_check import check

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
