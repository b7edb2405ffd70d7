"""Seeded pictures and clips that compress and decode much as real ones do."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Smooth colour fields with a little grain."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 48 + 2, width // 48 + 2, 3), dtype=np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(smooth ^ rng.integers(0, 8, smooth.shape, dtype=np.uint8))


def screenshot(width: int, height: int, seed: int = 0) -> Image.Image:
    """Lines of text on white, beside a photo."""
    rng, page = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    for top in range(0, height, 18):
        line = rng.integers(ord("a"), ord("z"), width // 11, np.uint8).tobytes().decode()
        ImageDraw.Draw(page).text((20, top), line, "black", font_size=14)
    page.paste(picture(width // 3, height // 2, seed), (2 * width // 3, 0))
    return page


def encode_image(image: Image.Image, format: str = "JPEG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def gif_clip(width: int, height: int, frames: int, seed: int = 0) -> bytes:
    """A clip that Pillow alone can write."""
    first, *rest = (picture(width, height, seed + i) for i in range(frames))
    return encode_image(first, "GIF", save_all=True, append_images=rest, duration=250)


def mp4_clip(
    width: int, height: int, frames: int, fps: int = 30, seed: int = 0, variable_rate: bool = False
) -> bytes:
    """An H.264 clip that pans across a picture, with a key frame every two seconds. Needs PyAV."""
    import av

    scene = np.asarray(picture(2 * width, height, seed))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast", "g": str(2 * fps)})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for index in range(frames):
            left = abs((2 * index) % (2 * width) - width)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, left : left + width]), "rgb24")
            frame.pts = index + (index * index // 8 if variable_rate else 0)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def join_clips(*clips: bytes) -> bytes:
    """Clips from `mp4_clip` of one size and rate, one after the other, without encoding them again."""
    import av

    file, stream, offset = io.BytesIO(), None, 0
    with av.open(file, "w", format="mp4") as joined:
        for clip in clips:
            with av.open(io.BytesIO(clip)) as part:
                source = part.streams.video[0]
                stream = stream or joined.add_stream_from_template(source)
                for packet in (packet for packet in part.demux(source) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    joined.mux(packet)
                offset += source.duration
    return file.getvalue()


def data_url(data: bytes, kind: str = "image/jpeg") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
