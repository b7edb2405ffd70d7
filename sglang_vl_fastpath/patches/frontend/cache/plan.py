"""What the cache's adapters tell each other about one request."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.cache.entries import Entry
from sglang_vl_fastpath.media.cache.sources import Source
from sglang_vl_fastpath.media.cache.visit import Visit
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream

KINDS = ("image", "video")


class Slot(NamedTuple):
    """One of the request's images or videos."""

    key: str
    source: Source
    is_new: bool  # this request prepares it, and it is the first in the request with this key


class Unfinished(NamedTuple):
    """One of SGLang's items, while it has no features."""

    item: upstream.Item
    twin: upstream.Item  # as the item was at the moment when stock would have hashed it
    keys: tuple[str, ...]
    from_the_card: Entry | None


@dataclass
class Loading:
    """Tells the loader's threads which of its two runs this is. Media goes by kind and object id."""

    sources: dict[tuple[str, int], Source] = field(default_factory=dict)
    to_decode: set[tuple[str, int]] | None = None  # None in the first run


@dataclass
class Plan:
    patch: AppliedPatch
    visit: Visit
    request: upstream.Request
    loading: Loading | None = None
    snapshots: dict[int, Any] = field(default_factory=dict)  # stock's, by the id of the request's object
    slots: dict[str, list[Slot]] = field(default_factory=dict)  # by kind; empty if stock prepares it all
    unfinished: list[Unfinished] = field(default_factory=list)

    @property
    def has_new_media(self) -> bool:
        return any(slot.is_new for slots in self.slots.values() for slot in slots)

    def may_keep(self, keys: tuple[str, ...]) -> bool:
        """A file may have changed between its digest and its last frame."""
        slots = (slot for slots in self.slots.values() for slot in slots)
        return all(slot.source.still_holds() for slot in slots if slot.is_new and slot.key in keys)

    def keep(self, entry: Entry) -> Entry:
        try:
            return self.visit.keep(entry)
        except OSError as error:
            self.patch.step_aside(f"shared memory cannot be written to ({error.strerror})")
            return entry

    def should_leave_the_card(self, keys: tuple[str, ...], size: int) -> bool:
        """A copy to the host takes time, and is worth it only for media that does come again."""
        return size <= self.visit.cache.store.budget and self.visit.cache.was_seen_before(keys)


def current() -> Plan | None:
    return job.current().plan


def in_force() -> Plan | None:
    """The plan, once the request's media has been looked up."""
    return plan if (plan := current()) and plan.slots else None
