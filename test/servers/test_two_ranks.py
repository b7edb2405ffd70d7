"""Tensor parallelism on real servers. The rarer ways to use two ranks are in their features' files."""

import pytest

from sglang_vl_fastpath.testing.server import IMPORT_FIRST
from support.kept import WATCH, conversation, folders_before_and_after_a_stop, work_during
from support.servers import (
    NO_CACHE,
    TWO_CORES,
    ServerTestCase,
    ask,
    ask_all,
    flush,
    images_only,
    passes_during,
    requests_for,
    right_answers_for,
    server_for,
    users_of,
)

FAMILY, FLAGS = "qwen3_vl", ("--tp-size", "2")


class TestTwoRanks(ServerTestCase):
    @classmethod
    def setUpClass(cls):
        with server_for(FAMILY, "off", *FLAGS, env=TWO_CORES) as stock:
            cls.answers = ask_all(stock, FAMILY)
            flush(stock)
            cls.conversations = [conversation(stock, FAMILY) for _ in range(2)]
            assert "sglang_vl_fastpath[" not in stock.log()

    def test_exact_on_new_and_repeated_media(self):
        with server_for(FAMILY, "exact", *FLAGS, env=TWO_CORES, prelude=WATCH) as server:
            self.assert_agree(ask_all(server, FAMILY), self.answers, "exact")
            self.assert_used(server, FAMILY, "exact", schedulers=2)
            flush(server)
            first, again = self.conversations
            self.assertEqual(conversation(server, FAMILY), first)
            self.assertEqual(work_during(server, lambda: conversation(server, FAMILY)), (again, []))
            self.assertEqual(folders_before_and_after_a_stop(server), (1, 0))

    @pytest.mark.rare
    @pytest.mark.also_on("older_sglang_rarely")
    def test_an_import_in_python_c_reaches_both(self):
        with server_for(FAMILY, None, *FLAGS, env=NO_CACHE, command=IMPORT_FIRST) as server:
            _, passes = passes_during(server, lambda: ask(server, requests_for(FAMILY)["video"]))
            self.assertEqual([round(one, 5) for one in passes], [1, 1])
            flush(server)
            found = ask_all(server, FAMILY)
            for stock in (images_only(self.answers, FAMILY), right_answers_for(FAMILY)):
                self.assert_agree(found, stock, "on")
            towers = [names for names in server.patches("using").values() if "qwen3_vl_layout" in names]
            expected = {"qwen3_vl_layout", "qwen3_vl_norm", "encode_once", "decode_mrope"}
            expected |= {"byte_pixels", "frame_slices", "embedding_cache"}
            self.assertEqual([names - {"pad_tokens"} for names in towers], [expected] * 2)
            self.assertEqual(users_of(server, "byte_pixels"), 3)
            moved = requests_for(FAMILY)["both"] | {"text": "So: " + requests_for(FAMILY)["both"]["text"]}
            self.assertEqual(passes_during(server, lambda: ask(server, moved))[1], [0, 0])
            self.assertIn("the position table is sharded", server.log())
            self.assertNotRegex(server.log(), r"sglang_vl_fastpath\[pid \d+\] WARNING")
