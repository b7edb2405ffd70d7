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
    try:
        doubt = _doubt(patch)
    except AttributeError as error:  # SGLang makes its groups of settings at run time
        doubt = f"SGLang's settings cannot be read ({error}). If every rank has it"
    if doubt is None or patch.is_named:
        return True
    patch.disable(f"{doubt}, add +{patch.record.name} to the setting", fatal=fatal)
    return False


def _doubt(patch: AppliedPatch) -> str | None:
    """Returns why another rank may lack the patch, or None."""
    context = load(upstream.Context)
    parallel, is_elastic = context.get_parallel(), context.get_exec().moe.elastic_ep_backend is not None
    one_launcher = parallel.nnodes == 1 and not is_elastic and patch.is_inherited
    return None if parallel.tp_size == 1 or one_launcher else "other ranks may lack it. If every rank has it"
