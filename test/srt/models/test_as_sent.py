"""Data URLs and options as clients write them, and what a client is told of media that cannot be read."""

import base64
import http.server
import io
import os
import socket
import threading
from itertools import product
from unittest import mock
from urllib.parse import quote

import av
import numpy as np
from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.faults import numbered_clip, serving
from support.fixes import FixTestCase, features, is_old_line

FAMILIES = TOWERS[1:]


def loosely(content, kind):
    content += bytes(-(len(content) + 1) % 3)  # so that it has padding
    text, lines = base64.b64encode(content).decode(), base64.encodebytes(content).decode()
    spellings = [lines, lines.replace("\n", "\r\n"), text.rstrip("="), f" {text}\n", quote(text, safe="")]
    heads = [f"data:{kind};codecs=vp8,opus;base64,", f'data:{kind};codecs="avc1.42E01E, mp4a.40.2"; BASE64,']
    return content, [
        *(f"data:{kind};base64,{one}" for one in spellings),
        *(one + text for one in heads),
        lines,
    ]


def sound_alone():
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


class TestDataUrls(FixTestCase):
    @parameterized.expand(
        [*((family, {}) for family in FAMILIES), ("qwen3_vl", {"mm_preprocess_cache_size_mb": 64})]
    )
    def test_base64_is_read_as_a_browser_reads_it(self, family, options):
        files = {
            "images": (encode_image(picture(140, 112)), "image/jpeg"),
            "videos": (mp4_clip(96, 64, 4, 2), "video/webm"),
        }
        with serving(family, "on", **options) as processor:
            for field, file in files.items():
                content, urls = loosely(*file)
                expected = features(processor.prepared(**{field: [data_url(content)]}))
                self.assertEqual("loose_base64" in parts.used(), field == "videos")
                for url in urls:
                    assert_identical(features(processor.prepared(**{field: [url]})), expected, url[:60])
                for wrong in (urls[0].replace("A", "!"), "data:;base64,A", "data:;base64,AA=A"):
                    self.assertRaisesRegex(ValueError, "base64", processor.prepared, **{field: [wrong]})

    @parameterized.expand(FAMILIES)
    def test_a_sequence_of_jpegs_with_parameters_and_line_breaks(self, family):
        frames = [encode_image(picture(140, 112, seed)) for seed in range(4)]
        bare, wrapped = (
            ",".join(write(one).decode() for one in frames)
            for write in (base64.b64encode, base64.encodebytes)
        )
        with serving(family, "on") as processor:
            expected = processor.prepared(videos=[f"data:video/jpeg;base64,{bare}"])
            for url in (f"data:video/jpeg;charset=utf-8;base64,{bare}", f"data:VIDEO/JPEG;base64,{wrapped}"):
                assert_identical(processor.prepared(videos=[url]), expected)


