"""Finds hooks that others have put on a module, which a fast path must not bypass."""

from torch.nn.modules import module as _module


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
