"""The media cache's files: their budget, their privacy, and their removal."""

import os
import random
import subprocess
import sys
import tempfile
import textwrap
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath.common import cache_limits, memory
from sglang_vl_fastpath.processor.cache import folders
from sglang_vl_fastpath.processor.cache import store as store_module
from sglang_vl_fastpath.processor.cache.store import Store, segment_of
from sglang_vl_fastpath.processor.inputs.digests import digest_bytes, digest_file
from support import TestCase

MIB = 1 << 20


def put(store, name, mebibytes=1.0):
    tensor = torch.full((int(mebibytes * MIB) // 1024, 512), len(name), dtype=torch.bfloat16)
    return store.put([name], tensor, f"note of {name}", store.epoch())


def bytes_in(folder):
    return 512 * sum({file.stat().st_ino: file.stat().st_blocks for file in folder.iterdir()}.values())


class TestStore(TestCase):
    def store(self, *args):
        self.addCleanup((store := Store(*args)).close)
        return store

    def test_the_least_recently_used_goes_first(self):
        store = self.store(4 * MIB)
        for name in ("a", "bb", "ccc"):
            put(store, name)
        store.get(["a"])
        put(store, "dddd")
        found = store.get(["a", "bb", "ccc", "dddd"])
        self.assertEqual((sorted(found), store.evictions), (["a", "ccc", "dddd"], 1))
        self.assertEqual((found["ccc"][0].unique().tolist(), found["ccc"][1]), ([3], "note of ccc"))
        self.assertEqual(store.size, bytes_in(store._folder.path))

    @parameterized.expand([(1,), (2,)])
    def test_what_was_hit_outlasts_a_scan(self, workers):
        stores = [self.store(8 * workers * MIB, workers) for _ in range(workers)]
        chat = ["a", "bb", "ccc", "dddd"]
        for name in chat:
            put(stores[0], name)
        stores[-1].get(chat)
        for number in range(160):
            put(stores[0], f"page {number}")
        self.assertIsNone(put(stores[0], "a long video", 6))
        self.assertEqual(sorted(stores[0].get([*chat, "page 0", "page 159"])), [*chat, "page 159"])
        self.assertLessEqual(bytes_in(stores[0]._folder.path), 8 * MIB)

    def test_what_was_hit_long_ago_gives_way_to_what_comes_again_now(self):
        store = self.store(8 * MIB)
        for number in range(20):
            put(store, f"old {number}")
            store.get([f"old {number}"])
        chat = ["a", "bb", "ccc", "dddd", "eeeee"]
        for name in chat:
            store.put([name], torch.ones(MIB // 4), None, store.epoch(), is_proven=True)
        for number in range(20):
            put(store, f"page {number}")
        self.assertEqual(sorted(store.get(chat)), chat)

    def test_room_is_not_used_while_another_thread_still_frees_it(self):
        store, is_removing, is_measured = self.store(4 * MIB), threading.Event(), threading.Event()
        put(store, "old", 3.5)

        def slow_unlink(paths, original=store_module._unlink):
            is_removing.set()
            is_measured.wait(0.3)
            original(paths)

        with mock.patch.object(store_module, "_unlink", slow_unlink), ThreadPoolExecutor(1) as pool:
            pool.submit(put, store, "a")
            is_removing.wait()
            put(store, "bb")
            size = bytes_in(store._folder.path)
            is_measured.set()
        self.assertLessEqual(size, 4 * MIB)
        self.assertEqual(sorted(store.get(["old", "a", "bb"])), ["a", "bb"])

    def test_an_entry_that_is_evicted_before_it_is_written_takes_no_room(self):
        store, sizes, rivals = self.store(4 * MIB), [], ["bb"]

        def late_write(path, data, original=store_module._write):
            if rivals:
                put(store, rivals.pop(), 3)
            original(path, data)
            sizes.append(bytes_in(store._folder.path))

        with mock.patch.object(store_module, "_write", late_write):
            self.assertIsNone(put(store, "a", 3))
        self.assertLessEqual(max(sizes), 4 * MIB)
        self.assertEqual(list(store.get(["a", "bb"])), ["bb"])

    def test_what_is_written_during_a_clear_is_counted(self):
        store = self.store(4 * MIB)

        def unlink(paths, original=store_module._unlink):
            original(paths)
            if paths:
                put(store, uuid.uuid4().hex)

        put(store, "a")
        with mock.patch.object(store_module, "_unlink", unlink):
            store.clear()
        self.assertTrue(0 < bytes_in(store._folder.path) <= store.size)

    def test_an_entry_expires_after_its_last_use_by_any_worker(self):
        first, second = (self.store(8 * MIB, 2) for _ in range(2))
        with mock.patch("time.time", return_value=0):
            for name in ("a", "bb"):
                os.utime(segment_of(put(first, name)), (0, 0))
        second.get(["bb"])
        self.assertAlmostEqual(first.expire(1000), 1000, delta=60)
        with mock.patch.object(os, "stat", side_effect=AssertionError("nothing is due")):
            first.expire(1000)
        self.assertEqual((list(first.get(["a", "bb"])), first.size), (["bb"], bytes_in(first._folder.path)))

    def test_what_is_above_the_budget_evicts_nothing(self):
        store = self.store(2 * MIB)
        put(store, "a")
        self.assertIsNone(put(store, "large", 2))
        self.assertEqual(list(store.get(["a", "large"])), ["a"])

    def test_only_the_owner_can_read(self):
        store = self.store(4 * MIB)
        put(store, "a")
        paths = [store._folder.path, *store._folder.path.iterdir()]
        self.assertEqual([path.stat().st_mode & 0o077 for path in paths], [0] * 5)

    def test_an_entry_holds_no_descriptor_and_outlives_its_eviction(self):
        store = self.store(2 * MIB)
        before = len(os.listdir("/proc/self/fd"))
        kept = [put(store, "a" * length) for length in range(1, 20)]
        self.assertEqual(len(os.listdir("/proc/self/fd")), before)
        self.assertFalse(segment_of(kept[0]).exists())
        self.assertEqual([tensor.unique().item() for tensor in kept], list(range(1, 20)))

    def test_workers_share_one_budget_their_entries_and_a_clear(self):
        one, other, another_server = self.store(6 * MIB, 2), self.store(6 * MIB, 2), self.store(6 * MIB)
        for number in range(10):
            for store in (one, other, another_server):
                put(store, f"{id(store)}-{number}")
        self.assertTrue(4 * MIB < bytes_in(one._folder.path) + bytes_in(other._folder.path) <= 6 * MIB)
        names = [f"{id(store)}-9" for store in (one, other, another_server)]
        self.assertEqual(sorted(one.get(names)), sorted(names[:2]))
        before = other.epoch()
        one.clear()
        self.assertEqual((one.size, other.size, list(another_server.get(names))), (0, 0, names[2:]))
        self.assertIsNone(other.put(["late"], torch.ones(4), None, before))
        self.assertIsNotNone(put(other, "new"))

    def test_threads_never_read_another_entry_or_leave_a_file_behind(self):
        store = self.store(MIB)

        def work(seed):
            rng = random.Random(seed)
            for _ in range(300):
                name = "x" * rng.randint(1, 12)
                if rng.random() < 0.02:
                    store.clear()
                found = store.get([name])
                tensor = found[name][0] if found else put(store, name, 0.2)
                self.assertTrue(tensor is None or tensor[-1, -1] == len(name))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        self.assertLessEqual(bytes_in(store._folder.path), store.size)
        self.assertGreater(store.evictions, 0)

    @parameterized.expand(
        [(1 << 40, 1 << 40, 4 << 30), (64 * MIB, 1 << 40, 16 * MIB), (1 << 40, 10 << 30, 1 << 30)]
    )
    def test_the_default_budget(self, shared_memory, limit, expected):
        with mock.patch.dict(os.environ, {cache_limits.MEDIA: ""}):
            self.assertEqual(cache_limits.media_budget(shared_memory, limit), expected)


class TestRemoval(TestCase):
    def test_a_start_removes_the_folders_of_the_dead_alone(self):
        code = """
            from sglang_vl_fastpath.processor.cache.folders import Folder
            print((folder := Folder(1)).path, flush=True)
            input()
        """
        command = [sys.executable, "-c", textwrap.dedent(code)]
        killed, stopped, living = processes = [
            self.enterContext(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for _ in range(3)
        ]
        paths = [process.stdout.readline().strip() for process in processes]
        stopped.communicate("\n")
        self.assertEqual([os.path.isdir(path) for path in paths], [True, False, True])
        killed.kill()
        killed.wait()
        folders.sweep()
        self.assertEqual([os.path.isdir(path) for path in paths], [False, False, True])
        living.communicate("\n")


class TestMemoryLimit(TestCase):
    @parameterized.expand(
        [
            (
                "0::/a/b/c",
                {"a/memory.max": 5, "a/b/memory.max": 3, "a/b/c/memory.max": "max", "x/memory.max": 1},
                3,
            ),
            ("0::/", {"memory.max": 4, "a/memory.max": 1}, 4),
            (
                "0::/pod/box/job",
                {"memory.max": 7, "job/memory.max": 2},
                2,
            ),  # only the container's part is mounted
            ("0::/../other", {"memory.max": 7}, 7),
            ("5:cpu:/x\n4:memory,io:/slurm/job\n0::/x", {"memory/slurm/job/memory.limit_in_bytes": 6}, 6),
        ]
    )
    def test_the_least_above_the_process_counts(self, groups, limits, expected):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "groups").write_text(groups + "\n")
        for name, limit in limits.items():
            (file := folder / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{limit}\n")
        with mock.patch.multiple(memory, _MOUNT=folder / "mount", _GROUPS=folder / "groups"):
            self.assertEqual(memory.memory_limit(), expected)


class TestKeys(TestCase):
    @parameterized.expand(
        [(b"#EXTM3U\nclip.ts",), (b"ffconcat version 1.0",), (b"\n<?xml",), ("/dev/zero",), ("/none",)]
    )
    def test_what_does_not_hold_its_own_frames_has_no_digest(self, content):
        self.assertIsNone(
            digest_bytes(content) if isinstance(content, bytes) else digest_file(content).digest
        )
