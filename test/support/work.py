"""Counts the work that a request's media costs in this process."""

import contextlib
from collections import Counter
from unittest import mock


@contextlib.contextmanager
def counting_work():
    from PIL import Image
    from sglang.srt.managers import mm_schedule, mm_utils
    from sglang.srt.utils.video_decoder import VideoDecoderWrapper
    from transformers import PreTrainedTokenizerBase

    from sglang_vl_fastpath.processor.cache import store

    counts = Counter()

    def spy(stack, owner, name, label, amount=lambda *args, **kwargs: 1):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[label] += amount(*args, **kwargs)
            return original(*args, **kwargs)

        stack.enter_context(mock.patch.object(owner, name, counted))

    with contextlib.ExitStack() as stack:
        spy(stack, Image, "open", "images decoded")
        spy(stack, VideoDecoderWrapper, "__init__", "videos opened")
        spy(
            stack,
            mm_schedule.MultimodalDataItem,
            "set_pad_value",
            "hashes",
            lambda item: item.pad_value is None,
        )
        spy(stack, store, "_write", "features kept", lambda path, data: not path.suffix)
        spy(stack, mm_utils.ShmPointerMMData, "__init__", "features copied to be sent")
        for name in ("__call__", "encode"):
            spy(
                stack,
                PreTrainedTokenizerBase,
                name,
                "characters",
                lambda _, text, **kwargs: len("".join(text)),
            )
        yield counts


@contextlib.contextmanager
def counting_decodes():
    """Yields a spy on the decoding of images and of listed frames."""
    from sglang_vl_fastpath.processor.image import decode

    with mock.patch.object(decode, "decode_image", wraps=decode.decode_image) as spy:
        yield spy
