"""Runs when a process has started, and knows the model that it serves."""

import os
from functools import partial

from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.engine import Status
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.log import logger
from sglang_vl_fastpath.patcher.settings import mode_of, refusal, wants_strict
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.determinism import why_exact
from sglang_vl_fastpath.patches.engines import VERSION
from sglang_vl_fastpath.patches.engines import patching as _engine
from sglang_vl_fastpath.patches.families import tower_of
from sglang_vl_fastpath.patches.fixes.records import FIX_PATCHES
from sglang_vl_fastpath.patches.frontend.records import FRONTEND_PATCHES
from sglang_vl_fastpath.patches.reporting import figures  # noqa: F401 (declared before the metrics start)
from sglang_vl_fastpath.patches.scheduler import encode_once, frame_slices

_RUST = "SGLANG_RUST_SERVER is set, so SGLang's Python HTTP process does not run"


def _started(role: str, site: Site, self: upstream.Server, *args: object, **kwargs: object) -> None:
    site.original(self, *args, **kwargs)
    try:
        _report(role, self.model_config.hf_config.model_type, getattr(self, "rust_server", None) is not None)
    except Exception as error:
        if wants_strict(_engine.setting):
            raise
        logger.warning("this process may lack its summary and its metrics: %r. Please report this.", error)


http, scheduler, encoder = (partial(_started, role) for role in ("http", "scheduler", "encoder"))


def _report(role: str, model_type: str, hosts_rust_server: bool) -> None:
    family = tower_of(model_type)
    is_covered = family is not None
    if role == "scheduler" and is_covered and (patch := _engine.applied("encode_once")):
        encode_once.may_engage(patch)  # so that it says now, and not at the first long prompt, if it cannot
    if (
        role == "scheduler"
        and family
        and (patch := _engine.applied("frame_slices"))
        and (why := frame_slices.why_not(patch, family))
    ):
        patch.stand_by(why)
    everything = _for_model(_engine.status(with_internal=True), model_type)
    rows = [row for row in everything if not _engine.record(row.name).is_internal]
    bypassed = _bypassed_by_rust(rows) if hosts_rust_server else {}
    # Each process also reads ahead for the others, which may start late or fail without an exit code.
    if wants_strict(_engine.setting) and is_covered:
        ahead = _for_model(_engine.forecast(with_internal=True), model_type)
        if anywhere := _lost(ahead) | _lost(everything) | bypassed:
            raise RuntimeError(refusal(anywhere))
    if bypassed:
        logger.warning("do not count on %s: %s.", ", ".join(bypassed), _RUST)
    lost = _lost(everything, counts_idle=True) | bypassed
    applied = [row.name for row in rows if row.state == "applied" and row.name not in lost]
    logger.info(
        "%s; %s; version %s; setting %s",
        f"patched {', '.join(applied)}" if applied else "nothing is patched",
        f"the {role} process of {model_type}{'' if is_covered else ', which we do not cover'}",
        VERSION,
        _engine.setting or "on",
    )
    if (
        "PROMETHEUS_MULTIPROC_DIR" in os.environ
        and load(upstream.Observing).get_observability().enable_metrics
    ):
        _start_metrics(role, rows, lost)


def _for_model(rows: list[Status], model_type: str) -> list[Status]:
    found: dict[str, Status] = {}
    for row in rows:
        record = _engine.record(row.name)
        has_its_needs = (
            not record.needs or found.keys() & record.needs
        )  # they may be on for another model alone
        if row.state != "off" and record.models.include(model_type) and has_its_needs:
            found[row.name] = row
    return list(found.values())


def _lost(rows: list[Status], counts_idle: bool = False) -> dict[str, str]:
    """The user's patches that are skipped, or in place and bypassed, each with the reason."""
    lost: dict[str, str] = {}
    names = {row.name for row in rows}
    for row in rows:  # each comes after those that it needs
        patch, record = _engine.applied(row.name), _engine.record(row.name)
        record = record._replace(needs=tuple(name for name in record.needs if name in names))
        if row.state == "skipped":
            lost[row.name] = row.reason
        elif patch and (reason := patch.unused or patch.foreign_hook() or (counts_idle and patch.idle)):
            lost[row.name] = reason
        elif reason := _engine.why_stranded(record, lost):
            lost[row.name] = reason.removesuffix(", which was skipped")
    return {name: reason for name, reason in lost.items() if not _engine.record(name).is_internal}


def _bypassed_by_rust(rows: list[Status]) -> dict[str, str]:
    names = {"byte_pixels", *(patch.name for patch in (*FRONTEND_PATCHES, *FIX_PATCHES))}
    return {row.name: _RUST for row in rows if row.name in names}


def _start_metrics(role: str, rows: list[Status], lost: dict[str, str]) -> None:
    is_first = not metrics.is_started  # a process may start several engines in turn
    metrics.start()
    mode = mode_of(_engine.setting)
    mode = "exact" if mode == "on" and why_exact() else mode
    metrics.INFO.set(1, VERSION, mode, role)
    for row in rows:
        if row.state != "pending" or row.name in lost:  # another process runs a pending one
            patch = _engine.applied(row.name)
            metrics.APPLIED.set(row.name not in lost, row.name)
            metrics.FAST_CALLS.add(row.calls * is_first, row.name)
            metrics.STOCK_CALLS.add(patch.left_to_stock.total() * is_first if patch else 0, row.name)
