"""What the cache's steps tell each other about one request."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.cache.entries import Entry
from sglang_vl_fastpath.media.cache.sources import Source, identify
from sglang_vl_fastpath.media.cache.visit import Visit
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.grid_limit import check_total

KINDS = ("image", "video")
FEATURES = {"image": "pixel_values", "video": "pixel_values_videos"}
Name = tuple[str, int]  # of what the loader is given: its kind, and the object's id

# Tokenising this much takes about a millisecond. Each item's marks count for nothing.
_SHORT_TEXT, _MARKS = 1000, 100


class Slot(NamedTuple):
    """One of the request's images or videos."""

    key: str
    source: Source
    is_new: bool  # this request prepares it, and it is the first in the request with this key


class Read(NamedTuple):
    """What the loader's first run has made of an item."""

    source: Source
    tiny_image: object | None = None  # decoded at once, since it is not worth keeping


class Unfinished(NamedTuple):
    """One of SGLang's items, while it has no features."""

    item: upstream.Item
    twin: upstream.Item  # as the item was at the moment when stock would have hashed it
    keys: tuple[str, ...]
    from_the_card: Entry | None


@dataclass
class Loading:
    """Tells the loader's threads which of its two runs this is."""

    reads: dict[Name, Read] = field(default_factory=dict)
    to_decode: dict[Name, list[Slot]] | None = None  # None in the first run
    stand_in: torch.Tensor = field(default_factory=job.stand_in)
    # Equal bytes are held once, and a file is read once, however often the request names them.
    contents: dict[str | None, bytes] = field(default_factory=dict)  # by their digest
    _files: dict[str, Source] = field(default_factory=dict)

    def identify(self, content: bytes | str) -> Source:
        source = (isinstance(content, str) and self._files.get(content)) or identify(content)
        if source.digest and source.content is not None:
            source = source._replace(content=self.contents.setdefault(source.digest, source.content))
        return self._files.setdefault(content, source) if isinstance(content, str) else source

    def next_to_decode(self, name: Name) -> Slot | None:
        assert self.to_decode is not None
        try:
            return self.to_decode[name].pop()  # in one step, since several threads may ask for this name
        except LookupError:
            return None


@dataclass
class Plan:
    patch: AppliedPatch
    visit: Visit
    request: upstream.Request
    loading: Loading | None = None
    snapshots: dict[int, Any] = field(default_factory=dict)  # stock's, by the id of the request's object
    slots: dict[str, list[Slot]] = field(default_factory=dict)  # by kind; empty if stock prepares it all
    passing: set[str] = field(default_factory=set)  # the keys whose media is neither kept nor shared
    unfinished: list[Unfinished] = field(default_factory=list)

    @property
    def has_new_media(self) -> bool:
        return any(slot.is_new for slots in self.slots.values() for slot in slots)

    @property
    def has_little_to_do(self) -> bool:
        items = sum(map(len, self.slots.values()))
        return not self.has_new_media and self.visit.text_length <= _SHORT_TEXT + _MARKS * items

    def check_size(self) -> None:
        """Of the items that are known so far, before anything is allocated for each time they are named."""
        if self.patch.sibling("grid_limit"):
            keys, found = (slot.key for slots in self.slots.values() for slot in slots), self.visit.found
            check_total(sum(found[key].part(key).rows for key in keys if key in found))

    def keep(self, entry: Entry) -> Entry:
        try:
            return self.visit.keep(entry)
        except OSError as error:
            self.patch.step_aside(f"shared memory cannot be written to ({error.strerror})")
            return entry

    def should_leave_the_card(self, keys: tuple[str, ...], size: int) -> bool:
        """A copy to the host takes time, and is worth it only for media that does come again."""
        return size <= self.visit.cache.store.budget and self.visit.cache.was_seen_before(keys)


PLAN = job.Scoped[Plan | None]("fastpath_plan", None)


def in_force() -> Plan | None:
    """The plan, once the request's media has been looked up."""
    return plan if (plan := PLAN.get()) and plan.slots else None
