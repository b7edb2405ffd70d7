"""The sending side of `byte_pixels`: whether a request's media may travel as bytes, and their mark."""

import torch

from sglang_vl_fastpath.media import byte_tables, job
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import WHOLE_PROCESSORS

_TABLES = "fastpath_byte_tables"  # on a processor
_TAKES_BYTES = "fastpath_takes_bytes"  # in a scheduler's word that it is ready, and in the launcher's notes


def equip(patch: AppliedPatch, owner: upstream.Processor) -> None:
    if _has_unknown_receivers() and not patch.is_named:
        patch.stand_by("other nodes may lack it. If every node has it, add +byte_pixels to the setting")
    else:
        setattr(owner, _TABLES, byte_tables.Tables())


def is_equipped(owner: object) -> bool:
    return hasattr(owner, _TABLES)


def tables_for(patch: AppliedPatch | None, owner: upstream.Processor) -> byte_tables.Tables | None:
    """None if this request's features must be the processor's own."""
    if patch is None or not is_equipped(owner):
        return None
    prefix = WHOLE_PROCESSORS[type(owner._processor).__name__].prefix
    if not patch.sibling(f"{prefix}_pixels"):
        patch.stand_by(f"it needs {prefix}_pixels")
    elif doubt := _doubt(patch):
        patch.stand_by(doubt)
    else:
        return getattr(owner, _TABLES)
    return None


def mark(item: upstream.Item, feature: object) -> None:
    """Give the item its table if `feature`, which is its own or is going to be, is our bytes."""
    tables = job.current().tables
    is_bytes = (
        isinstance(feature, torch.Tensor) and feature.dtype == torch.uint8 and item.format.name == "NORMAL"
    )
    if is_bytes and tables and (packed := tables.packed.get(item.modality.name.lower())):
        item.model_specific_data[byte_tables.KEY] = packed


def table_of(item: upstream.Item) -> bytes | None:
    """None unless the item's feature is our bytes. A client's preprocessed input may hold any key."""
    return item.model_specific_data.get(byte_tables.KEY) if item.format.name == "NORMAL" else None


def say_ready(site: Site, self: object) -> dict[str, object]:
    """In a scheduler."""
    return site.original(self) | {_TAKES_BYTES: site.patch.sibling("embedding") is not None}


def hear_ready(site: Site, *args: object, **kwargs: object) -> list[dict[str, object]]:
    """In the launcher. A data-parallel controller hands on no such word, so its schedulers count as ours."""
    infos = site.original(*args, **kwargs)
    controller = load(upstream.Launching).SCHEDULER_PIDS_ARG
    children.notes()[_TAKES_BYTES] = all(info.get(_TAKES_BYTES) or controller in info for info in infos)
    return infos


def _has_unknown_receivers() -> bool:
    context = load(upstream.Context)
    return context.get_parallel().nnodes > 1 or context.get_exec().moe.elastic_ep_backend is not None


def _doubt(patch: AppliedPatch) -> str | None:
    if load(upstream.Roles).publish_role() == "test":  # SGLang's name for a process that plays every part
        return None if patch.sibling("embedding") else "this process could not read bytes"
    they_take_bytes = children.notes().get(_TAKES_BYTES)
    if they_take_bytes is None and not patch.is_named:
        return "this process did not start the schedulers. If all have it, add +byte_pixels to the setting"
    return "a scheduler lacks it. See that one's log for the reason" if they_take_bytes is False else None
