"""Captures a tower's graphs at start-up: after the weights have loaded, and before the KV pool is sized."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.layers import graphs
from sglang_vl_fastpath.layers.graph_check import GraphCheck
from sglang_vl_fastpath.ops.buckets import buckets_for
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.telemetry.log import logger
from sglang_vl_fastpath.towers import coverage, upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.plan import Captured, kept_on, plan_for


def after_loading(site: Site, model: Any, *args: object, **kwargs: object) -> None:
    site.original(model, *args, **kwargs)
    tower = getattr(model, "visual", None)
    if tower is not None:
        if reason := _why_no_media(model):
            site.patch.disable(reason, fatal=False)
        else:
            capture(site.patch, tower, graphs.SIZES)


@torch.inference_mode(False)  # the buffers are written later, in whichever mode a call then has
@torch.no_grad()
def capture(patch: AppliedPatch, tower: upstream.Tower, sizes: Sequence[int]) -> None:
    """Give the tower graphs for these numbers of patches, or say why it has none."""
    name = type(tower).__module__.rpartition(".")[2]
    is_ours = name in TOWERS and type(tower).__name__ == TOWERS[name].tower_class
    layout = is_ours and patch.sibling(f"{name}_layout")
    if not layout:
        patch.disable(f"no layout patch serves {type(tower).__name__}", fatal=False)
        return
    kept = kept_on(tower)
    kept.captured = kept.plan = None
    plan = plan_for(tower, layout)
    kept.plan = None  # the next one finds the graphs
    if plan.conditions.helpers.graph is None:  # SGLang's settings select `exact`
        return
    if plan.flow is None or coverage.why_not_a_graph(plan.flow):
        kept.why_no_graphs = str(coverage.why_not_a_graph(plan.flow) if plan.flow else plan.reason)
        patch.disable(kept.why_no_graphs, fatal=False)
    elif isinstance(made := _checked_graphs(plan.flow, sizes), str):
        torch.cuda.empty_cache()
        kept.why_no_graphs = made
        patch.disable(made, fatal=True)
    else:
        kept.captured = Captured(made, plan.structure.modules, plan.structure.methods, plan.weights)
        plan_for(tower, layout)  # now, and not in the first request


def _why_no_media(model: Any) -> str | None:
    if not getattr(getattr(model, "pp_group", None), "is_first_rank", True):
        return "only the first pipeline stage runs the tower"
    settings = load(upstream.Context).get_disagg()
    keeps_single_images = getattr(settings, "enable_adaptive_dispatch_to_encoder", False)
    if getattr(getattr(model, "config", None), "language_only", False) and not keeps_single_images:
        return "an encoder server runs the tower"
    if settings.disaggregation_mode == "decode":
        return "the prefill server runs the tower"
    return None


def _checked_graphs(flow: PatchedFlow, sizes: Sequence[int]) -> graphs.TowerGraphs | str:
    """The graphs, or what went wrong. They are only a shortcut, so the server can start without them."""
    start, free = time.perf_counter(), _free_bytes(flow.device)
    wanted = buckets_for(sizes, flow.style, coverage.has_cheap_empty_frames(flow.tower))
    try:
        made = graphs.TowerGraphs(flow, wanted, flow.tower.patch_embed.proj.weight[0].numel())
        if problem := (check := GraphCheck(made)).mismatch():
            return f"{problem}. Please report this"
        if check.is_blind():
            logger.warning("with these weights the check of the tower graphs proves little. Run `verify`.")
    except Exception as error:
        logger.debug("the capture failed", exc_info=True)
        return f"its graphs could not be captured: {error!r}"
    logger.info(
        "captured and checked %d tower graphs for up to %d patches in %.1f s. They hold %d MiB",
        len(wanted),
        wanted[-1].patches,
        time.perf_counter() - start,
        max(free - _free_bytes(flow.device), 0) >> 20,
    )
    return made


def _free_bytes(device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # what the eager calls used goes back, for the KV pool
    return torch.cuda.mem_get_info(device)[0]
