"""Each change in a copy of SGLang is followed or caught, and harmless edits cost nothing."""

import importlib.metadata
import json
import os
import unittest
from pathlib import Path

import pytest

from support import needs_sglang, run_python

TESTS = Path(__file__).parents[1]
VIDEO, QWEN, GLM = (
    "multimodal/qwen_vl_media_processing.py",
    *(f"multimodal/processors/{n}.py" for n in ("qwen_vl", "glm4v")),
)
BASE, ITEMS, UTILS = (
    "multimodal/processors/base_processor.py",
    "managers/req_types.py",
    "managers/mm_utils.py",
)
ENTRY = "    ):\n        if (\n            not image_data\n"
SEAM = "def process_mm_data_async(\n        self,\n        "
BINDING = "        self._bind_cache_namespaces(mm_items)\n"
GLM_FRAMES = "    frames = glm_decode_frames_at(vr, indices, video_config)\n"
FLIP = """    ):
        if (request_obj.images_config or {}).get("upside_down"):
            image_data = [Image.open(__import__("io").BytesIO(one)).rotate(180) for one in image_data]
        if (
            not image_data
"""
SENDING = "        return self._feature_transport.prepare_mm_items_for_transport(mm_items)"
# Each with its family, its edit, and the reason in the log. One without a reason must be followed.
CHANGES = {
    "another resize filter": (
        "qwen2_5_vl",
        (VIDEO, "Mode.BILINEAR,", "Mode.BICUBIC,"),
        "in a trial.*of the video",
    ),
    "other frames": (
        "qwen3_vl",
        (VIDEO, "linspace(0, total_frames - 1, num=", "linspace(1, total_frames - 1, num="),
        "in a trial",
    ),
    "other frames on GLM": (
        "glm4v",
        (GLM, GLM_FRAMES, "    indices = indices[2:]\n" + GLM_FRAMES),
        "in a trial",
    ),
    "another rate": ("qwen2_5_vl", (VIDEO, "\nFPS = 2.0", "\nFPS = 1.0"), None),
    "a new field on an item": (
        "qwen2_5_vl",
        (
            BASE,
            BINDING,
            "        for one in mm_items:\n            one.model_specific_data['new'] = 1\n" + BINDING,
        ),
        None,
    ),
    "a reordered argument": (
        "qwen3_vl",
        (
            QWEN,
            f"{SEAM}image_data: List[Union[str, bytes]],\n        input_text,\n",
            f"{SEAM}input_text,\n        image_data,\n",
        ),
        "process_mm_data_async has another signature",
    ),
    "a new option": ("qwen3_vl", (QWEN, ENTRY, FLIP), "the request sets upside_down"),
    "other pad values": (
        "glm4v",
        (ITEMS, "values = self.padding_values()\n", "values = self.padding_values()[::-1]\n"),
        "skipped pad_tokens: its trial",
    ),
    "a new field in a pointer": (
        "glm4v",
        (UTILS, "        self.shape = tensor.shape\n", "        self.shape, self.new = tensor.shape, 1\n"),
        "shared_memory is not used: in a trial",
    ),
    "other rotary angles": (
        "qwen2_vl",
        ("models/qwen2_vl.py", "emb.cos(), emb.sin()", "emb.sin(), emb.cos()"),
        "Qwen2VisionTransformer.forward differs",
    ),
}
HARMLESS = [
    (VIDEO, "idx = np.linspace(", "idx = None\n    idx = np.linspace("),
    (VIDEO, "def smart_nframes(", "def unused():\n    return 1\n\n\ndef smart_nframes("),
    (QWEN, "prompt_ids_future", "pending_ids"),
    (QWEN, "_process_mm_data_uncached", "_process_in_general"),
    (QWEN, ENTRY, ENTRY.replace("):\n", "):\n        logger.debug('a request')\n")),
    (BASE, SENDING, SENDING.replace("return", "sent =") + "\n        return sent"),
    (
        BASE,
        "def _prepare_mm_items_for_transport(\n        self, mm_items: List[MultimodalDataItem]",
        "def _prepare_mm_items_for_transport(\n        self, mm_items, new=None",
    ),
    (
        ITEMS,
        "list(values) * repeats + list(values[:remainder])",
        "[*values] * repeats + [*values[:remainder]]",
    ),
    (UTILS, "Shared memory features must not be empty", "An empty feature cannot be shared"),
    ("managers/mm_schedule.py", "per_image_requests", "batched_requests"),
]


@needs_sglang
@pytest.mark.rare
@pytest.mark.newest_sglang_only
class TestUpgrades(unittest.TestCase):
    def verdicts(self, *cases):
        self.assertEqual(
            importlib.metadata.version("sglang"), "1.0.1", "the edits are written for this release"
        )
        env = {
            "PYTHONPATH": f"{TESTS}:{os.environ.get('PYTHONPATH', '')}",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
        }
        done = run_python(
            TESTS / "support/edited_sglang.py", setting="off", env=env, input=json.dumps(cases), timeout=1500
        )
        self.assertEqual(done.returncode, 0, done.stderr[-4000:])
        return json.loads(done.stdout.splitlines()[-1])

    def test_each_change_is_followed_or_caught_with_its_reason(self):
        found = self.verdicts(*((family, [edit]) for family, edit, _ in CHANGES.values()))
        for (name, (_, _, reason)), verdict in zip(CHANGES.items(), found):
            with self.subTest(name):
                self.assertIsNone(verdict["difference"])
                self.assertRegex(verdict["log"], reason or r"\A((using \w+|a video is decoded.*)\n)+\Z")
                self.assertTrue(reason or "media_cache" in verdict["used"])

    def test_ten_harmless_edits_lose_nothing(self):
        plain, edited = self.verdicts(("qwen3_vl", []), ("qwen3_vl", HARMLESS))
        self.assertEqual(edited, plain)
        self.assertLessEqual(
            {"media_cache", "encode_once", "pad_tokens", "shared_memory"}, set(edited["used"])
        )
