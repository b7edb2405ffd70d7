"""Tensors that say `cuda:0` and keep their values on the CPU. Mixing devices raises, as does numpy()."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pretend_gpu import graphs, ledger
from pretend_gpu.nested import replaced

_TAKE_HOST_TENSORS = {"copy_", "_to_copy"}
_TAKE_HOST_INDICES = {"index", "index_put_", "index_put"}
_forever = contextlib.ExitStack()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="cuda:0", **layout)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def set_(self, *args, **kwargs):
        return OnGpu(self.inner.new_empty(0).set_(*args, **kwargs))

    def record_stream(self, stream):
        pass

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.inner = value.inner

    def __deepcopy__(self, memo):
        return self.clone()

    def __repr__(self):
        return f"OnGpu({tuple(self.shape)}, {self.dtype})"


def kernel(function):
    """A stand-in for one fused kernel: a single launch, which `function` computes on the CPU."""

    def launch(*args, **kwargs):
        given = ledger.tensors_in(args, kwargs)
        if not all(tensor.is_cuda for tensor in given):
            raise RuntimeError(f"{function.__name__} got a tensor that is not on the GPU")
        with _disable_current_modes():
            result = graphs.run(function, _inner(args), _inner(kwargs))
        ledger.note_launch(given + ledger.tensors_in(result))
        return replaced(torch.Tensor, OnGpu, result)

    return launch


def _inner(values):
    return replaced(OnGpu, lambda tensor: tensor.inner, values)


def _pinned(tensor):
    tensor.untyped_storage().pretends_to_be_pinned = True
    return tensor


def _addmm_activation(bias, x, weight, use_gelu=False):
    """cuBLASLt applies it to the float32 sums, and its GELU is the tanh form."""
    product = torch.addmm(bias.float(), x.float(), weight.float())
    return (torch.nn.functional.gelu(product, approximate="tanh") if use_gelu else product.relu()).to(x.dtype)


def _in_float32(product):
    """As a GPU sums, and several times as fast as a CPU's bfloat16."""

    def run(*args, **kwargs):
        if len({one.dtype for one in args}) > 1 or args[0].itemsize > 2:
            return product(*args, **kwargs)
        return product(*(one.float() for one in args), **kwargs).to(args[0].dtype)

    return run


_ON_A_GPU = {
    torch.ops.aten._addmm_activation.default: _addmm_activation,
    torch.ops.aten.addmm.default: _in_float32(torch.addmm),
    torch.ops.aten.mm.default: _in_float32(torch.mm),
}


def _dispatch(op, args, kwargs):
    name, given = op.overloadpacket.__name__, ledger.tensors_in(args, kwargs)
    if kwargs.get("pin_memory"):
        return _pinned(_dispatch(op, args, kwargs | {"pin_memory": False}))
    uses_gpu, asked = any(isinstance(tensor, OnGpu) for tensor in given), kwargs.get("device")
    ends_on_gpu = uses_gpu if asked is None else asked.type == "cuda"
    if not uses_gpu and not ends_on_gpu:
        return op(*args, **kwargs)
    if uses_gpu and name not in _TAKE_HOST_TENSORS:
        data = given[:1] if name in _TAKE_HOST_INDICES else given
        if any(not isinstance(tensor, OnGpu) and tensor.dim() for tensor in data):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got cuda:0 and cpu")
    on_host = {"device": torch.device("cpu")} if asked is not None and ends_on_gpu else {}
    arguments = _inner(args), _inner(kwargs) | on_host
    is_a_kernel = not op.is_view and torch.Tag.inplace_view not in op.tags
    result = (
        graphs.run(_ON_A_GPU.get(op, op), *arguments) if is_a_kernel else op(*arguments[0], **arguments[1])
    )
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return replaced(torch.Tensor, OnGpu, result) if ends_on_gpu else result


class _Mode(TorchDispatchMode):
    """Catches the calls that make a GPU tensor out of none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def _mode():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    return _Mode()


def _tensor(*args, pin_memory=False, make=torch.tensor, **kwargs):
    """torch.tensor pins where no mode sees it."""
    return _pinned(make(*args, **kwargs)) if pin_memory else make(*args, **kwargs)


def install():
    torch.tensor = _tensor
    torch.Tensor.data_ptr = lambda self, read=torch.Tensor.data_ptr: read(
        self.inner if isinstance(self, OnGpu) else self
    )
    torch.Tensor.pin_memory = lambda self: _pinned(self.clone())
    torch.Tensor.is_pinned = lambda self: hasattr(self.untyped_storage(), "pretends_to_be_pinned")
    _forever.enter_context(_mode())
    _forever.enter_context(ledger.in_new_threads(_mode))
