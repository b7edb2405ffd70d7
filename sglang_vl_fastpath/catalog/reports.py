"""Hooks that run once a process knows its model. They change no behaviour, so no setting lists them."""

from sglang_vl_fastpath.common.naming import MANAGER, adapter, protocols_of
from sglang_vl_fastpath.patcher.records import Models, Patch, module_of

_LAUNCH = "sglang.srt.entrypoints.http_server:launch_server"
_LAUNCH_AN_ENCODER = "sglang.srt.disaggregation.encoder.http_server:launch_server"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"


def _hook(role: str, server: str) -> Patch:
    return Patch(
        f"the {role} process's report",
        "exact",
        Models("all"),
        why="SGLang tells a plugin neither which model a process serves, nor when it has started.",
        retire_when="stock has a plugin hook for that",
        module=module_of(server),
        wraps={f"{server}.__init__": adapter(f"catalog.summary:{role}")},
        reads=protocols_of("common", f"Server@{server}", "Observing", "Architectures", "Language"),
        only_observes=True,
        is_vital=role != "encoder",  # which few servers have
    )


REPORTS = (
    _hook("http", f"{MANAGER}:TokenizerManager"),
    _hook("scheduler", _SCHEDULER),
    _hook("encoder", "sglang.srt.disaggregation.encoder.server:MMEncoder"),
    _hook("launcher", _LAUNCH)._replace(wraps={_LAUNCH: adapter("catalog.summary:launcher")}, reads=()),
    _hook("encoder's launcher", _LAUNCH_AN_ENCODER)._replace(
        wraps={_LAUNCH_AN_ENCODER: adapter("catalog.summary:encoder_launcher")}, reads=(), is_vital=False
    ),
    Patch(
        "the count of saved time",
        "exact",
        Models("all"),
        why="SGLang may refuse a request after its media has been prepared.",
        retire_when="media_cache has gone",
        module=MANAGER,
        wraps={f"{MANAGER}:TokenizerManager._tokenize_one_request": adapter("processor.figures:validated")},
        reads=protocols_of("processor", "Validating"),
        only_observes=True,
    ),
    Patch(
        "the count of the tower's work",
        "exact",
        Models("all"),
        why="SGLang has no metric of what its tower encodes.",
        retire_when="stock counts encoded patches, and those that it encodes again",
        module=module_of(_SCHEDULER),
        wraps={
            "sglang.srt.managers.mm_schedule:_move_items_to_device": adapter("scheduler.counting:moving"),
        },
        reads=protocols_of("scheduler", "Schedule", "Item", "CacheSize"),
        only_observes=True,
    ),
)
