"""`inspect` shows what stock and we give the tower, and goes on after a file that cannot be read."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from parameterized import parameterized
from PIL import Image

from sglang_vl_fastpath.commands.inspect import picture as pictures
from sglang_vl_fastpath.commands.inspect.__main__ import main
from sglang_vl_fastpath.processor.models.registry import family_for
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase, needs_sglang, run_python
from support.faults import serving
from support.fixes import is_old_line


@needs_sglang
@pytest.mark.slow
class TestInspect(TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "more").mkdir()
        turned = Image.Exif()
        turned[274] = 6
        page = Image.new("RGBA", (320, 256))
        page.paste("black", (40, 40, 200, 60))
        files = {
            "page.png": encode_image(page, "PNG"),
            "photo.jpg": encode_image(picture(320, 256), exif=turned),
            "more/photo.jpg": encode_image(picture(320, 256)),
            "clip.mp4": mp4_clip(96, 64, 4, 2),
            "scan.tif": encode_image(
                picture(340, 340), "TIFF", save_all=True, append_images=[picture(340, 400)]
            ),
            "one frame.mp4": mp4_clip(96, 64, 1, 2),
            "notes.txt": b"No picture at all. " * 200,
            "empty.jpg": b"",
            ".hidden": b"?",
        }
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def inspect(self, family, *names, flags=(), **arguments):
        paths = [str(self.folder / name) for name in names]
        arguments = {"paths": paths, "save": None, "json": False, "options": {}} | arguments
        parts.prepare_imports()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            code = main(
                "on", arguments, ["--model-path", str(parts.checkpoint(family, weights=False)), *flags]
            )
        return code, printed.getvalue()

    def test_the_command_on_a_folder(self):
        views = self.folder / "views"
        model = str(parts.checkpoint("qwen3_vl", weights=False))
        arguments = ["inspect", str(self.folder), "--model-path", model, "--json", "--save", str(views)]
        done = run_python("-m", "sglang_vl_fastpath", *arguments)
        self.assertEqual(done.returncode, 0, done.stderr)
        found = json.loads(done.stdout)
        files = {str(Path(file["path"]).relative_to(self.folder)): file for file in found["files"]}
        changed = {name for name, file in files.items() if file["changed"]}
        parts.prepare_imports()
        left_on_its_side = {"photo.jpg"} if is_old_line() else set()
        self.assertEqual(changed, {"page.png", "clip.mp4", "scan.tif", "one frame.mp4", *left_on_its_side})
        self.assertEqual(
            [found["summary"][name] for name in ("files", "unreadable", "changed")], [8, 2, len(changed)]
        )
        self.assertIn("one frame", files["one frame.mp4"]["stock"]["error"])
        self.assertEqual(
            [len(files["scan.tif"][side]["media_details"]) for side in ("stock", "ours")], [1, 2]
        )
        [photo] = files["photo.jpg"]["ours"]["media_details"]
        self.assertEqual((photo["source_width"], photo["source_height"]), (256, 320))
        self.assertEqual(len(list(views.glob("*.png"))), 6)

        with serving("qwen3_vl", "off") as stock:  # the command's stock side is what SGLang itself makes
            [[_, rows, columns]] = parts.grids(stock.prepared([], [(self.folder / "clip.mp4").read_bytes()]))
        [clip] = files["clip.mp4"]["stock"]["media_details"]
        self.assertEqual((clip["height"], clip["width"]), (16 * rows, 16 * columns))

        with Image.open(views / "page.png.png") as both:
            stock, ours = np.array_split(np.asarray(both.convert("L"))[40:280], 2, axis=1)
        self.assertGreater((stock == 0).mean(), 0.8)
        self.assertGreater((ours == 255).mean(), 0.8)

    def test_the_text_with_options_and_flags(self):
        flags = ["--mm-process-config", '{"video": {"max_frames": 2, "min_frames": 2}}']
        options = {"resized_height": 100, "resized_width": 200}
        code, text = self.inspect(
            "qwen2_5_vl", "page.png", "clip.mp4", "absent.png", flags=flags, options=options
        )
        self.assertEqual(code, 0)
        self.assertRegex(
            text, r"page.png: image of 320x256, changed\n +stock +308x252, 99 tokens\n +ours +196x112, 28 t"
        )
        self.assertIn("2 frames at 0.00 1.50 s", text)
        self.assertIn("clear_background: Stock turns text", text)
        self.assertIn("absent.png: cannot be read. No such file", text)
        self.assertIn("rotary_angles also changes", text)
        self.assertIn("The fixes change 2 of 3 file(s), and 1 cannot be read.", text)

    def test_nothing_can_be_read(self):
        self.assertEqual(self.inspect("glm4v", "notes.txt", "empty.jpg")[0], 1)

    @parameterized.expand(TOWERS)
    def test_a_picture_is_the_very_patches(self, family):
        image = picture(448, 224)  # which no family resizes
        with serving(family, "off") as processor:
            [item] = processor.prepared([encode_image(image, "PNG")])["items"]
            config = family_for(processor.config.hf_config, processor.sglang._processor).processor_config(
                "image", {}
            )
        drawn = next(pictures.frames_of(item["feature"].float(), (224, 448), config))
        self.assertLessEqual(np.abs(np.asarray(drawn, int) - np.asarray(image)).max(), 1)
