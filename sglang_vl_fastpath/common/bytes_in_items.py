"""What the sender and the receiver of `byte_pixels` agree on."""

from sglang_vl_fastpath.common import upstream
from sglang_vl_fastpath.ops import byte_tables

TAKES_BYTES = "fastpath_takes_bytes"  # in a scheduler's word that it is ready, and in the launcher's notes


def table_of(item: upstream.Item) -> bytes | None:
    """None unless the item's feature is our bytes. A client's preprocessed input may hold any key."""
    return item.model_specific_data.get(byte_tables.KEY) if item.format.name == "NORMAL" else None
