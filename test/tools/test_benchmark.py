import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from parameterized import parameterized

from sglang_vl_fastpath.commands.bench import (
    client,
    folder,
    main,
    memory,
    replay,
    report,
    serve,
    sides,
    timing,
    workloads,
)
from sglang_vl_fastpath.commands.bench.results import Results, Row
from sglang_vl_fastpath.testing import probe
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import Server
from support import run_python
from support.cards import pretending
from support.servers import QUICK_BOOT

TOOLS = Path(__file__).parents[2] / "tools"
BENCHMARK = TOOLS / "benchmark.py"
STORED = Path(__file__).with_name("results_v1.json")


def row(stock, ours, **options):
    return Row("op", "case", "time", "ms", {"stock": list(stock), "fastpath": list(ours)}, **options)


class TestStatistics(unittest.TestCase):
    def verdicts(self, gain):
        """Of 300 runs on a machine that drifts by 2x between rounds, and by 10% within one."""
        rng = np.random.default_rng(0)
        runs = rng.uniform(1, 2, (300, 1, 5)) * rng.lognormal(0, 0.1, (300, 2, 5))
        return [row(stock * gain, ours).ratio().verdict for stock, ours in runs]

    def test_noise_is_no_measurable_difference(self):
        self.assertGreater(self.verdicts(1).count("no measurable difference"), 292)

    def test_real_differences_show(self):
        self.assertGreater(self.verdicts(2).count("better"), 292)
        self.assertGreater(self.verdicts(0.5).count("worse"), 292)

    def test_direction(self):
        self.assertAlmostEqual(row([2, 4], [1, 2]).ratio().value, 2)
        self.assertAlmostEqual(row([2, 4], [1, 2], higher_is_better=True).ratio().value, 0.5)
        self.assertIsNone(row([0, 4], [1, 2]).ratio())

    def test_too_few_rounds_say_so(self):
        self.assertEqual(report.describe(row([4, 9], [1, 1])), "6x (needs more rounds)")
        self.assertEqual(report.describe(row([4], [])), "needs more rounds")
        self.assertRegex(report.describe(row([4, 4.1, 4, 9], [1, 1, 1])), r"^4.03x \(3.\d+ to 4.\d+\)$")

    def test_a_gain_against_the_medians_says_why(self):
        self.assertRegex(
            report.describe(row([9, 10, 40], [11, 11, 11])), r"1\.\d+x.*medians point the other way"
        )

    def test_memory_is_a_difference(self):
        rise = Row("m", "image", "rise", "MiB", {"stock": [244, 245, 246], "fastpath": [0.6, 0, 1.5]})
        self.assertEqual(report.describe(rise), "-244 MiB (-249 to -240)")

    def test_a_wrong_output_is_not_timed(self):
        case = timing.Case(
            "op", "case", {"stock": timing.Side(lambda: 1), "fastpath": timing.Side(lambda: 2)}
        )
        self.assertRaisesRegex(AssertionError, "fastpath differs", timing.measure, case, 2)


def media(messages):
    parts = [part for message in messages if message["role"] == "user" for part in message["content"]]
    return [part[part["type"]]["url"] for part in parts if part["type"] != "text"]


def with_labels_for_media(test):
    """Real media of these sizes takes seconds to make."""
    test.enterContext(mock.patch.object(workloads, "_image", lambda *args: f"data:image/{args}"))
    test.enterContext(mock.patch.object(workloads, "_video", lambda *args, **_: f"data:video/{args}"))


