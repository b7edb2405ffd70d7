"""Runs when a process has started, and knows the model that it serves."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sglang_vl_fastpath.catalog import PATCHES, coverage
from sglang_vl_fastpath.catalog.engines import VERSION
from sglang_vl_fastpath.catalog.engines import patching as _engine
from sglang_vl_fastpath.common import describing, upstream
from sglang_vl_fastpath.common.determinism import why_exact
from sglang_vl_fastpath.common.families import is_our_model
from sglang_vl_fastpath.common.model import ELSEWHERE, Model
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.engine import Status
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.settings import FIXES, parse, refusal, wants_strict
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import metrics as processor_metrics
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.scheduler.embedding import cache as embedding_cache
from sglang_vl_fastpath.scheduler.embedding import ranks, tower_work
from sglang_vl_fastpath.telemetry import metrics
from sglang_vl_fastpath.telemetry.log import logger

_REFUSAL = "refusal"  # the file in which a worker tells its launcher why it would not start
_POLL_SECONDS = 0.5
_RUST = "SGLANG_RUST_SERVER is set, so SGLang's Python HTTP process does not run"
_GRPC = "under --smg-grpc-mode the gateway prepares the media, and sends ready pixels to the scheduler"


def _started(role: str, site: Site, self: upstream.Server, *args: object, **kwargs: object) -> None:
    site.original(self, *args, **kwargs)
    try:
        model = describing.describe(self.model_config, _processor_of(self))
        _report(role, model, _why_no_http_process(self))
        if metrics.is_started and coverage.is_covered(model):
            _start_counting(self.model_config) if role == "scheduler" else _start_preparing()
    except Exception as error:
        if wants_strict(_engine.setting):
            if note := children.notes().get(_REFUSAL):
                Path(str(note)).write_text(str(error))
            raise
        logger.warning("this process may lack its summary and its metrics: %r. Please report this.", error)


http, scheduler, encoder = (partial(_started, role) for role in ("http", "scheduler", "encoder"))


def _why_no_http_process(server: object) -> str | None:
    if getattr(server, "rust_server", None) is not None:
        return _RUST
    context = load(upstream.Context)
    is_behind_the_gateway = getattr(context.get_serving(), "smg_grpc_mode", False)  # SGLang 0.5 has it
    return _GRPC if is_behind_the_gateway and not context.get_disagg().encoder_only else None


def _start_counting(model_config: object) -> None:
    tower_work.start_counting(model_config)
    if _engine.in_force("embedding_cache"):
        embedding_cache.store().report()


def _start_preparing() -> None:
    processor_metrics.start_series()
    for cache in lifetime.caches:  # a worker's share of the budget counts before its first request
        lifetime.report(cache)


def _processor_of(server: Any) -> object:
    """Each kind of process keeps it under a name of its own."""
    known = vars(server)
    return known.get("mm_processor") or known.get("_mm_processor") or known.get("preprocessor")


def launcher(site: Site, server_args: Any, *args: object, **kwargs: object) -> object:
    """If a tokenizer worker fails to start, SGLang stops the others and returns as if all were well."""
    if not wants_strict(_engine.setting) or (server_args.tokenizer_worker_num or 1) == 1:
        return site.original(server_args, *args, **kwargs)
    with tempfile.NamedTemporaryFile("r", prefix="sglang_vl_fastpath-") as note:
        children.notes()[_REFUSAL] = note.name
        try:
            result = site.original(server_args, *args, **kwargs)
        finally:
            del children.notes()[_REFUSAL]
        if refused := note.read():
            raise SystemExit(refused)
    return result


def encoder_launcher(site: Site, server_args: Any, *args: object, **kwargs: object) -> object:
    """If a data-parallel worker fails to start, SGLang's HTTP process stays up without it."""
    if not wants_strict(_engine.setting):
        return site.original(server_args, *args, **kwargs)
    with tempfile.NamedTemporaryFile("r", prefix="sglang_vl_fastpath-") as note:
        children.notes()[_REFUSAL] = note.name
        threading.Thread(target=_end_on_a_refusal, args=[Path(note.name)], daemon=True).start()
        return site.original(server_args, *args, **kwargs)


def _end_on_a_refusal(note: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # the server has stopped
        while not (refused := note.read_text()):
            time.sleep(_POLL_SECONDS)
        print(refused, file=sys.stderr, flush=True)
        note.unlink()
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)


