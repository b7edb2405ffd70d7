"""What the tests of the fixes share."""

import os
import re
import tempfile
from pathlib import Path

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import FAMILIES, family_named
from sglang_vl_fastpath.testing.samples import encode_image
from support import TestCase, outcome
from support.faults import serving

FIXES = {patch.name for patch in PATCHES if patch.kind == "fix"}
NEEDS = {"video_time": ("qwen_checks",), "long_videos": ("qwen_video_stream", "glm_video_stream")}


def png(image):
    return encode_image(image, "PNG")


def features(result):
    """Without the identities, which for Qwen3-VL's images also depend on the file's bytes."""
    return [(item["feature"], item["offsets"]) for item in result["items"]], result["positions"]


def makers():
    os.environ["FORCE_QWENVL_VIDEO_READER"] = "torchcodec"
    from qwen_vl_utils import vision_process

    return vision_process


def is_old_line():
    from sglang.srt.utils.video_decoder import VideoDecoderWrapper

    return not hasattr(VideoDecoderWrapper, "_check_batch_size")


class FixTestCase(TestCase):
    def stock(self, family, *request, options=None, **fields):
        with serving(family, "off", **options or {}) as processor:
            return outcome(processor.prepared, *request, **fields)

    def fixed(self, fix, family, *request, options=None, **fields):
        """The same on a miss, on a hit, and with no other stage than those that the fix needs."""
        results = []
        alone = ",".join(["off", *(f"+{name}" for name in (fix, *NEEDS.get(fix, ())))])
        for setting, times in ((f"exact,+{fix}", 2), (alone, 1)):
            with serving(family, setting, **options or {}) as processor:
                results += [processor.prepared(*request, **fields) for _ in range(times)]
                self.assertIn(fix, parts.used())
        assert_identical(results[1:], results[:2])
        return results[0]

    def makers_video(self, family, clip, **options):
        """Frames, metadata and the sampled rate, by qwen-vl-utils."""
        if isinstance(clip, bytes):
            file = Path(self.enterContext(tempfile.TemporaryDirectory()), "clip.mp4")
            file.write_bytes(clip)
        given = {"video": str(file) if isinstance(clip, bytes) else clip, **options}
        (frames, metadata), rate = makers().fetch_video(given, FAMILIES[family].patch_size, True, True)
        return frames, metadata, rate

    def grid_of(self, family, frames):
        side = FAMILIES[family].patch_size
        return [[len(frames) // 2, frames.shape[2] // side, frames.shape[3] // side]]

    def text_of(self, family, result):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(parts.checkpoint(family, False)).decode(result["input_ids"])

    def stamps_of(self, family, result):
        """The seconds that the prompt states."""
        stamp = r"<([\d.]+) seconds>" if family.startswith("qwen") else r"<\|end_of_image\|>([\d.]+)"
        return [float(one) for one in re.findall(stamp, self.text_of(family, result))]

    def numbers_of(self, family, result):
        """Of the frames of a `numbered_clip` that reach the model."""
        from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        [[steps, _, _]] = parts.grids(result)
        mean, std = (0.5, 0.5) if family == "qwen3_vl" else (OPENAI_CLIP_MEAN[0], OPENAI_CLIP_STD[0])
        values = (
            result["items"][0]["feature"].float().view(steps, -1, 3, 2, family_named(family).patch_size ** 2)
        )
        return ((values[:, :, 0].mean((1, 3)).flatten() * std + mean) * 219 / 2).round().int().tolist()
