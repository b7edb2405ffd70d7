"""Stock rounds a thin video's short side down to nothing, and its resize then raises."""

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches.fixes import qwen3_video_size
from sglang_vl_fastpath.patches.fixes.call import CALL


def smart_resize(site: Site, height: int, width: int, *args: int, **limits: int) -> tuple[int, int]:
    size = site.original(height, width, *args, **limits)
    if min(size) or "factor" not in limits or (call := CALL.get()) is None or not call.media["video"]:
        return size
    # Under a limit of ours, stock may well have served the clip.
    is_limited = any(call.options["video"]) or qwen3_video_size.is_on(call)
    if (is_limited and not call.patch.sibling("thin_videos")) or call.patch.corrects("thin_videos"):
        return max(size[0], limits["factor"]), max(size[1], limits["factor"])
    if call.is_checked:
        raise ValueError(
            f"A video of {width}x{height} is too thin for max_pixels, unless the server has +thin_videos."
        )
    return size
