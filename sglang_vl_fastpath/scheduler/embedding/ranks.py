"""Keeps the ranks in step. A call of the tower is a collective, so a rank that skips one hangs the rest."""

from typing import Any

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import upstream


def true_on_all(answers: list[bool]) -> list[bool]:
    """Returns, for each answer, whether it is true on every rank that shares the tower. No GPU is synced."""
    parallel: Any = load(upstream.Context).get_parallel()
    # Without data-parallel attention, all ranks have the batch, and parts of the tower may span them all.
    is_split = parallel.attn_dp_size > 1
    if (parallel.attn_tp_size if is_split else parallel.tp_size) == 1:
        return answers
    votes = torch.tensor(answers, dtype=torch.int32, device="cpu")
    group = parallel.attn_tp_group if is_split else parallel.tp_group
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return votes.bool().tolist()


def may_engage(patch: AppliedPatch, *, fatal: bool) -> bool:
    """Returns whether every rank is known to have the patch. If not, the patch is disabled."""
    if are_known_to_have(patch):
        return True
    patch.disable(f"{_doubt(patch)}, add +{patch.record.name} to the setting", fatal=fatal)
    return False


def are_known_to_have(patch: AppliedPatch) -> bool:
    return _doubt(patch) is None or patch.is_named


def _doubt(patch: AppliedPatch) -> str | None:
    """Returns why another rank may lack the patch, or None."""
    context = load(upstream.Context)
    try:
        parallel = context.get_parallel()
        is_elastic = context.get_exec().moe.elastic_ep_backend is not None
        is_sure = parallel.tp_size == 1 or (parallel.nnodes == 1 and not is_elastic and patch.is_inherited)
    except AttributeError as error:  # SGLang makes its groups of settings at run time
        return f"SGLang's settings cannot be read ({error}). If every rank has it"
    return None if is_sure else "other ranks may lack it. If every rank has it"


def sharing_the_encoding(model: object) -> int:
    """Returns among how many ranks SGLang deals out the items of a call, as under --mm-enable-dp-encoder."""
    parallel: Any = load(upstream.Context).get_parallel()
    return parallel.attn_tp_size if getattr(model, "use_data_parallel", False) else 1
