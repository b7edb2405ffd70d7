"""What the processor writes into an item for our own code in the scheduler."""

from sglang_vl_fastpath.common import upstream
from sglang_vl_fastpath.ops import byte_tables

TAKES_BYTES = "fastpath_takes_bytes"  # in a scheduler's word that it is ready, and in the launcher's notes
KEEP = "fastpath_keep"  # in an item whose embedding is worth keeping. Its value stands for the request's salt


def table_of(item: upstream.Item) -> bytes | None:
    """None unless the item's feature is our bytes. A client's preprocessed input may hold any key."""
    return item.model_specific_data.get(byte_tables.KEY) if item.format.name == "NORMAL" else None


def keeper_of(item: upstream.Item) -> str | None:
    """For whom the item's embedding may be kept, and looked up."""
    return item.model_specific_data.get(KEEP) if item.format.name == "NORMAL" else None
