"""Lets numba kernels read and write a tensor by its address, also in the 16-bit floats that numba lacks."""

import platform
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORAGE = {torch.float32: _F32, torch.float16: ir.HalfType(), torch.bfloat16: _I16}


def compile_serial(signature: Any, keeps_rounding: bool = False) -> Any:
    """Compiles at once. NaN and infinity keep their meaning.

    Without `keeps_rounding`, sums may be reordered and fused so that they vectorise.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    fastmath = False if keeps_rounding else {"reassoc", "contract"}
    return numba.njit(signature, nogil=True, fastmath=fastmath, error_model="numpy")


def pointer_to(element: Any) -> Any:
    """`pointer(address)`, to be indexed like a C array of `element`."""

    @intrinsic
    def pointer(_context: Any, _address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.intp), emit

    return pointer


def float_access(dtype: torch.dtype) -> tuple[Any, Any]:
    """`load(address, index)` and `store(address, index, value)`, which convert to and from float32."""
    if dtype == torch.float16 and platform.machine() == "x86_64" and not _has_f16c():
        raise RuntimeError("this CPU cannot convert float16")

    def element(builder: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], _STORAGE[dtype].as_pointer()), [args[1]])

    @intrinsic
    def load(_context: Any, _address: Any, _index: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return _widen(builder, builder.load(element(builder, args)), dtype)

        return types.float32(types.intp, types.intp), emit

    @intrinsic
    def store(_context: Any, _address: Any, _index: Any, _value: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            builder.store(_narrow(builder, args[2], dtype), element(builder, args))
            return context.get_dummy_value()

        return types.void(types.intp, types.intp, types.float32), emit

    return load, store


def _has_f16c() -> bool:
    # Without it LLVM calls a helper that is not linked, and aborts the process.
    features = numba.config.CPU_FEATURES
    return "+f16c" in (binding.get_host_cpu_features().flatten() if features is None else features)


def _widen(builder: Any, value: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)
    return builder.fpext(value, _F32) if dtype == torch.float16 else value


def _narrow(builder: Any, value: Any, dtype: torch.dtype) -> Any:
    if dtype != torch.bfloat16:
        return builder.fptrunc(value, ir.HalfType()) if dtype == torch.float16 else value
    # Round to nearest, ties to even. A NaN stays one: made from bfloat16 values, its low bits are zero.
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
    return builder.trunc(rounded, _I16)
