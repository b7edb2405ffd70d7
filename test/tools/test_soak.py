import functools
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from parameterized import parameterized

import soak
from sglang_vl_fastpath.testing.families import FAMILIES
from soaking import traffic as soak_traffic
from soaking.resources import Usage, kept_files
from soaking.small_shm import with_small_shm

MIB = 2**20


@functools.cache
def requests():
    traffic = soak_traffic.Traffic(FAMILIES["glm4v"], 1)
    return [traffic.next() for _ in range(60)]


def media(request):
    return (request.body["image_data"] or []) + (request.body["video_data"] or [])


def usage(**changes):
    return Usage(**{"memory": [900.0] * 100, "descriptors": [200, 201], "most_kept": 32 * MIB} | changes)


class TestTraffic(unittest.TestCase):
    """The soak itself takes minutes, and is run by hand."""

    def test_it_sends_every_kind_of_request(self):
        self.assertEqual({request.kind for request in requests()}, soak_traffic.KINDS.keys())

    def test_repeats_hold_earlier_images_and_clips(self):
        seen, again = set(), set()
        for request in requests():
            if request.repeats:
                self.assertTrue(seen & set(media(request)))
                again |= seen & set(media(request))
            seen.update(media(request))
        self.assertEqual({url.partition("/")[0] for url in again}, {"data:image", "data:video"})

    def test_new_and_repeated_media_are_both_cancelled(self):
        self.assertEqual({request.repeats for request in requests() if request.hang_up_after}, {False, True})


class TestVerdict(unittest.TestCase):
    GOOD = soak.Reply(200, [[-1.0, -2.0]])

    @parameterized.expand(
        [
            ("same", GOOD, 0),
            ("cancelled", soak.Reply("cancelled"), 0),
            ("other_logprobs", soak.Reply(200, [[-1.0, -2.5]]), 1),
            ("other_status", soak.Reply(500), 1),
            ("hang", soak.Reply("hang"), 1),
        ]
    )
    def test_replies(self, _, reply, faults):
        request = soak_traffic.Request("image", {}, False, None)
        self.assertEqual(len(soak.check_replies([request], [reply], [self.GOOD])), faults)

    @parameterized.expand(
        [
            ("memory", usage(memory=[5.0 * n for n in range(100)]), {"media_cache"}),
            ("descriptors", usage(descriptors=[200, 230]), {"media_cache"}),
            ("exceeded", usage(most_kept=32 * MIB + 1), {"media_cache"}),
            ("unchecked", usage(most_kept=0), {"media_cache"}),
            ("never used", usage(), {"encode_once"}),
        ]
    )
    def test_it_notices_trouble(self, words, ours, used):
        [fault] = soak.check_usage(ours, 32, used, expects_cache=True)
        self.assertIn(words, fault)

    def test_a_healthy_server_passes_with_and_without_the_cache(self):
        self.assertEqual(soak.check_usage(usage(), 32, {"media_cache"}, expects_cache=True), [])
        self.assertEqual(soak.check_usage(usage(most_kept=0), 32, {"triton"}, expects_cache=False), [])

    def test_the_oracle_has_the_same_fixes(self):
        self.assertEqual(soak.oracle_for("on,-fixes"), "off")
        self.assertEqual(soak.oracle_for("on,-fixes,+deep_grey"), "exact,+deep_grey")

    def test_it_counts_the_files_of_all_workers_of_one_server(self):
        shm, seen = Path(self.enterContext(tempfile.TemporaryDirectory())), Usage()
        for owner, size in (("70-71", 1), ("70-72", 2), ("60-70", 4)):
            (folder := shm / f"sglang_vl_fastpath-4026-{owner}-abc").mkdir()
            (folder / "item").write_bytes(bytes(size))
            (folder / "link").hardlink_to(folder / "item")
        seen.note_kept(kept_files(70, shm))
        shutil.rmtree(shm / "sglang_vl_fastpath-4026-70-71-abc")
        seen.note_kept(kept_files(70, shm))
        self.assertEqual((seen.most_kept, seen.evictions), (3, 2))


class TestSmallShm(unittest.TestCase):
    def test_only_the_command_sees_it(self):
        before = shutil.disk_usage("/dev/shm").total
        code = "import shutil; print(shutil.disk_usage('/dev/shm').total)"
        try:
            command = with_small_shm(5, [sys.executable, "-S", "-c", code])
        except OSError as refusal:
            self.skipTest(str(refusal))
        self.assertEqual(int(subprocess.check_output(command)), 5 * MIB)
        self.assertEqual(shutil.disk_usage("/dev/shm").total, before)

    def test_a_refusal_is_explained(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        with mock.patch.dict(os.environ, PATH=str(folder)):
            self.assertRaisesRegex(OSError, "No such file.*--shm-size 64m", with_small_shm, 64, ["true"])
            (folder / "unshare").write_text("#!/bin/sh\necho not permitted >&2; exit 1\n")
            (folder / "unshare").chmod(0o755)
            self.assertRaisesRegex(OSError, "user namespaces: not permitted", with_small_shm, 64, ["true"])
