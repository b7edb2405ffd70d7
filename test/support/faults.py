"""Media with the faults that people have reported, and a request's whole way into the model."""

import asyncio
import contextlib
import functools
import io
import json
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np

from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.samples import picture


def _h264(width, height, frames, format, first_pts=0, **options):
    file = io.BytesIO()
    scene = np.asarray(picture(2 * width, height))
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream("libx264", rate=10, options={"preset": "veryfast", **options})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(scene[:, index : index + width].copy(), "rgb24")
            frame.pts = first_pts + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@functools.cache
def clip_that_changes_resolution():
    return _h264(128, 96, 30, "mpegts", bf="0") + _h264(192, 128, 30, "mpegts", first_pts=30, bf="0")


@functools.cache
def intra_refresh_clip():
    return _h264(320, 240, 200, "mp4", **{"x264-params": "intra-refresh=1:keyint=30"})


@functools.cache
def numbered_clip(frames, format="mp4", b_frames=0, codec="libx264", ticks=None, skip=0):
    """Ten frames a second, or one at each of `ticks` tenths. A frame is one grey, which tells its number.

    The first `skip` packets are left out, as in a recording that starts anywhere.
    """
    file, packets = io.BytesIO(), []
    options = {"g": "20", "bf": str(b_frames), "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    options |= {"crf": "10", "x264-params": "b-adapt=0"} if codec == "libx264" else {"qmin": "1", "qmax": "2"}
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=10, options=options)
        stream.width, stream.height, stream.pix_fmt = 160, 120, "yuv420p"
        for number in range(frames):
            planes = np.full((180, 160), 128, np.uint8)
            planes[:120] = 16 + 2 * number
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts = ticks[number] if ticks else number
            packets += stream.encode(frame)
        container.mux([*packets, *stream.encode()][skip:])
    return file.getvalue()


@contextlib.contextmanager
def serving(family, setting, **options):
    parts.start_ranks()
    with parts.setting(setting), contextlib.closing(parts.Processor(family, **options)) as processor:
        yield processor


def edited_checkpoint(family, weights=False, **edits):
    """Each of `edits` names a JSON file, and gives the keys to set in it. A dict is merged."""
    folder = Path(tempfile.mkdtemp(dir=parts.scratch()))
    shutil.copytree(parts.checkpoint(family, weights), folder, dirs_exist_ok=True)
    for name, values in edits.items():
        settings = json.loads((file := folder / f"{name}.json").read_text())
        for key, value in values.items():
            settings[key] = settings[key] | value if isinstance(value, dict) else value
        file.write_text(json.dumps(settings))
    return folder


def process(processor, *request, **fields):
    return asyncio.run(asyncio.wait_for(processor.process(*request, **fields), 60))


def scheduler_for(processor):
    """A function that does with the processor's output what the scheduler does before the language model."""
    from sglang.srt.managers import mm_schedule

    model = path.build_model(processor)

    def embed(output):
        mm_schedule.init_mm_embedding_cache(0)
        if not output.mm_items:
            return None
        ids, inputs = path.deliver(processor, output)
        assert inputs.mrope_positions.shape == (3, len(ids))
        return path.embed(model, (ids, inputs, 0, len(ids)))

    return embed