class TestWorkloads(unittest.TestCase):
    def setUp(self):
        with_labels_for_media(self)

    def test_no_media_comes_in_two_rounds_or_workloads(self):
        urls = []
        for name in workloads.GENERATED:
            workload = workloads.generated(name, 0, 2, scale=2)
            for number in (-1, 0, 1):
                sent = [url for messages in workload.requests(number) for url in media(messages)]
                urls += set(sent) if workload.repeats_media or workload.is_a_sequence else sent
        self.assertEqual(len(urls), len(set(urls)))

    @parameterized.expand(
        [
            ("same_video", 1, [1], [1] * 3, 0),
            ("same_pages", 1, [8], [8] * 3, 0),
            ("same_pages", 10, [80], [80] * 3, 0),
            ("agent_screenshots", 1, list(range(1, 12)), [12], 1),
            ("agent_screenshots", 10, [119], [120], 1),
        ]
    )
    def test_later_turns_repeat_the_earlier_media(self, name, scale, earlier_items, later_items, new):
        workload = workloads.generated(name, 0, 1, scale)
        earlier, later = workload.earlier_turns(0), workload.requests(0)
        self.assertEqual([len(set(media(turn))) for turn in earlier], earlier_items)
        self.assertEqual([len(set(media(turn))) for turn in later], later_items)
        self.assertEqual(len(set(media(later[-1])) - set(media(earlier[-1]))), new)
        self.assertEqual(len(set(map(str, earlier + later))), len(earlier + later))

    def test_the_agent_keeps_its_last_three_screenshots(self):
        turns = [media(turn) for turn in workloads.generated("agent_window", 0, 1).requests(0)]
        shots = [turn[-1] for turn in turns]
        self.assertEqual((len(set(shots)), turns), (6, [shots[max(end - 3, 0) : end] for end in range(1, 7)]))

    def test_small_images_have_ever_new_sizes(self):
        with mock.patch.object(workloads, "_image", wraps=workloads._image) as image:
            for number in range(3):
                workloads.generated("small_images", 0, 1).requests(number)
        sizes = [call.args[:2] for call in image.call_args_list]
        self.assertEqual(len(set(sizes)), 48)
        self.assertTrue(224 <= min(map(min, sizes)) < 260 and 730 < max(map(max, sizes)) <= 768)

    def test_steady_arrivals_have_the_rate_and_are_the_same_for_each_side(self):
        first, second = (workloads.generated("steady_images", 0, 50, rate=4) for _ in range(2))
        self.assertEqual(first.arrivals(0), second.arrivals(0))
        self.assertAlmostEqual(len(first.requests(0)) / first.arrivals(0)[-1], 4, delta=0.4)


class TestSides(unittest.TestCase):
    @parameterized.expand(
        [
            ("off", "on", "image", ["stock", "fastpath"]),
            ("off", "0", "image", ["stock", "stock again"]),
            ("on,-pad_tokens", "on", "image", ["fastpath on,-pad_tokens", "fastpath on"]),
            ("on", "on", "image", ["fastpath on", "fastpath on again"]),
            ("off", "on", "same_pages", ["stock", "fastpath", "SGLang's cache"]),
        ]
    )
    def test_names(self, baseline, setting, workload, names):
        chosen = sides.choose(baseline, setting, [workloads.generated(workload, 0, 1)])
        self.assertEqual([side.name for side in chosen], names)

    @parameterized.expand([("same_video", 8, False), ("same_video", 9, True), ("same_pages", 9, False)])
    def test_only_a_clip_that_sglang_would_refuse_gets_a_frame_limit(self, name, scale, limited):
        flags = sides.video_limits([workloads.generated(name, 0, 1, scale)], scale)
        self.assertEqual("--mm-process-config" in flags, limited)

    def test_two_sides_leaves_out_the_third_server(self):
        words = ["serve", "--model", "mine", "--workload", "same_pages", "--two-sides"]
        with mock.patch.object(serve, "Server") as server:
            server.return_value.wait.side_effect = KeyboardInterrupt
            server.return_value.error.return_value = ""
            args = main.parse_arguments(words)
            args.together = True
            self.assertRaises(KeyboardInterrupt, main.serve, args, Results.start("serve", {}))
        self.assertEqual([call.args[1] for call in server.call_args_list], ["off", "on"])

    def test_flags_and_variables_of_one_side(self):
        first, second = sides.choose("on", "on", [], "", "A=1 --config '{\"b\": 2}' --c=d")
        self.assertEqual((first.flags, first.env), ((), ()))
        self.assertEqual((second.flags, second.env), (("--config", '{"b": 2}', "--c=d"), (("A", "1"),)))
        self.assertIn("--c=d", second.name)

    def test_only_large_chats_change_a_generated_models_limits(self):
        self.assertEqual(sides.room_for_chats(1, 1), ([], {}))
        self.assertEqual(sides.room_for_chats(1, 8), (["--max-total-tokens", "262144"], {}))
        self.assertIn("--context-length", sides.room_for_chats(10, 1)[0])


