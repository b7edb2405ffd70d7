import contextlib
import functools
import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import Server, generated_model_env
from support import TestCase
from support.forked import ForkedServer
from support.towers import tower_patches

# Logits near 4 move in steps of 1/64 in bfloat16. `test_servers.py` shows that wrong input moves them more.
ROUNDING = 0.05
# Compiling the rotary embedding is a third of a boot. The tower tests run with it.
QUICK_BOOT = {"TORCHDYNAMO_DISABLE": "1"}
# So that chunks end inside these small images and clips, as real chunks do inside real ones.
SMALL_CHUNKS = ("--chunked-prefill-size", "256")
TWO_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
NO_CACHE = TWO_CORES | {"SGLANG_VLM_CACHE_SIZE_MB": "0"}
OVERLAP = """
import sys
sys.argv.remove("--disable-overlap-schedule")
"""
LIVE = contextlib.ExitStack()  # the servers that stay up until the run ends
_live = {}
SERVE = [str(Path(sys.executable).with_name("sglang")), "serve"]


@functools.cache
def requests_for(family):
    images = [encode_image(picture(*size, seed=1)) for size in ((320, 240), (150, 400), (320, 240))]
    images[2] = encode_image(picture(320, 240, seed=2))
    clip = mp4_clip(192, 128, 100)
    make = functools.partial(answers.request, family_named(family))
    # Of two shapes. Under tensor parallelism, stock all-reduces its position table differently from six on.
    many = [encode_image(picture(256 + i % 2 * 64, 256, seed=10 + i)) for i in range(11)]
    return {
        "image": make(images[:1]),
        "images": make(images),
        "five images": make(many[:5]),
        "six images": make(many[5:]),
        "video": make([], [clip]),
        "both": make(images[1:2], [clip]),
    }


@functools.cache
def with_a_silent_tower(family):
    """A checkpoint whose tower gives only zeros."""
    folder = Path(shutil.copytree(parts.checkpoint(family), parts.scratch() / f"silent-{family}"))
    weights = load_file(folder / "model.safetensors")
    weights = {name: value * ("merger" not in name) for name, value in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def ask(server, body):
    reply = server.post("/generate", body)
    if not reply.ok:
        raise server.error(f"the server answered {reply.status_code}: {reply.text[:500]}")
    return answers.logprobs(reply.json())


def ask_all(server, family):
    return {name: ask(server, body) for name, body in requests_for(family).items()}


def flush(server):
    server.post("/flush_cache?timeout=60").raise_for_status()


def passes_during(server, action):
    """The action's result, and the passes that each rank made for it."""
    before = server.tower_passes()
    result = action()
    return result, [count - before.get(pid, 0) for pid, count in server.tower_passes().items()]


def settled_log(server):
    """The scheduler logs a batch after it has sent the replies, and answers /server_info after that."""
    server.get("/server_info").raise_for_status()
    return server.log()


def prefilled(server):
    """All the tokens that its scheduler has computed for prompts."""
    return sum(map(int, re.findall(r"#new-token: (\d+)", settled_log(server))))


def users_of(server, name):
    return sum(name in names for names in server.patches("using").values())


@contextlib.contextmanager
def booted(*servers):
    """Boots them at the same time."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
            server.start()
        yield [server.wait(600) for server in servers]


def server_for(family, setting, *flags, env=None, command=None, prelude=""):
    """Forked, which is quick, unless the test is about the `command` that starts it."""
    model, env = parts.checkpoint(family), QUICK_BOOT | generated_model_env(family) | (env or {})
    flags = (*SMALL_CHUNKS, *flags)
    return (
        Server(model, setting, flags, command, env)
        if command
        else ForkedServer(model, setting, flags, env, prelude)
    )


def expected_patches(family, setting="on"):
    """Those that the HTTP process uses, and those that the scheduler uses."""
    tower = family.removesuffix("_moe")
    prefix = "glm" if family == "glm4v" else "qwen"
    http = {f"{prefix}_{name}" for name in ("mrope", "media", "video_stream", "pixels", "checks")} | {
        "grid_limit",
        "disconnects",
        "media_cache",
    }
    http |= {"qwen3_image_mrope"} if tower == "qwen3_vl" else set()
    if setting != "on":
        return http, {f"{tower}_layout"}
    is_one_chunk = family == "glm4v"  # its clip is short. `test_relatives.py` has smaller chunks
    spans_frames = tower == "qwen2_5_vl" and importlib.metadata.version("sglang").startswith("0.")
    return http | {"byte_pixels", "chat_prefix"}, tower_patches(tower) | {
        "byte_pixels",
        *["frame_slices"] * (not spans_frames and not is_one_chunk),
    }


def live(family, setting):
    """One server for all the tests that ask for it, with empty caches."""
    if (family, setting) not in _live:
        _live[family, setting] = LIVE.enter_context(server_for(family, setting))
    flush(_live[family, setting])
    return _live[family, setting]


def retire(family):
    """A server takes over a gigabyte, so only those of the families that most tests use stay up."""
    for key in [key for key in _live if key[0] == family not in ("qwen2_5_vl", "qwen3_vl")]:
        _live.pop(key).stop()


def stock_for(family):
    """The package is installed, and must do nothing."""
    return live(family, None)


@functools.cache
def stock_answers_for(family):
    stock = stock_for(family)
    found = ask_all(stock, family)
    assert "sglang_vl_fastpath[" not in stock.log()
    return found


@functools.cache
def right_answers_for(family):
    """What the default must give: stock's for images, and for videos stock's arithmetic on the fixed frames.

    `test_makers.py` shows that those are right.
    """
    fixed = ask_all(live(family, "exact,+fixes"), family)
    return fixed | images_only(stock_answers_for(family), family)


def images_only(found, family):
    return {name: one for name, one in found.items() if not requests_for(family)[name]["video_data"]}


class ServerTestCase(TestCase):
    def assert_agree(self, ours, stock, setting):
        if setting == "exact":
            self.assertEqual(ours, stock)
        for name in stock:
            self.assertLessEqual(answers.largest_difference(ours[name], stock[name]), ROUNDING, name)

    def assert_used(self, server, family, setting, schedulers=1):
        http, tower = expected_patches(family, setting)
        used = list(server.patches("using").values())
        in_towers = [
            names - {"pad_tokens", "warm_up", "embedding_cache"} for names in used if "encode_once" in names
        ]
        self.assertEqual(in_towers, [tower | {"encode_once", "decode_mrope"}] * schedulers)
        self.assertLessEqual(http, set().union(*used))
        self.assertNotRegex(server.log(), r"sglang_vl_fastpath\[pid \d+\] WARNING(?!.*spans a whole video)")
