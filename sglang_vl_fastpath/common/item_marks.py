"""What the processor writes into an item for our own code in the scheduler."""

from typing import NamedTuple

from sglang_vl_fastpath.common import upstream
from sglang_vl_fastpath.ops import byte_tables

# In a scheduler's word that it is ready, and in the launcher's notes
TAKES_BYTES = "fastpath_takes_bytes"
TERMS = "fastpath_early_prefill_terms"

# In an item's data
KEEP = "fastpath_keep"  # its embedding is worth keeping. The value stands for the request's salt
SALT = "fastpath_salt"  # a digest of the request's salt, if SGLang's request has no field for it
STEP = "fastpath_step"  # it is one time step of a list of frames: its number, and how many there are
WHOLE_ROWS = "fastpath_whole_rows"  # it is only the start of a video, whose embedding has so many rows
EARLY = "fastpath_early"  # it is the first of an early request
PREFILLED = "fastpath_prefilled"  # it is the first of a request whose early requests computed this range


class EarlyPrefillTerms(NamedTuple):
    """What the HTTP process must know of a scheduler before it sends an early request."""

    why_not: str | None
    page_size: int = 1
    most_requests: int = 1  # with more on the server, an early request would have to wait


def table_of(item: upstream.Item) -> bytes | None:
    """None unless the item's feature is our bytes. A client's preprocessed input may hold any key."""
    return item.model_specific_data.get(byte_tables.KEY) if item.format.name == "NORMAL" else None


def keeper_of(item: upstream.Item) -> str | None:
    """For whom the item's embedding may be kept, and looked up."""
    return item.model_specific_data.get(KEEP) if item.format.name == "NORMAL" else None


def salt_of(item: upstream.Item) -> str | None:
    return item.model_specific_data.get(SALT) if item.format.name == "NORMAL" else None


def is_only_a_start(item: upstream.Item) -> bool:
    """Whether the item is a video's first time steps. It has the identity of the whole video."""
    return item.format.name == "NORMAL" and WHOLE_ROWS in item.model_specific_data


def whole_rows(item: upstream.Item) -> int:
    """The number of rows in the embedding of all that the item's identity stands for."""
    if is_only_a_start(item):
        return item.model_specific_data[WHOLE_ROWS]
    return sum(last + 1 - first for first, last in item.offsets or ())


def steps_in_its_list(item: upstream.Item) -> int:
    """The number of items that share this one's list of frames, or 1."""
    return item.model_specific_data.get(STEP, (0, 1))[1] if item.format.name == "NORMAL" else 1