class TestReplayFiles(unittest.TestCase):
    BODY = json.dumps(
        {
            "messages": [{"role": "user", "content": "é"}],
            "max_tokens": 900,
            "model": "a:7b",
            "cache_salt": "a",
        }
    )

    def read(self, data):
        file = Path(self.enterContext(tempfile.TemporaryDirectory()), "requests.jsonl")
        file.write_bytes(data)
        return replay.from_file(file)

    @parameterized.expand(product(("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"), ("", "\r\n")))
    def test_both_formats_as_an_editor_may_save_them(self, encoding, start):
        batch = f'{{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {self.BODY}}}'
        workload = self.read(f"{start}{self.BODY}\r\n\r\n{batch}\r\n".encode(encoding))
        self.assertEqual(list(workload.files), ["line 2", "line 4"] if start else ["line 1", "line 3"])
        for messages in workload.requests(0):
            self.assertEqual((messages[0]["content"], messages.fields), ("é", {"cache_salt": "a"}))

    @parameterized.expand(
        [
            (b'{"messages": [', "not JSON"),
            (b"[1]", "object with messages"),
            (b'{"messages": []}', "object with messages"),
            (b'{"messages": "hello"}', "messages"),
            (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "content.0.image_url"),
            (b'{"url": "/v1/embeddings", "body": {"input": "a"}}', "embeddings"),
        ]
    )
    def test_a_bad_line_is_named(self, line, cause):
        with self.assertRaisesRegex(ValueError, rf"\A\S*requests.jsonl, line 2: [^\n]*{cause}[^\n]*\Z"):
            self.read(b"\n".join([self.BODY.encode(), line]))

    def test_a_file_in_a_code_page(self):
        self.assertRaisesRegex(ValueError, r"\A[^\n]*not UTF-8[^\n]*\Z", self.read, b'{"messages": "\xe9"}')

    def test_an_empty_file(self):
        self.assertRaisesRegex(ValueError, "holds no request", self.read, b"\n")


class PretendHandler(BaseHTTPRequestHandler):
    """Each item is a token, which is cached until the next flush. A logprob is minus the cached ones."""

    def do_POST(self):
        body, kept = self.rfile.read(int(self.headers["Content-Length"])), self.server.kept
        if self.path == "/flush_cache":
            kept.clear()
            return self.reply("")
        request = json.loads(body)
        items = set(media(request["messages"]))
        cached = len(items & kept)
        kept |= items
        if any("image/bmp" in item for item in items):
            return self.send_error(400, "too thin")
        if self.server.fixes is not None and any("image/gif" in item for item in items):
            self.server.fixes.append(probe.FIX_MARK.format("clear_background"))
            cached = 99
        if not request.get("stream"):
            step = {"token": "a", "top_logprobs": [{"logprob": -cached}]}
            return self.reply(json.dumps({"choices": [{"logprobs": {"content": [step]}}]}))
        chunk = {
            "choices": [{"delta": {"content": "a"}}],
            "usage": {"prompt_tokens": len(items), "completion_tokens": 1},
            "sglext": {"cached_tokens_details": {"device": cached}},
        }
        self.reply(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


class PretendServer(Server):
    def start(self):
        http = self._cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), PretendHandler))
        http.kept, self._fixes = set(), []
        http.fixes = None if self.setting == "off" else self._fixes
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        self._cleanup.callback(http.shutdown)
        self.url, self.process = f"http://127.0.0.1:{http.server_port}", SimpleNamespace(pid=os.getpid())
        return self

    def log(self):
        summary = "sglang_vl_fastpath[pid 1] INFO: patched all" * (self.setting != "off")
        return "\n".join(["ready to roll", summary, *self._fixes])


