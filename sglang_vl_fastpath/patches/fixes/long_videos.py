"""Stock's limit on decoded bytes counts a whole clip, since it holds the whole clip. A stream does not."""

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream

MOST_FRAMES = 2048  # the most that SGLang samples by default, for any of these models


def check_frames(patch: AppliedPatch, reader: upstream.LimitedReader, frames: int, decoders: int) -> bool:
    """Whether stock would refuse the clip. Raises ValueError if we do too."""
    try:
        reader._check_batch_size(frames)
    except ValueError:
        if frames > MOST_FRAMES or not patch.corrects("long_videos"):
            raise
        reader._check_batch_size(min(frames, decoders))  # each decoder holds one frame at its full size
        return True
    return False


def check_resized(size: int) -> None:
    """The resized frames are held all at once."""
    load(upstream.DecodingBudget).check_decoded_bytes(size)
