"""With their true times, long videos can pass the model's last position. The server must go on."""

import pytest

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, picture
from support.servers import ServerTestCase, server_for

FAMILY = FAMILIES["qwen2_5_vl"]
FLAGS = ("--mm-process-config", '{"video": {"min_pixels": 3136}}')
FLAGS += ("--preferred-sampling-params", '{"max_new_tokens": 600}')


def time_lapse(seconds_a_frame, seed=0):
    """Of 60 frames, whose last pair is at twice 58 times as many positions."""
    first, *rest = (picture(56, 56, seed + number) for number in range(60))
    clip = encode_image(first, "GIF", save_all=True, append_images=rest, duration=1000 * seconds_a_frame)
    return answers.request(FAMILY, [], [clip])


@pytest.mark.also_on("older_sglang_rarely")
class TestPositions(ServerTestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(server_for(FAMILY.name, "on", *FLAGS))

    def tearDown(self):
        self.server.post(
            "/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}
        ).raise_for_status()

    def test_an_answer_of_the_servers_default_length_ends_in_time(self):
        reply = self.server.post("/generate", time_lapse(563) | {"sampling_params": {"ignore_eos": True}})
        self.assertTrue(
            128 < reply.json()["meta_info"]["completion_tokens"] < 65536 - 2 * 58 * 563, reply.text
        )

    def test_a_sessions_second_time_lapse_is_refused(self):
        session = {"id": self.server.post("/open_session", {"capacity_of_str_len": 10000}).json()}
        first = self.server.post("/generate", time_lapse(300) | {"rid": "first", "session_params": session})
        second = self.server.post(
            "/generate", time_lapse(300, 99) | {"session_params": session | {"rid": "first"}}
        )
        self.assertEqual((first.status_code, second.status_code), (200, 400), second.text)
        self.assertIn("positions", second.text)
