"""Runs the package on edited copies of SGLang, each in a fork. `test_upgrades.py` starts this as a program.

Its input is a JSON list of [family, edits], where an edit is [file, old text, new text].
"""

import contextlib
import importlib.util
import io
import json
import logging
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision  # noqa: F401 (each fork would load these again)
import transformers.processing_utils  # noqa: F401

INSTALLED = Path(importlib.util.find_spec("sglang").origin).parent


def edited(folder, edits):
    subprocess.run(["cp", "-rs", INSTALLED, folder], check=True)
    for name, old, new in edits:
        text = (file := Path(folder, "sglang/srt", name)).read_text()
        assert old in text, (name, old)
        file.unlink()  # it is a link to the installed one
        file.write_text(text.replace(old, new))


def results(family, setting):
    from sglang.srt.managers import mm_schedule

    from sglang_vl_fastpath.testing import parts, path
    from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture
    from support.faults import process, serving

    # The second image is too small to be kept, and so travels as a copy.
    media, found = (
        ([encode_image(picture(200, 150)), encode_image(picture(60, 60))], [gif_clip(112, 84, 22)]),
        [],
    )
    with serving(family, setting) as processor, torch.no_grad():
        model, prompt = path.build_model(processor), processor.family.prompt(2, 1)
        for fields in ({}, {}, {"images_config": {"upside_down": True}}):
            mm_schedule.init_mm_embedding_cache(0)
            ids, inputs = path.deliver(processor, process(processor, prompt, *media, **fields))
            rows = torch.cat(
                [path.embed(model, (ids, inputs, at, at + 200)) for at in range(0, len(ids), 200)]
            )
            found.append(
                [ids, inputs.mrope_positions, rows, [item.model_specific_data for item in inputs.mm_items]]
            )
        return found, sorted(parts.used())


def verdict(family, edits):
    with tempfile.TemporaryDirectory() as folder:
        edited(folder, edits)
        sys.path.insert(0, folder)
        from sglang_vl_fastpath.telemetry.log import logger
        from sglang_vl_fastpath.testing import parts
        from sglang_vl_fastpath.testing.compare import assert_identical

        parts.prepare_imports()
        parts.start_ranks()
        logger.addHandler(logging.StreamHandler(log := io.StringIO()))
        stock, _ = results(family, "off")
        ours, used = results(family, "exact,-skip_frames")  # which would log that a GIF is not its codec
        difference = None
        try:
            assert_identical(ours, stock)
        except AssertionError as error:
            difference = str(error)
        assert sys.modules["sglang"].__file__.startswith(folder)
        shutil.rmtree(parts.scratch())
        return {"difference": difference, "used": used, "log": log.getvalue()}


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    with (
        contextlib.redirect_stdout(sys.stderr),
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        verdicts = pool.starmap(verdict, json.load(sys.stdin), chunksize=1)
    print(json.dumps(verdicts))
