"""Prometheus metrics that do nothing, and import nothing, until `start` is called."""

from typing import Any

_PREFIX = "sglang_vl_fastpath_"
_declared: list["Metric"] = []
is_started = False


class Metric:
    """`kind` names a class of prometheus_client. A label's values must be few, and never a request's."""

    def __init__(self, kind: str, name: str, meaning: str, *labels: str, **options: object) -> None:
        self._kind, self._arguments, self._options = kind, (_PREFIX + name, meaning, labels), options
        self._real: Any = None
        _declared.append(self)

    def add(self, amount: float = 1, *labels: str) -> None:
        if is_started:
            self._series(labels).inc(amount)

    def set(self, value: float, *labels: str) -> None:
        if is_started:
            self._series(labels).set(value)

    def observe(self, value: float) -> None:
        if is_started:
            self._series(()).observe(value)

    def _series(self, labels: tuple[str, ...]) -> Any:
        return self._real.labels(*labels) if labels else self._real


def start() -> None:
    """In multiprocess mode each process writes to files of its own, which `/metrics` adds up."""
    global is_started
    import prometheus_client

    for metric in _declared:
        kind = getattr(prometheus_client, metric._kind)
        metric._real = metric._real or kind(*metric._arguments, registry=None, **metric._options)
    is_started = True


INFO = Metric(
    "Gauge", "info", "Processes that run the package.", "version", "mode", "role", multiprocess_mode="livesum"
)
APPLIED = Metric(
    "Gauge", "patch_applied", "0 if a process goes without this patch.", "patch", multiprocess_mode="livemin"
)
FAST_CALLS = Metric("Counter", "fast_calls", "Calls that a patch served.", "patch")
STOCK_CALLS = Metric("Counter", "stock_calls", "Calls that a patch left to SGLang's own code.", "patch")
FAULTS = Metric("Counter", "faults", "Times that a fix acted.", "fix")
