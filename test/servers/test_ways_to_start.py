"""However the server is started, every process that needs a patch has it. These spawn, as users' do."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from sglang_vl_fastpath.processor.hooks.encoder_requests import TENANT
from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, picture
from sglang_vl_fastpath.testing.server import CPU_FLAGS, IMPORT_FIRST, free_port
from support import run_python
from support.kept import folders_before_and_after_a_stop, kept_bytes
from support.servers import (
    QUICK_BOOT,
    ROUNDING,
    SERVE,
    SMALL_CHUNKS,
    TWO_CORES,
    ServerTestCase,
    ask,
    ask_all,
    booted,
    expected_patches,
    flush,
    requests_for,
    right_answers_for,
    server_for,
    stock_answers_for,
)

FAMILY = "qwen3_vl"

SCRIPT = """
if __name__ == "__main__":  # so the children do not import it along with this file
    import sglang_vl_fastpath
    import runpy
    sglang_vl_fastpath.apply("exact")
    runpy.run_module("sglang.launch_server", run_name="__main__")
"""
ENGINE = """
import argparse, json, sys
import sglang
from sglang.srt.server_args import ServerArgs
import sglang_vl_fastpath  # after SGLang's own imports

ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
engine = sglang.Engine(server_args=ServerArgs.from_cli_args(parser.parse_args()))
try:
    huge = {"format": "processor_output", "image_grid_thw": [[1, 60000, 60000]]}
    engine.generate(input_ids=[1, 2, 3], image_data=[huge])
except ValueError as error:
    print("REFUSED", error)
try:
    odd = huge | {"image_grid_thw": [[1, 3, 3]]}
    engine.generate(prompt="<|vision_start|><|image_pad|><|vision_end|>", image_data=[odd])
except ValueError as error:
    print("CHECKED", error)
bodies = json.load(sys.stdin)
replies = {name: engine.generate(prompt=body.pop("text"), **body) for name, body in bodies.items()}
print("REPLIES", json.dumps(replies))
asked = engine.generate(
    prompt="<|vision_start|><|image_pad|><|vision_end|>?",
    sampling_params={"max_new_tokens": 1},
    image_data=bodies["image"]["image_data"],
    mm_processor_kwargs={"return_media_details": True, "resized_height": 64, "resized_width": 96},
)
print("WIDTH", asked["meta_info"]["media_details"][0]["width"])
engine.shutdown()
"""


@pytest.mark.rare
class TestWaysToStart(ServerTestCase):
    def test_sglang_serve_follows_the_variable(self):
        with booted(*(server_for(FAMILY, setting, command=SERVE) for setting in (None, "on"))) as (stock, on):
            self.assertEqual(ask_all(stock, FAMILY), stock_answers_for(FAMILY))
            self.assertNotIn("sglang_vl_fastpath[", stock.log())
            self.assert_agree(ask_all(on, FAMILY), right_answers_for(FAMILY), "on")
            self.assert_used(on, FAMILY, "on")

    def test_a_script_with_data_parallelism_and_two_tokenizer_workers(self):
        script = parts.scratch() / "launch.py"
        script.write_text(SCRIPT)
        flags = ("--dp-size", "2", "--tokenizer-worker-num", "2")
        env = TWO_CORES | {"SGLANG_VL_FASTPATH_CACHE_MB": "12"}
        with server_for(FAMILY, "off", *flags[:2], env=TWO_CORES) as replicas:
            stock = ask_all(replicas, FAMILY)  # its threads and prefix caches round alike
            self.assertNotIn("sglang_vl_fastpath[", replicas.log())
        with server_for(FAMILY, None, *flags, env=env, command=[sys.executable, str(script)]) as server:
            self.assert_agree(ask_all(server, FAMILY), stock, "exact")
            self.assert_used(server, FAMILY, "exact", schedulers=2)
            workers = [p.pid for p in server.processes() if "tokenizer_worker" in " ".join(p.cmdline())]
            patched = server.patches("patched")
            self.assertEqual(["qwen_media" in patched.get(pid, ()) for pid in workers], [True, True])
            self.check_one_media_cache_for_both_workers(server)

    def check_one_media_cache_for_both_workers(self, server):
        server._http.headers["Connection"] = "close"  # so that both get requests
        bodies = [answers.request(FAMILIES[FAMILY], [encode_image(picture(400, 300, n))]) for n in range(16)]
        with ThreadPoolExecutor(4) as pool:
            first, again = (list(pool.map(ask, [server] * 16, bodies[::step])) for step in (1, -1))
        self.assertLessEqual(max(map(answers.largest_difference, first, again[::-1])), ROUNDING)
        self.assertTrue(4 << 20 < kept_bytes(server) <= 12 << 20, kept_bytes(server))
        flush(server)
        self.assertEqual(kept_bytes(server), 0)
        self.assertEqual(folders_before_and_after_a_stop(server), (2, 0))

    def test_engine(self):
        flags = [
            "--model-path",
            parts.checkpoint(FAMILY),
            "--port",
            free_port(),
            *CPU_FLAGS,
            *SMALL_CHUNKS,
        ]
        done = run_python(
            "-c",
            ENGINE,
            *flags,
            input=json.dumps(requests_for(FAMILY)),
            env=QUICK_BOOT,
            start_new_session=True,
        )
        self.assertIn("REPLIES", done.stdout, done.stderr[-3000:])
        self.assertIn("WIDTH 96", done.stdout, done.stderr[-3000:])
        self.assertRegex(done.stdout, "REFUSED .*the limit is")
        self.assertRegex(done.stdout, "CHECKED .*(grid|data) must be a tensor")
        replies = json.loads(done.stdout.partition("REPLIES")[2].splitlines()[0])
        self.assert_agree(
            {k: answers.logprobs(v) for k, v in replies.items()}, right_answers_for(FAMILY), "on"
        )
        for name in set().union(*expected_patches(FAMILY)):
            self.assertIn(f"using {name}\n", done.stderr)

    def test_encoder_only(self):
        server = server_for(
            FAMILY,
            "on,strict",
            "--encoder-only",
            "--tp-size",
            "2",
            env=TWO_CORES,
            command=IMPORT_FIRST,
        )
        self.addCleanup(server.stop)
        server.start().wait(600, ready="Uvicorn running")
        receiver = self.enterContext(zmq.Context.instance().socket(zmq.PULL))  # in the language model's place
        port = receiver.bind_to_random_port("tcp://127.0.0.1")
        for modality in ("image", "video"):
            [url] = requests_for(FAMILY)[modality][f"{modality}_data"]
            body = {
                "mm_items": [{"url": url, TENANT: "a"}],  # as a language server with the package sends it
                "modality": modality.upper(),
            }
            body |= {"req_id": modality, "num_parts": 1, "part_idx": 0}
            reply = server.post("/encode", body | {"prefill_host": "127.0.0.1", "embedding_port": [port]})
            self.assertTrue(reply.ok and receiver.poll(60_000), server.error(reply.text))
            self.assertGreater(len(receiver.recv_multipart()[-1]), 10_000)
        used = list(server.patches("using").values())
        self.assertEqual(
            sum("qwen3_vl_layout" in names for names in used), 2, server.error("a rank was missed")
        )
        self.assertLessEqual({"qwen_pixels", "qwen_video_stream"}, set().union(*used))
        for names in used:
            self.assertLessEqual({"media_cache", "qwen_checks", "qwen3_video_size"}, names)
        patched = set().union(*server.patches("patched").values())
        self.assertEqual(
            patched & {"media_cache", "encode_once", "qwen_media", "expanded_ids"}, {"media_cache"}
        )
