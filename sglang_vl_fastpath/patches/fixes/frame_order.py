"""Stock seeks to each frame. With B-frames in MPEG-TS, MPEG-PS or AVI, it then finds another, or none."""

from sglang_vl_fastpath.media import in_order
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import has_packets
from sglang_vl_fastpath.patches.fixes.call import Call

_HINT = "Seeking fails for B-frames in this container. Send it as MP4, or start the server with +frame_order."


def correct(call: Call, reader: upstream.Reader) -> None:
    if not in_order.indexes_by_decoding_order(reader._source):
        return
    if not has_packets(call.patch.sibling("frame_order")) or not in_order.reorders(reader._source):
        return
    if not call.patch.corrects("frame_order"):
        call.hint = _HINT
        return
    reader._decoder = in_order.InOrder(reader._source, reader._decoder)
    reader._num_decode_threads, reader._tc_kwargs = 1, {"device": "cpu"}  # so that stock opens no other
