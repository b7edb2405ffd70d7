"""What serves a tower's calls. It is decided once, and again only when the tower or a setting has changed."""

import functools
import importlib
from typing import NamedTuple

import torch

from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.layers.graphs import TowerGraphs
from sglang_vl_fastpath.layers.watch import Methods, Structure, Weights
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.towers import coverage, kernels, upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import has_global_hooks

_ATTRIBUTE = "_sglang_vl_fastpath"


class Conditions(NamedTuple):
    """All that a plan depends on, beside the tower's modules and weights."""

    tower: upstream.Tower  # a shallow copy of it shares its attributes
    layout: AppliedPatch
    helpers: kernels.Helpers
    modes: tuple[bool, ...]


class Captured(NamedTuple):
    graphs: TowerGraphs
    modules: list[torch.nn.Module]
    methods: Methods
    weights: Weights


class Kept:
    """What lasts between a tower's calls. It lives on the tower, so that it goes when the tower does."""

    plan: "TowerPlan | None" = None
    captured: Captured | None = None
    why_no_graphs = "none were captured for this tower"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the tower has other weights, and starts afresh."""
        return Kept, ()


class TowerPlan:
    def __init__(self, conditions: Conditions, kept: Kept) -> None:
        tower, layout, helpers, _ = self.conditions = conditions
        kind = flow_class(layout.record.name)
        self.flow: PatchedFlow | None = None
        self.graphs: TowerGraphs | None = None
        self.reason = coverage.why_not_the_flow(kind, tower)
        self.outcomes = kernels.Outcomes()
        if self.reason is None:
            chosen, self.outcomes = kernels.choose(kind, tower, helpers)
            self.flow = kind(tower, chosen, layout.traits)
        self.structure = Structure(tower)
        # The graphs have their own rotary tables, and Qwen2-VL replaces its own as images grow.
        self.weights = Weights(
            module for module in self.structure.modules if module is not tower.rotary_pos_emb
        )
        self.why_eager = self._find_graphs(kept)

    def holds(self, conditions: Conditions) -> bool:
        return conditions == self.conditions and self.structure.is_unchanged() and self.weights.are_in_place()

    def _find_graphs(self, kept: Kept) -> str | None:
        patch = self.conditions.helpers.graph
        if not patch:
            return None
        old = kept.captured
        if old and not (old.modules == self.structure.modules and old.weights.are_in_place()):
            kept.captured = None  # for good, since no request may wait for a capture
            kept.why_no_graphs = "the tower's weights have moved since its graphs were captured"
            patch.disable(kept.why_no_graphs, fatal=False)
        if self.flow is None or kept.captured is None:
            return self.reason or kept.why_no_graphs
        if reason := coverage.why_not_a_graph(self.flow):
            return reason
        if not kept.captured.methods.are_unchanged():
            return "a method of one of the tower's layers is hooked"
        if kept.captured.graphs.flow.kernels != self.flow.kernels:
            return "its graphs were captured with other kernels"
        self.graphs = kept.captured.graphs
        return None


@functools.cache
def flow_class(layout_name: str) -> type[PatchedFlow]:
    return importlib.import_module(f"{__package__}.{layout_name.removesuffix('_layout')}").Flow


def kept_on(tower: upstream.Tower) -> Kept:
    return vars(tower).get(_ATTRIBUTE) or vars(tower).setdefault(_ATTRIBUTE, Kept())


def plan_for(tower: upstream.Tower, layout: AppliedPatch) -> TowerPlan:
    modes = (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
        has_global_hooks(),
        is_in_vit_graph_mode(tower),
    )
    conditions = Conditions(tower, layout, kernels.helpers_of(flow_class(layout.record.name), layout), modes)
    kept = kept_on(tower)
    plan = kept.plan
    if plan is None or not plan.holds(conditions):
        plan = kept.plan = TowerPlan(conditions, kept)
    return plan
