"""Finds code that others have put into a module, which a fast path must not bypass."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules import module as _module

_KNOWN_PACKAGES = ("sglang", "torch", "transformers")


def is_hooked(module: object) -> bool:
    own = vars(module)
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl")
    )


def has_global_hooks() -> bool:
    return bool(_module._global_forward_hooks or _module._global_forward_pre_hooks)


def is_as_written(kind: type, name: str = "forward") -> bool:
    """Whether the method is the one that its class defines, with no wrapper around it."""
    owner = next(base for base in kind.__mro__ if name in vars(base))
    code = getattr(vars(owner)[name], "__code__", None)
    return owner is nn.Module or (code is not None and code.co_qualname == f"{owner.__qualname__}.{name}")


def first_foreign(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first of them that runs other code than SGLang, torch or transformers gave it."""
    for module in modules:
        is_known = type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES
        if is_hooked(module) or not is_known or not is_as_written(type(module)):
            return module
    return None
