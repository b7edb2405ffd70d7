"""What `torch.cuda` says about the card, and the packages of kernels that a GPU host has."""

import contextlib
import importlib.machinery
import sys
from types import SimpleNamespace

import torch
import torch._dynamo  # both look for a driver when they are imported beside a GPU
import torchvision  # noqa: F401
from wrapt import register_post_import_hook


class _Idle(contextlib.nullcontext):
    """A stream, an event, a memory pool or a device guard. All work here is done when its call returns."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        super().__init__()

    def query(self, *args):
        return True

    record = record_event = wait = wait_event = wait_stream = synchronize = query


class _KernelPackages:
    """Any name can be imported from them, and calling one fails."""

    def __init__(self, *names):
        self.names = names

    def find_spec(self, name, path, target=None):
        # SGLang has its own fallback for scalar_type.
        if name.partition(".")[0] in self.names and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def absent(name):
            def call(*args, **kwargs):
                raise RuntimeError(f"the pretend GPU has no stand-in for {module.__name__}.{name}")

            if name.startswith("__"):
                raise AttributeError(name)
            return call

        module.__getattr__ = absent


def _answer(value):
    return lambda *args, **kwargs: value


def install(card):
    memory, (major, minor) = card.memory_gib << 30, card.capability
    properties = SimpleNamespace(
        name=f"{card.name} (simulated)",
        major=major,
        minor=minor,
        total_memory=memory,
        gcnArchName=card.rocm_arch,
        uuid="0",
        is_integrated=False,
        multi_processor_count=128,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
        warp_size=32,
    )
    answers = dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "ipc_collect", "manual_seed_all"))
    answers |= dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True)
    answers |= {
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "mem_get_info": (memory, memory),
    }
    vars(torch.cuda).update({name: _answer(value) for name, value in answers.items()})
    idle = ("device", "MemPool", "use_mem_pool", "Stream", "stream", "current_stream", "Event")
    vars(torch.cuda).update(dict.fromkeys(idle, _Idle))
    torch.version.cuda, torch.version.hip = (None, "7.0.0") if card.rocm_arch else ("13.0", None)

    for name in ("sglang.srt.utils.device", "sglang.srt.utils.common"):  # these ask rocminfo or nvidia-smi
        sizes = {f"get_{vendor}gpu_memory_capacity": _answer(memory >> 20) for vendor in ("amd", "nv")}
        register_post_import_hook(lambda module, sizes=sizes: vars(module).update(sizes), name)

    # On ROCm, SGLang imports AITER even where SGLANG_USE_AITER is not set.
    sys.meta_path.insert(0, _KernelPackages("sgl_kernel", "aiter" if card.rocm_arch else "sgl_fa3"))
    register = torch.library.register_fake
    torch.library.register_fake = lambda op, *args, **kwargs: (
        (lambda function: function) if str(op).startswith("sgl_kernel::") else register(op, *args, **kwargs)
    )