class TestOptions(FixTestCase):
    @parameterized.expand(FAMILIES)
    def test_low_detail_costs_no_more_than_512_by_512(self, family):
        from sglang.srt.managers.io_struct import ImageData

        with serving(family, "on") as processor:

            def patches(size, detail):
                return np.prod(
                    grids(processor.prepared([ImageData(data_url(encode_image(picture(*size))), detail)]))
                )

            for size in ((896, 640), (530, 530), (2000, 150), (513, 1100)):
                self.assertTrue(0.7 < patches(size, "low") / patches((512, 512), "auto") <= 1, size)
                self.assertEqual(patches(size, "high"), patches(size, "auto"))
            self.assertEqual(patches((400, 300), "low"), patches((400, 300), "auto"))

    def test_detail_in_a_list_and_over_the_requests_own(self):
        from sglang.srt.managers.io_struct import ImageData

        url = data_url(encode_image(picture(896, 640)))
        low, high = [1, 26, 36], [1, 40, 56]
        with serving("qwen3_vl", "on") as processor:
            listed = processor.prepared([url] * 3, images_config={"detail": ["low", None, "high"]})
            self.assertEqual(grids(listed), [low, high, high])
            own = [ImageData(url, "high"), ImageData(url, "auto")]
            self.assertEqual(grids(processor.prepared(own, images_config={"detail": "low"})), [high, low])

    @parameterized.expand((*FAMILIES, "glm46v"))
    def test_transformers_options_with_a_plain_meaning(self, family):
        with serving(family, "on") as processor:

            def video(clip, **options):
                return processor.prepared(videos=[clip], mm_processor_kwargs=options)

            clip, side = numbered_clip(21), 2 * processor.family.patch_size
            assert_identical(video(clip, num_frames=6), video(clip, nframes=6))
            self.assertEqual(self.numbers_of(family, video(clip, do_sample_frames=False)), [*range(21), 20])
            self.assertEqual(grids(video(clip, min_frames=16))[0][0], 8)
            self.assertEqual(
                grids(video(mp4_clip(5 * side, 4 * side, 8, 2), do_resize=False))[0][1:], [8, 10]
            )
            image = [encode_image(picture(12 * side, 9 * side))] * 3
            mean = list(processor.sglang._processor.image_processor.image_mean)
            usual = {
                "do_resize": False,
                "do_rescale": "true",
                "crop_size": 224,
                "image_mean": mean,
                "do_pad": False,
                "resample": 3,
            }
            assert_identical(processor.prepared(image, mm_processor_kwargs=usual), processor.prepared(image))

    @parameterized.expand(product(("qwen3_vl", "glm4v"), ("images", "videos")))
    def test_the_others_are_refused_by_name(self, family, field):
        media = {field: [encode_image(picture(330, 250)) if field == "images" else numbered_clip(21)]}
        wrong = {
            "do_resize": False,
            "do_normalize": False,
            "image_std": [1, 1, 1],
            "resample": 0,
            "patch_size": 8,
        }
        wrong |= (
            {"video_metadata": {"fps": 3}, "do_sample_frames": False}
            if field == "videos"
            else {"do_center_crop": True}
        )
        with serving(family, "on", mm_process_config={"video": {"max_frames": 8}}) as processor:
            for name, value in wrong.items():
                self.assertRaisesRegex(
                    ValueError, name, processor.prepared, **media, mm_processor_kwargs={name: value}
                )


class TestErrors(FixTestCase):
    def setUp(self):
        super().setUp()
        server = self.enterContext(
            http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}/a.jpg"

    @parameterized.expand(FAMILIES)
    def test_each_names_the_item_and_the_cause(self, family):
        sound = {"images": encode_image(picture(64, 64)), "videos": mp4_clip(64, 64, 4)}
        missing = "no such file" if is_old_line() else "--allow-local-media-files"
        cases = [(field, "/no/such/file.jpg", missing) for field in sound]
        cases += [
            (field, self.url, "HTTP 501" if is_old_line() else "--allowed-media-domains") for field in sound
        ]
        cases += [("videos", data_url(sound_alone(), "video/mp4"), "no picture track")]
        cases += [("images", data_url(b"%PDF" * 99), "no image format")]
        options = {} if is_old_line() else {"allow_local_media_files": False}
        with serving(family, "on", **options) as processor:
            for field, item, cause in cases:
                with (
                    self.subTest(cause),
                    self.assertRaisesRegex(
                        ValueError, f"{field[:-1].upper()}.* index 1: .*({cause})"
                    ) as found,
                ):
                    processor.prepared(**{field: [sound[field], item]})
                self.assertNotIn(item[-12:], str(found.exception))

    @parameterized.expand(product(("qwen3_vl", "glm4v"), ("images", "videos")))
    def test_the_cause_is_the_true_one(self, family, field):
        large = parts.scratch() / "large.jpg"
        large.write_bytes(bytes(2 << 20))
        stalled = self.enterContext(socket.create_server(("127.0.0.1", 0)))  # it accepts, and never answers
        causes = {
            str(parts.scratch() / "gone.png"): "no such file",
            (parts.scratch() / "gone.mp4").as_uri(): "no such file",
            f"http://127.0.0.1:{stalled.getsockname()[1]}/a": "timed out",
        }
        options = {"media_url_max_file_size_mb": 1}
        if not is_old_line():  # which reads any file
            options |= {"allow_local_media_files": True, "allow_private_media_hosts": True}
            causes[str(large)] = "--media-url-max-file-size-mb"
        self.enterContext(mock.patch.dict(os.environ, REQUEST_TIMEOUT="1"))
        with serving(family, "on", **options) as processor:
            for item, cause in causes.items():
                self.assertRaisesRegex(
                    ValueError, f"^(?!.*--allow).*{cause}", processor.prepared, **{field: [item]}
                )
