"""Hooks that run once a process knows its model. They change no behaviour, so no setting lists them."""

from sglang_vl_fastpath.common.naming import MANAGER, adapter, protocols_of
from sglang_vl_fastpath.patcher.records import Hook, Models, Patch, module_of

_LAUNCH = "sglang.srt.entrypoints.http_server:launch_server"
_LAUNCH_AN_ENCODER = "sglang.srt.disaggregation.encoder.http_server:launch_server"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"


def _report(role: str, target: str, function: str, *, is_vital: bool, reads: tuple[str, ...] = ()) -> Patch:
    return Patch(
        f"the {role} process's report",
        "exact",
        Models("all"),
        why="SGLang tells a plugin neither which model a process serves, nor when it has started.",
        retire_when="stock has a plugin hook for that",
        module=module_of(target),
        hook=Hook(
            wraps={target: adapter(f"catalog.summary:{function}")},
            reads=reads,
            only_observes=True,
            is_vital=is_vital,
        ),
    )


def _servers_report(role: str, server: str, *, is_vital: bool) -> Patch:
    reads = protocols_of("common", f"Server@{server}", "Observing", "Architectures", "Language")
    return _report(role, f"{server}.__init__", role, is_vital=is_vital, reads=reads)


REPORTS = (
    _servers_report("http", f"{MANAGER}:TokenizerManager", is_vital=True),
    _servers_report("scheduler", _SCHEDULER, is_vital=True),
    _report("launcher", _LAUNCH, "launcher", is_vital=True),
    # Few servers have an encoder, so a release in which it has moved must not stop the others.
    _servers_report("encoder", "sglang.srt.disaggregation.encoder.server:MMEncoder", is_vital=False),
    _report("encoder's launcher", _LAUNCH_AN_ENCODER, "encoder_launcher", is_vital=False),
    Patch(
        "the count of the tower's work",
        "exact",
        Models("all"),
        why="SGLang has no metric of what its tower encodes.",
        retire_when="stock counts encoded patches, and those that it encodes again",
        module=module_of(_SCHEDULER),
        hook=Hook(
            wraps={
                "sglang.srt.managers.mm_schedule:_move_items_to_device": adapter(
                    "scheduler.embedding.tower_work:count_moved_items"
                ),
            },
            reads=protocols_of("scheduler", "Schedule", "Item", "CacheSize"),
            only_observes=True,
        ),
    ),
)