class TestRounds(unittest.TestCase):
    """SGLang's own client, against a server that only pretends."""

    @parameterized.expand([("together", True), ("in_turn", False)])
    def test_caches_last_a_round_and_the_peer_sees_only_repeats(self, _, together):
        with_labels_for_media(self)
        self.enterContext(mock.patch.object(serve, "Server", PretendServer))
        chosen = [workloads.generated(name, 0, 2) for name in ("image", *workloads.REPEATED)]
        results, compared = Results.load(STORED), sides.choose("off", "on", chosen)
        results.rows, results.agreement = [], []
        comparison = serve.Comparison("model", "path", [], compared, chosen, 2, 2, together, {})
        comparison.run(results)

        for row in results.rows:
            self.assertEqual(list(row.samples), [side.name for side in compared][: 2 + (row.case != "image")])
        shares = {row.case: row.samples["SGLang's cache"] for row in results.rows if row.unit == "%"}
        expected = {"same_video": 100, "same_pages": 100, "agent_screenshots": 100 * (11 / 12)}
        self.assertEqual(shares, {name: [share] * 2 for name, share in expected.items()})
        self.assertEqual(comparison._answers["same_pages", "fastpath"], {"": [("a", [-8])]})
        self.assertEqual([entry["workload"] for entry in results.agreement], [w.name for w in chosen])
        self.assertRegex(report.render(results), "stock +fastpath +SGLang's cache +Gain")

    def comparing(self, chosen, rounds=2, together=True):
        self.enterContext(mock.patch.object(serve, "Server", PretendServer))
        results, compared = Results.start("serve", {}), sides.choose("off", "on", chosen)
        return serve.Comparison("model", "path", [], compared, chosen, rounds, 1, together, {}), results

    @parameterized.expand([(1, [1]), (9, [5, 4])])
    def test_an_interrupted_run_keeps_its_samples(self, finished, counts):
        with_labels_for_media(self)
        comparison, results = self.comparing([workloads.generated("image", 0, 1)], rounds=5)
        comparison.on_sample = mock.Mock(side_effect=[None] * (finished - 1) + [KeyboardInterrupt])
        self.assertRaises(KeyboardInterrupt, comparison.run, results)
        self.assertEqual(list(map(len, results.rows[0].samples.values())), counts)
        self.assertIn("TTFT median", report.render(results))
        self.assertEqual(results.as_stored()["rows"][0]["ratio"] is None, finished == 1)

    @parameterized.expand([(True,), (False,)])
    def test_every_file_is_compared_or_named(self, together):
        own = Path(self.enterContext(tempfile.TemporaryDirectory()))
        files = {f"{n}.png": encode_image(picture(32, 32, n), "PNG") for n in range(3)}
        files |= {"a.bmp": encode_image(picture(8, 8), "BMP"), "logo.svg": b"<svg/>", "cut.mp4": b"nothing"}
        for name, data in (files | {"clip.mp4": mp4_clip(64, 48, 4), "notes.txt": b""}).items():
            (own / name).write_bytes(data)
        chosen, skipped = folder.from_folder(own)
        self.assertEqual([note.split()[1] for note in skipped], ["cut.mp4:", "logo.svg:", "notes.txt:"])
        comparison, results = self.comparing(chosen, together=together)
        comparison.run(results)
        self.assertIn("Skipped a.bmp: stock refused it", results.notes[0])
        compared = {entry["workload"]: entry["same tokens"] for entry in results.agreement}
        self.assertEqual(compared, {"folder images": "3 of 3", "folder videos": "1 of 1"})

    def test_where_a_fix_acted_it_is_named_and_no_disagreement(self):
        """The second GIF is a copy, which the cache serves without the fix's acting again."""
        own = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in ("a.gif", "b.gif", "c.png"):
            picture(32, 32).save(own / name)
        comparison, results = self.comparing(folder.from_folder(own)[0])
        comparison.run(results)
        self.assertRegex(results.notes[0], r"2 of 3 compared requests \(clear_background\)")
        [entry] = results.agreement
        self.assertEqual((entry["same tokens"], entry["largest logprob difference"]), ("1 of 1", 0))

    def test_a_request_rate_and_gpu_memory(self):
        with_labels_for_media(self)
        comparison, results = self.comparing(
            [workloads.generated("steady_images", 0, 1, rate=500)], together=False
        )
        with mock.patch.object(memory, "on_the_cards", side_effect=[100, 130] * 4):
            comparison.run(results)
        found = {row.metric: row.samples["fastpath"] for row in results.rows}
        self.assertEqual(
            (found["GPU memory in use"], found["GPU memory gained during a round"]), ([130] * 2, [30] * 2)
        )
        self.assertIn("TTFT P99", found)

    def test_text_clients_are_measured_beside_a_video(self):
        with_labels_for_media(self)
        with PretendServer("path", "off") as server:
            metrics = client.run_round(server, workloads.generated("text_beside_video", 0, 1), 0, 1)
        self.assertLessEqual(
            {("text TTFT P99", "ms"), ("longest wait for the HTTP process", "ms")}, set(metrics)
        )

    def test_serialising_is_not_in_the_time_to_first_token(self):
        serialised = []

        class Noted(dict):
            def items(self):  # which json calls
                time.sleep(0.1)
                serialised.append(time.perf_counter())
                return super().items()

        with PretendServer("path", "off") as server:
            reply = asyncio.run(client._send(server, [Noted(workloads.chat("hello")[0])], 1))
        self.assertLess(reply.start_time, serialised[0])
        self.assertLess(reply.ttft, time.perf_counter() - serialised[0])

    def test_the_cpu_clock_is_the_process_own(self):
        before, seconds, after = time.process_time(), client.cpu_seconds(os.getpid()), time.process_time()
        self.assertTrue(before <= seconds <= after)


