"""Hooks that run once a process knows its model. They change no behaviour, so no setting lists them."""

from sglang_vl_fastpath.patcher.records import Models, Patch, module_of
from sglang_vl_fastpath.patches.naming import MANAGER, adapter, protocols

_LAUNCH = "sglang.srt.entrypoints.http_server:launch_server"


def _hook(role: str, server: str) -> Patch:
    return Patch(
        f"the {role} process's report",
        "exact",
        Models("all"),
        why="SGLang tells a plugin neither which model a process serves, nor when it has started.",
        retire_when="stock has a plugin hook for that",
        module=module_of(server),
        wraps={f"{server}.__init__": adapter(f"reporting.summary:{role}")},
        reads=protocols(f"Server@{server}", "Observing", "Architectures", "Language"),
        only_observes=True,
        is_vital=role != "encoder",  # which few servers have
    )


REPORTS = (
    _hook("http", f"{MANAGER}:TokenizerManager"),
    _hook("scheduler", "sglang.srt.managers.scheduler:Scheduler"),
    _hook("encoder", "sglang.srt.disaggregation.encoder.server:MMEncoder"),
    _hook("launcher", _LAUNCH)._replace(wraps={_LAUNCH: adapter("reporting.summary:launcher")}, reads=()),
)
