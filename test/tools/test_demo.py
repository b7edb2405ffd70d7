import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import psutil
import pytest
from parameterized import parameterized

import demo
from demos import own_files
from sglang_vl_fastpath.commands.bench import client, folder
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture

DEMO = Path(__file__).parents[2] / "tools/demo.py"


def printed(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        try:
            return function(*arguments), text.getvalue()
        except SystemExit as stop:
            return stop.code, text.getvalue()


class DemoTestCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))

    def write(self, files):
        for name, data in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(data)


class TestBeforeABoot(DemoTestCase):
    @parameterized.expand(
        [
            ("a b", ["a", "b"], []),
            ("a --tp-size 2 b --model-path m", ["a", "b"], ["--tp-size", "2"]),
            ("--trust-remote-code a --dtype=half", ["a"], ["--trust-remote-code", "--dtype=half"]),
            ("--family glm4v --tp-size 2", [], ["--tp-size", "2"]),
        ]
    )
    def test_files_are_told_from_the_values_of_flags(self, line, paths, flags):
        args = demo.parse_arguments(line.split())
        self.assertEqual((list(map(str, args.paths)), args.flags), (paths, flags))

    @parameterized.expand(
        [("a --no-such 2", "the flag --no-such"), ("a --port 1", "ports"), ("--setting onn", "word 'onn'")]
    )
    def test_a_wrong_flag_is_named(self, line, cause):
        code, text = printed(demo.parse_arguments, line.split())
        self.assertEqual((code, cause in text), (2, True), text)

    def test_files_are_known_by_their_content_whatever_their_names(self):
        photo, clip = encode_image(picture(64, 48)), mp4_clip(64, 48, 15)
        self.write(
            {"no suffix": photo, "é.PNG": photo, "10:30.MOV": clip, "a.3gp": clip, ".hidden.jpg": photo}
        )
        found, text = printed(own_files.usable, [Path(), Path("é.PNG")])
        self.assertEqual(
            [(str(one.path), one.kind, one.width, one.seconds) for one in found],
            [
                ("10:30.MOV", "video", 64, 0.5),
                ("a.3gp", "video", 64, 0.5),
                ("no suffix", "image", 64, None),
                ("é.PNG", "image", 64, None),
            ],
        )
        self.assertEqual(text, "")

    def test_links_to_folders_are_followed_once(self):
        self.write({"a/one.jpg": encode_image(picture(8, 8)), "b/two.jpg": encode_image(picture(8, 8))})
        Path("a/more").symlink_to("../b")
        Path("b/back").symlink_to("../a")
        self.assertEqual(list(map(str, folder.files_below(Path("a")))), ["a/more/two.jpg", "a/one.jpg"])

    def test_a_file_that_would_fill_the_memory(self):
        self.write({"a.mp4": mp4_clip(64, 48, 4)})
        os.truncate("a.mp4", psutil.virtual_memory().total // 4)
        self.assertRegex(printed(own_files.usable, [Path("a.mp4")])[1], "^Skipped a.mp4: .*too much")

    def test_each_unusable_file_gets_one_line_and_no_server_starts(self):
        photo = encode_image(picture(64, 48))
        self.write({"cut.jpg": photo[:-200], "empty.png": b"", "notes.txt": b"hello", "cut.mp4": b"nothing"})
        Path("empty").mkdir()
        causes = {
            "empty": "the folder has no files",
            "gone.jpg": "No such file",
            "cut.jpg": "truncated",
            "empty.png": "damaged",
            "notes.txt": "no image",
            "cut.mp4": "Invalid data",
            "/dev/null": "not a regular file",
            "x" * 300: "name too long",
        }
        code, text = printed(demo.run, demo.parse_arguments(list(causes)))
        self.assertEqual(code, 1)
        for line, (name, cause) in zip(text.splitlines(), causes.items(), strict=True):
            self.assertRegex(line, f"^Skipped {name}: .*{cause}")


class TestReport(unittest.TestCase):
    FILE = folder.MediaFile(Path("a.mp4"), 2_500_000, "video/mp4", 640, 360, 12.34)

    def talk(self, *texts):
        replies = [client.Streamed(0.5, 1200, text, [(letter, [-1.0]) for letter in text]) for text in texts]
        return own_files.Talk(replies, 1, [])

    def test_answers_that_differ_are_said_to_and_shown_on_one_line_each(self):
        lines = own_files.describe(self.FILE, self.talk("ab", "c\nd"), self.talk("ab", "c\ne"), True)
        self.assertEqual(lines[0], "a.mp4: video, 640x360, 12.3 s, 2,500 kB")
        self.assertRegex("\n".join(lines), r"differ: 4 of 5 tokens(?s:.*)Stock: 'c\\nd'\n +With .*: 'c\\ne'")

    def test_a_file_that_only_stock_refuses(self):
        text = "\n".join(
            own_files.describe(self.FILE, "stock SGLang refused it (why)", self.talk("a", "b"), True)
        )
        self.assertRegex(
            text, r"Prompt tokens +1,200\n(?s:.*)Nothing is compared: stock SGLang refused it \(why"
        )


class TestRuns(DemoTestCase):
    def start(self, *arguments):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        tool = psutil.Popen([sys.executable, DEMO, *arguments], text=True, **pipes)
        self.addCleanup(lambda: tool.poll() is None and tool.terminate())
        return tool

    def output(self, *arguments, code=0):
        out, errors = (tool := self.start(*arguments)).communicate(timeout=900)
        self.assertEqual(tool.returncode, code, out + errors[-3000:])
        return out

    @pytest.mark.rare
    def test_own_files(self):
        clear = picture(256, 256).convert("RGBA")
        clear.paste((0, 0, 0, 0), (0, 0, 256, 128))
        files = {"a page.png": encode_image(clear, "PNG"), "big.jpg": encode_image(picture(2400, 2400))}
        self.write(
            files
            | {"trip/clip.mp4": mp4_clip(320, 240, 120), "trip/photo.jpg": encode_image(picture(640, 480))}
        )
        flags = [
            "--context-length",
            "4096",
            "--chunked-prefill-size",
            "256",
        ]
        out = self.output(*files, "gone.mp4", *flags, "trip")
        skipped, page, clip, photo, _ = out.split("\n\n")
        self.assertRegex(skipped, r"\ASkipped gone.mp4: .*\nSkipped big.jpg: .*too long.*\Z")
        self.assertRegex(page, r"\Aa page.png: image, 256x256, \d+ kB(?s:.*)acted: clear_background\.")
        self.assertRegex(clip, r"\Atrip/clip.mp4: video, 320x240, 4.0 s, \d+ kB")
        self.assertRegex(photo, r"Prompt tokens +335 +335\n +Tower passes +1 +1\n")
        self.assertRegex(clip, r"The answers (agree|differ)(?s:.*)acted: qwen3_video_size\.")
        self.assertRegex(photo, r"The answers agree: 16 of 16 tokens .*e-0\d\.\Z")
        for block in (clip, photo):
            self.assertRegex(block, r"first question( +\d+\.\d+ s){2}\n.*second question( +\d+\.\d+ s){2}\n")

    @pytest.mark.rare
    def test_a_users_model_shows_its_answers_and_a_stopped_server_starts_again(self):
        self.write({"a.mp4": mp4_clip(1280, 720, 600), "b.jpg": encode_image(picture(320, 240))})
        tool = self.start(".", "--model-path", parts.checkpoint("glm4v"))
        next(line for line in tool.stderr if "patched server about a.mp4" in line)
        [server] = [child for child in tool.children() if "--model-path" in child.cmdline()]  # stock waits
        psutil.wait_procs([server], 0.5)
        server.kill()
        out, errors = tool.communicate(timeout=900)
        self.assertEqual(tool.returncode, 0, errors[-3000:])
        self.assertRegex(out, r"\ASkipped a.mp4: the patched server stopped answering.\n\nb.jpg")
        self.assertRegex(out, r"Describe this.\n +Stock: .{66,}\n +With the package: .{66,}\n +Which")

    @pytest.mark.rare
    def test_it_fails_if_no_file_was_served(self):
        self.write({"big.jpg": encode_image(picture(1200, 1200))})
        self.assertRegex(
            self.output("big.jpg", "--context-length", "512", code=1), r"\ASkipped big.jpg: .*\n\Z"
        )

    @pytest.mark.rare
    def test_a_count_for_each_gain(self):
        out = self.output()
        for line in ("2 -> 1 passes", "120 -> 0 frames", r"\d+ -> \d+ waits", "16 of 16 tokens"):
            self.assertRegex(out, line)

    def test_ctrl_c_leaves_no_server(self):
        self.write({"a.jpg": encode_image(picture(64, 64))})
        tool = self.start("a.jpg")
        while len(servers := [child for child in tool.children() if "--model-path" in child.cmdline()]) < 2:
            self.assertIsNone(tool.poll())
            psutil.wait_procs([tool], 0.2)
        tool.send_signal(signal.SIGINT)
        self.assertNotIn("Traceback", tool.communicate(timeout=120)[1])
        self.assertEqual((tool.returncode, [one.is_running() for one in servers]), (130, [False, False]))