class TestCommands(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_results_of_format_1_open_whole(self):
        results = Results.load(STORED)
        results.save(self.folder / "again.json")
        rounded = {"parse_float": lambda text: round(float(text), 6)}
        self.assertEqual(
            *(json.loads(file.read_text(), **rounded) for file in (STORED, self.folder / "again.json"))
        )
        self.assertIn("| TTFT median, ms", report.render(results, markdown=True))

    def test_runs_are_joined_only_from_one_machine(self):
        first, second = Results.load(STORED), Results.load(STORED)
        self.assertEqual(Results.joined([first, second]).rows, first.rows * 2)
        second.hardware["cores"] += 1
        self.assertRaisesRegex(ValueError, "different hardware", Results.joined, [first, second])

    def test_results_of_a_later_format_are_refused(self):
        (file := self.folder / "later.json").write_text('{"format_version": 99}')
        self.assertRaisesRegex(ValueError, "format version 99", Results.load, file)

    @parameterized.expand(
        [
            ("null", "valid number"),
            ('"fast"', "valid number"),
            ("NaN", "finite"),
            ("1e999", "finite"),
            ("[", "line"),
        ]
    )
    def test_a_bad_sample_is_one_line_that_names_the_file(self, sample, cause):
        stored = json.loads(STORED.read_text())
        stored["rows"][1]["samples"]["stock"][0] = "here"
        file = Path(self.enterContext(tempfile.TemporaryDirectory()), "bad.json")
        file.write_text(json.dumps(stored).replace('"here"', sample))
        self.assertRaisesRegex(ValueError, rf"\A{file} [^\n]*{cause}[^\n]*\Z", Results.load, file)

    def test_arguments(self):
        def parse(*words):
            return main.parse_arguments(["serve", *map(str, words)])

        self.assertEqual(
            (parse("--model", "mine").model_path, parse("--model=mine").sglang_flags), ("mine", [])
        )
        for flag, value in (
            ("--chart", "x.txt"),
            ("--json", self.folder),
            ("--markdown", self.folder / "a/b"),
            ("--second-flags", "A=1 --log-level error"),
            ("--first-flags", "SGLANG_VL_FASTPATH=exact"),
            ("--first-url", "127.0.0.1:1"),
        ):
            self.assertRaises(SystemExit, parse, flag, value)
        urls = "--first-url", "127.0.0.1:1", "--second-url", "127.0.0.1:2"
        for unused in (("--setting", "exact"), ("--model-path", "mine"), ("--tp-size", "2")):
            self.assertRaises(SystemExit, parse, *urls, *unused)
        self.assertEqual(main.parse_arguments(urls).command, "serve")

    def test_a_report_leads_with_the_rows_that_answer_the_question(self):
        results = Results.load(TOOLS.parent / "docs/results/qwen3_vl.json")
        short, whole = (report.render(results, all_rows=flag) for flag in (False, True))
        self.assertRegex(short, r"TTFT median(?s:.*)tower passes(?s:.*)\d+ more rows.*--all-rows")
        self.assertEqual(["peak memory" in text for text in (short, whole)], [False, True])

    def test_the_documented_commands_chain(self):
        page = (TOOLS.parent / "docs/benchmarks.md").read_text()
        lines = (
            page.partition("own traffic\n")[2]
            .partition("```bash\n")[2]
            .partition("```")[0]
            .replace("\\\n", "")
            .splitlines()
        )
        written = set()
        for words in (shlex.split(line)[2:] for line in lines if line.startswith("sglang-vl-fastpath bench")):
            args = main.parse_arguments(words)
            self.assertLessEqual(set(getattr(args, "files", ())), written)
            written.add(args.json)
        self.assertEqual(args.command, "report")

    def test_ops_with_every_output(self):
        outputs = {"--json": "out.json", "--markdown": "out.md", "--chart": "out.png"}
        flags = [f"{flag}={self.folder / name}" for flag, name in outputs.items()]
        done = run_python(
            BENCHMARK, "ops", "--only", "get_rope_index", "--match", "64x22", "--rounds", 2, *flags
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(
            list(Results.load(self.folder / "out.json").rows[1].samples),
            ["stock", "fastpath", "transformers"],
        )
        self.assertIn("### get_rope_index", (self.folder / "out.md").read_text())
        self.assertEqual((self.folder / "out.png").read_bytes()[1:4], b"PNG")

    @pytest.mark.rare
    def test_ops_on_a_pretend_h100(self):
        for name, match, rows in (("media_processor", "6 s of", 4), ("tower", "smallest", 8)):
            only = ["--only", name, "--match", match, "--rounds", 2, "--json", self.folder / "out.json"]
            done = run_python(BENCHMARK, "ops", *only, env=pretending("h100"))
            self.assertEqual(done.returncode, 0, done.stderr[-4000:])
            cases = [row.case for row in Results.load(self.folder / "out.json").rows]
            self.assertEqual(len(cases), rows, cases)
        self.assertIn("glm4v, smallest image, never seen, +triton", cases)

    def test_ops_without_sglang_names_its_baseline(self):
        hide = "import runpy, sys; sys.modules['sglang'] = None; "
        code = hide + f"runpy.run_path({str(BENCHMARK)!r}, run_name='__main__')"
        done = run_python(
            "-c", code, "ops", "--only", "get_rope_index_glm4v", "--match", "image", "--rounds", 2
        )
        self.assertIn("The baseline is 'plain torch'", done.stdout, done.stderr)

    @pytest.mark.rare
    def test_serve_on_a_folder_and_a_replay(self):
        (self.folder / "Photo 1.JPG").write_bytes(encode_image(picture(320, 240)))
        (self.folder / "clip.mp4").write_bytes(mp4_clip(128, 96, 60))
        (self.folder / "notes.txt").write_text("not media")
        requests = [workloads.chat(text, data_url(encode_image(picture(320, 240)))) for text in "ab"]
        lines = [
            json.dumps({"messages": one})
            for one in (*requests, workloads.chat("c", "data:image/png;base64,AA=="))
        ]
        (recorded := self.folder / ".requests.jsonl").write_text("\n".join(lines))
        flags = [
            f"--replay={recorded}",
            "--folder",
            self.folder,
            "--setting",
            "exact",
            "--rounds",
            2,
            "--concurrency",
            2,
            "--log-level-http",
            "error",
        ]
        done = run_python(BENCHMARK, "serve", *flags, "--json", self.folder / "out.json", env=QUICK_BOOT)
        self.assertEqual(done.returncode, 0, done.stderr[-4000:])
        results = Results.load(self.folder / "out.json")
        self.assertLessEqual(
            {"TTFT P99", "TPOT", "ITL", "requests", "output tokens", "tower passes per item"},
            {r.metric for r in results.rows},
        )
        self.assertEqual([entry["largest logprob difference"] for entry in results.agreement], [0, 0, 0])
        self.assertEqual({row.case for row in results.rows}, {"folder images", "folder videos", "replay"})
        [passes] = (row.samples for row in results.rows if row.metric == "tower passes")
        self.assertEqual(passes, {"stock": [1, 1], "fastpath": [1, 1]})
        self.assertIn("Skipped line 3: stock refused it", done.stdout)
        self.assertIn("Skipped notes.txt", done.stdout)
        self.assertRegex(done.stdout, "stock: used no patch(?s:.*)fastpath: used .*qwen3_vl_layout")

    def start_serving(self, *flags):
        """The running benchmark, and its two servers."""
        command = [sys.executable, BENCHMARK, "serve", "--workload", "image", *flags]
        tool = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        self.addCleanup(lambda: tool.poll() is None and tool.terminate())
        while len(servers := [c for c in tool.children() if "--model-path" in c.cmdline()]) < 2:
            self.assertIsNone(tool.poll())
            psutil.wait_procs([tool], 0.2)
        return tool, servers

    @pytest.mark.rare
    def test_a_failed_boot_shows_the_last_lines_and_leaves_nothing(self):
        tool, servers = self.start_serving("--no-such-flag")
        self.assertRegex(tool.communicate(timeout=300)[1], "did not start(?s:.*)--no-such-flag")
        self.assertEqual((tool.returncode, [server.is_running() for server in servers]), (1, [False, False]))

    def test_ctrl_c_leaves_nothing(self):
        tool, servers = self.start_serving()
        tool.send_signal(signal.SIGINT)
        self.assertIn("interrupted", tool.communicate(timeout=120)[1])
        self.assertEqual(
            (tool.returncode, [server.is_running() for server in servers]), (130, [False, False])
        )