def _report(role: str, model: Model, why_no_http: str | None) -> None:
    if role == "scheduler" and is_our_model(model.classes):
        # These say now, and not at their first use, if they cannot act. `strict` asks for `encode_once`,
        # without which a long video is slow, and not for a cache.
        for name, fatal in (("encode_once", True), ("embedding_cache", False)):
            if patch := _engine.applied(name):
                ranks.may_engage(patch, fatal=fatal)

    def rows(source: Sequence[Status], counts_idle: bool) -> coverage.Coverage:
        seen = [_as_seen(row, counts_idle, why_no_http) for row in source]
        return coverage.for_model(_engine, seen, model)

    # Each process also reads ahead for the others, which may start late or fail without an exit code.
    if wants_strict(_engine.setting) and coverage.is_covered(model):
        sources = _engine.forecast(with_internal=True), _engine.status(with_internal=True)
        found = (row for source in sources for row in rows(source, counts_idle=False).rows)
        if lost := {row.name: row.reason for row in found if row.state == "skipped"}:
            raise RuntimeError(refusal(lost))
    everything, foreign = rows(_engine.status(with_internal=True), counts_idle=True)
    if carrier := _engine.applied("encoder_requests"):  # whose own code cannot see the model
        carrier.idle = foreign.get("media_cache")
    if bypassed := [row.name for row in everything if row.reason == why_no_http]:
        logger.warning("do not count on %s: %s.", ", ".join(bypassed), why_no_http)
    own = [row for row in everything if role in _engine.record(row.name).roles or row.name in bypassed]
    _log(role, model, own, foreign)
    if unfixed := [row.name for row in own if row.kind == "fix" and row.state == "skipped"]:
        logger.warning(
            "where SGLang misreads media, answers will be stock's, since these fixes are not in force: %s.",
            ", ".join(unfixed),
        )
    if (
        "PROMETHEUS_MULTIPROC_DIR" in os.environ
        and load(upstream.Observing).get_observability().enable_metrics
    ):
        _start_metrics(role, own)


def _as_seen(row: Status, counts_idle: bool, why_no_http: str | None) -> Status:
    """A patch that is in place and bypassed counts as skipped."""
    patch, record = _engine.applied(row.name), _engine.record(row.name)
    if row.state in ("off", "skipped"):
        return row
    if why_no_http and "http" in record.roles and not record.is_internal and not row.name.endswith("_mrope"):
        return row._replace(state="skipped", reason=why_no_http)
    reason = patch and (patch.unused or patch.foreign_hook() or (counts_idle and patch.idle))
    return row._replace(state="skipped", reason=reason) if reason else row


def _log(role: str, model: Model, rows: Sequence[Status], foreign: dict[str, str]) -> None:
    by_reason = defaultdict(list)
    for row in rows:
        if row.name in foreign and not row.reason.startswith(ELSEWHERE):
            by_reason[row.reason].append(row.name)
    for reason, names in by_reason.items():
        logger.info("%s does not get %s: %s.", model.type, ", ".join(names), reason)
    applied = [row.name for row in rows if row.state == "applied"]
    scope = "" if coverage.is_covered(model) else ", whose tower and processor we do not cover"
    logger.info(
        "%s; %s; version %s; setting %s",
        f"patched {', '.join(applied)}" if applied else "nothing is patched",
        f"the {role} process of {model.type}{scope}",
        VERSION,
        _engine.setting or "on",
    )


def mode_in_force() -> str:
    """The mode, with the switches that give the server other fixes than that mode has."""
    names = [patch.name for patch in PATCHES]
    asked, switches = parse(_engine.setting, names)
    mode = "exact" if asked == "on" and why_exact() else asked
    has_fixes = switches.get(FIXES, asked == "on")
    words = {FIXES: has_fixes} if has_fixes != (mode == "on") else {}
    for name, is_on in sorted(switches.items()):
        if name != FIXES and _engine.record(name).kind == "fix" and is_on != has_fixes:
            words[name] = is_on
    return ",".join([mode, *(f"{'+' if is_on else '-'}{name}" for name, is_on in words.items())])


def _start_metrics(role: str, rows: Sequence[Status]) -> None:
    is_first = not metrics.is_started  # a process may start several engines in turn
    metrics.start()
    metrics.INFO.set(1, VERSION, mode_in_force(), role)
    for row in rows:
        if row.kind == "fix" and not row.reason.startswith(ELSEWHERE):
            metrics.FAULTS.add(0, row.name)
        if row.state in ("applied", "skipped"):  # another process runs a pending one
            patch = _engine.applied(row.name)
            metrics.APPLIED.set(row.state == "applied", row.name)
            metrics.FAST_CALLS.add(row.calls * is_first, row.name)
            metrics.STOCK_CALLS.add(patch.left_to_stock.total() * is_first if patch else 0, row.name)
