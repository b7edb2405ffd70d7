"""Which patches a model gets: the one answer that the log, `strict`, the metrics and the commands give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sglang_vl_fastpath.common.families import PROCESSORS, tower_of
from sglang_vl_fastpath.common.model import ELSEWHERE, Model
from sglang_vl_fastpath.patcher.engine import Engine, Status
from sglang_vl_fastpath.patcher.records import Patch

_WORKING = ("applies", "applied", "pending")


class Coverage(NamedTuple):
    rows: list[Status]  # of the patches that a user knows
    foreign: dict[str, str]  # those that could not act for this model under any setting, with the reason


def is_covered(model: Model) -> bool:
    """Whether it gets more than the patches that serve any model."""
    return tower_of(model) is not None or any(model.processor == one.processor_class for one in PROCESSORS)


def roles_of_the_server(model: Model) -> set[str]:
    return {"encoder"} if model.on_an_encoder else {"http", "scheduler"}


def for_model(engine: Engine, rows: Sequence[Status], model: Model) -> Coverage:
    """`rows` include the internal patches, and are true for some model. The result's are for this one."""
    found: dict[str, Status] = {}
    foreign: dict[str, str] = {}
    carriers = _lost_carriers(engine, rows, model)
    for row in rows:  # each comes after those that it needs
        record = engine.record(row.name)
        if reason := _why_foreign(engine, record, model, foreign):
            foreign[row.name] = reason
            row = row._replace(state="off", reason=reason)
        elif row.state in _WORKING and row.name in carriers:
            row = _stranded(row, carriers[row.name], is_internal=True)
        elif row.state in _WORKING:
            for group in record.groups:
                own = [found[name] for name in group if name not in foreign]
                if not any(one.state in _WORKING for one in own):
                    row = _stranded(row, own[0], engine.record(own[0].name).is_internal)
        found[row.name] = row
    shown = [row for row in found.values() if not engine.record(row.name).is_internal]
    return Coverage(shown, {row.name: foreign[row.name] for row in shown if row.name in foreign})


def _lost_carriers(engine: Engine, rows: Sequence[Status], model: Model) -> dict[str, Status]:
    """For each patch that needs another only on this kind of server, that one's row if it is skipped."""
    needed = {"encoder_pipeline": model.on_an_encoder, "encoder_requests": model.has_encoders}
    needed |= dict.fromkeys(("batch_rows", "request_bodies"), not model.on_an_encoder)
    lost = (row for row in rows if needed.get(row.name) and row.state == "skipped")
    return {name: row for row in lost for name in engine.record(row.name).carries}


def _why_foreign(engine: Engine, record: Patch, model: Model, foreign: Mapping[str, str]) -> str | None:
    if reason := record.models.why_not(model):
        return reason
    for group in record.groups:
        if all(name in foreign for name in group):
            own = (foreign[name] for name in group if not foreign[name].startswith(ELSEWHERE))
            return next(own, f"{ELSEWHERE}{record.models}")
    if reason := next(
        (why for trait, why in record.hook.idle_with.items() if engine.has_trait(record, trait)), None
    ):
        return reason
    if roles_of_the_server(model).isdisjoint(record.roles):
        return "it has nothing to do on an encoder server"
    return None


def _stranded(row: Status, needed: Status, is_internal: bool) -> Status:
    """A user knows no internal patch, and gets its reason instead."""
    if is_internal:
        return row._replace(state=needed.state, reason=needed.reason)
    return row._replace(state=needed.state, reason=f"it needs {needed.name}, which is {needed.state}")
