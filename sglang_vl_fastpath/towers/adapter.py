"""Stands in for the `forward` of every family's tower."""

from typing import Any

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.towers import coverage, kernels, upstream
from sglang_vl_fastpath.towers.plan import TowerPlan, flow_class, kept_on, plan_for


def built(site: Site, tower: upstream.Tower, *args: object, **kwargs: object) -> Any:
    """Compile kernels when the tower is built or moved, so that no request waits for them."""
    result = site.original(tower, *args, **kwargs)
    if type(tower) is site.owner and len(tower.blocks):
        if reason := coverage.bypassed_by_settings(tower):
            site.patch.disable(reason, fatal=True)
        kind = flow_class(site.patch.record.name)
        kernels.build(kind, tower, kernels.helpers_of(kind, site.patch))
        kept_on(tower).plan = None
    return result


def forward(site: Site, tower: upstream.Tower, x: torch.Tensor, grid_thw: object) -> torch.Tensor:
    if torch.compiler.is_compiling() or not site.patch.ready():
        return site.original(tower, x, grid_thw)
    if type(tower) is not site.owner:
        reason: str | None = f"{type(tower).__name__} is a subclass"
    elif (plan := plan_for(tower, site.patch)).flow is None:
        reason = plan.reason
    elif not (reason := plan.flow.uncovered_input(x, grid := plan.flow.rows(grid_thw))):
        site.patch.count_fast()
        for patch, outcome in plan.outcomes.items():
            if outcome:
                patch.count_fallback(outcome)
            else:
                patch.count_fast()
        graph_patch = plan.conditions.helpers.graph
        replayed = _replay(plan, graph_patch, x, grid) if graph_patch else None
        return plan.flow.run(x, grid) if replayed is None else replayed
    site.patch.count_fallback(str(reason))
    return site.original(tower, x, grid_thw)


def _replay(
    plan: TowerPlan, patch: AppliedPatch, x: torch.Tensor, grid: list[list[int]]
) -> torch.Tensor | None:
    graphs = plan.graphs
    if graphs is None:
        patch.count_fallback(str(plan.why_eager))
    elif torch.cuda.is_current_stream_capturing():
        patch.count_fallback("someone else is capturing a graph")
    elif x.shape[1] != graphs.pixel_width:
        patch.count_fallback("the pixels do not match the tower")
    elif (result := graphs.run(x, grid)) is None:
        patch.count_fallback("the call has more patches or frames than the largest graph")
    else:
        patch.count_fast()
        return result
    return None
