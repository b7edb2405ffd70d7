"""Stock stamps a frame with its number over the clip's average rate, which is wrong if the rate varies."""

from collections.abc import Mapping, Sequence
from typing import Any

from sglang_vl_fastpath.media import in_order
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import has_packets
from sglang_vl_fastpath.patches.fixes.call import Call

_TOLERANCE = 0.05  # seconds: half a step of the finest stamp. Containers round a steady rate by less


def of(call: Call, reader: upstream.Reader) -> list[float] | None:
    """The time of each frame, unless stock's will do."""
    if call.is_for("Qwen2VLProcessor", "Qwen2_5_VLProcessor") or not call.patch.cares_about("frame_times"):
        return None  # their prompts state no times
    if not reader.avg_fps or not has_packets(call.patch.sibling("frame_times")):
        return None
    shown = in_order.known_times(reader._source)
    times, rate = [round(time - shown[0], 6) for time in shown], reader.avg_fps
    is_steady = all(abs(time - number / rate) <= _TOLERANCE for number, time in enumerate(times))
    return None if is_steady or len(times) != len(reader) or not call.patch.corrects("frame_times") else times


def stamped(metadata: Any, times: Sequence[float] | None) -> Mapping[str, Any]:
    """transformers divides the frames' numbers by the rate, so at a rate of one they are seconds."""
    if times is None:
        return metadata
    return metadata | {"fps": 1.0, "frames_indices": [times[number] for number in metadata["frames_indices"]]}
