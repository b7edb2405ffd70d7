"""The model sees a file as a viewer or a player shows it."""

import io
import random
import struct
import sys
from itertools import product
from unittest import mock

import pytest
from parameterized import parameterized
from PIL import Image, ImageOps

from sglang_vl_fastpath.processor.video import container as video_container
from sglang_vl_fastpath.processor.video import webp
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support.faults import serving
from support.fixes import FIXES, FixTestCase, features
from support.looks import (
    ShownTestCase,
    exif,
    ffmpeg,
    layout_of,
    needs_ffmpeg,
    quarters,
    shown_by_ffmpeg,
    with_the_matrix,
)

FAMILIES = TOWERS[1:]
# Four turns, and their mirror images
MATRICES = [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)] + [(0, b, c, 0) for b in (1, -1) for c in (1, -1)]
CODECS = {
    "libx264 -bf 2": (".mp4", ".mov", ".mkv", ".ts"),
    "libx265 -x265-params log-level=none:pools=none": (".mp4", ".mkv"),
    "libvpx": (".webm",),
    "libvpx-vp9": (".webm", ".mp4"),
    "mpeg2video": (".mpg", ".ts"),
    "mpeg4": (".avi", ".mp4"),
}


def random_clip(rng):
    """Its colours change places after a second, so a wrong start shows."""
    codec = rng.choice(list(CODECS))
    suffix, size, shape = rng.choice(CODECS[codec]), (352, 288), rng.choice(["1/1", "64/45", "8/11", "2/1"])
    frames = quarters(*size).tobytes() * 25 + ImageOps.flip(quarters(*size)).tobytes() * 50
    options = f"-c:v {codec} -g 25 -pix_fmt yuv420p -vf setsar={shape}"
    clip = ffmpeg(frames, options, suffix, f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r 25")
    recipe = [codec, suffix, shape]
    if suffix in (".mp4", ".mov", ".mkv", ".webm"):
        recipe += [
            cut := rng.choice(["", "-ss 1.2"]),
            aspect := rng.choice(["", "-aspect 2.35", "-aspect 1"]),
        ]
        clip = ffmpeg(clip, f"-c copy {aspect}", suffix, cut)
    if suffix in (".mp4", ".mov"):
        recipe.append(matrix := rng.choice(MATRICES))
        clip = with_the_matrix(clip, matrix)
    return clip, recipe


def tiff(*pages):
    """Each is an image and its own tags."""
    for image, tags in pages[1:]:
        image.encoderinfo = {"tiffinfo": tags}
    return encode_image(
        pages[0][0], "TIFF", tiffinfo=pages[0][1], save_all=True, append_images=[one for one, _ in pages[1:]]
    )


@needs_ffmpeg
class TestVideos(ShownTestCase):
    @parameterized.expand(FAMILIES)
    @pytest.mark.slow
    def test_any_container_codec_orientation_shape_and_cut(self, family):
        rng = random.Random(family)
        with serving(family, "on") as processor:
            for clip, recipe in (random_clip(rng) for _ in range(12)):
                with self.subTest(recipe):
                    self.assert_shown(processor, processor.prepared(videos=[clip]), shown_by_ffmpeg(clip))
            self.assertLessEqual({"mirrored_videos", "pixel_shape"}, parts.used())

    @parameterized.expand(["on", "on,-qwen_video_stream,-fixes,+mirrored_videos,+pixel_shape"])
    def test_all_eight_orientations_of_a_stretched_clip(self, setting):
        raw = "-f rawvideo -pix_fmt rgb24 -s 320x240 -r 2"
        clip = ffmpeg(quarters().tobytes() * 4, "-pix_fmt yuv420p -vf setsar=3/2", ".mp4", raw)
        with serving("qwen3_vl", setting) as processor:
            clips = [with_the_matrix(clip, matrix) for matrix in MATRICES]
            for one in clips:
                self.assert_shown(processor, processor.prepared(videos=[one]), shown_by_ffmpeg(one))
        self.assertEqual(len({layout_of(shown_by_ffmpeg(one)) for one in clips}), 8)

    @parameterized.expand(FAMILIES)
    def test_a_stretched_clip_has_the_size_and_the_limits_of_one_with_square_pixels(self, family):
        square = mp4_clip(512, 288, 8, fps=2)
        stretched = ffmpeg(mp4_clip(360, 288, 8, fps=2), "-c copy -aspect 16:9", ".mkv")
        with serving(family, "on") as processor:
            for limits in ({}, {"max_pixels": 60000}):
                found, expected = (
                    parts.grids(processor.prepared(videos=[one], video_config=limits))
                    for one in (stretched, square)
                )
                self.assertEqual(found, expected)


@needs_ffmpeg
class TestOldContainers(ShownTestCase):
    def test_avi_asf_and_dv(self):
        raw = "-f rawvideo -pix_fmt rgb24 -s 720x576 -r 25"
        with serving("qwen3_vl", "on") as processor:
            for codec, suffix in (
                ("ffv1", ".avi"),
                ("wmv2", ".wmv"),
                ("dvvideo", ".avi"),
                ("dvvideo", ".dv"),
            ):
                options = f"-c:v {codec} -pix_fmt yuv420p -aspect 16:9"
                clip = ffmpeg(quarters(720, 576).tobytes() * 4, options, suffix, raw)
                self.assert_shown(processor, processor.prepared(videos=[clip]), quarters(1024, 576))


class TestHeaders(FixTestCase):
    def test_a_mirrored_matroska_file(self):
        def element(name, content):
            return bytes.fromhex(name) + bytes([0x80 + len(content)]) + content

        track = element("ae", element("e0", element("7670", element("7673", struct.pack(">d", 180)))))
        file = (
            element("1a45dfa3", b"") + bytes.fromhex("18538067 01ffffffffffffff") + element("1654ae6b", track)
        )
        self.assertEqual(video_container.read_display(file, 0), (True, None))

    def test_no_damage_makes_it_raise(self):
        rng, sound = random.Random(0), mp4_clip(32, 32, 2)
        for _ in range(3000):
            clip = bytearray(
                rng.choice([sound, b"\x1aE\xdf\xa3\x80\x18S\x80g\xff\x16T\xaek\xff\xae\xff\xe0\xff" + sound])
            )
            for _ in range(rng.randint(1, 30)):
                clip[rng.randrange(len(clip))] = rng.choice([0, 1, 255, rng.randrange(256)])
            self.assertIsInstance(
                video_container.read_display(bytes(clip[: rng.choice([None, rng.randrange(len(clip))])]), 0),
                tuple,
            )


class TestImages(ShownTestCase):
    @parameterized.expand(FAMILIES)
    def test_a_photo_is_upright_whatever_its_other_tags(self, family):
        with serving(family, "on") as processor:
            for orientation, form in product(range(1, 9), ("JPEG", "PNG", "WEBP")):
                sound = encode_image(quarters(), form, exif=exif(orientation, (296, 3, 1, b"\2")))
                photo = encode_image(quarters(), form, exif=exif(orientation))
                for given in (sound, photo, Image.open(io.BytesIO(photo))):
                    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(sound)))
                    self.assert_shown(processor, processor.prepared([given]), expected)
            self.assertIn("upright_photos", parts.used())

    @parameterized.expand(FAMILIES)
    def test_a_fax_has_its_pages_shape(self, family):
        stored, sideways = quarters(432, 288), Image.Exif()
        sideways[274] = 6
        in_centimetres = {"resolution_unit": 3, "x_resolution": 80, "y_resolution": 38.5}
        page = quarters(432, 600)
        cases = [
            (encode_image(stored, "TIFF", dpi=(204, 98)), page),
            (encode_image(stored, "TIFF", **in_centimetres), page),
            (encode_image(stored, "PNG", dpi=(204, 98)), page),
            (encode_image(stored, "TIFF", dpi=(204, 98), exif=sideways), page.rotate(-90, expand=True)),
            (encode_image(stored, "TIFF", dpi=(150, 300)), quarters(864, 288)),
            (encode_image(stored, "JPEG", dpi=(300, 72)), stored),  # which no viewer stretches
        ]
        with serving(family, "on") as processor:
            for file, expected in cases:
                self.assert_shown(processor, processor.prepared([file]), expected)
            self.assert_shown(processor, processor.prepared(videos=[[cases[0][0]] * 2]), page)
            [(_, h, w)] = parts.grids(processor.prepared([cases[0][0]], images_config={"max_pixels": 120000}))
            self.assertTrue(w < h and h * w * processor.family.patch_size**2 <= 120000)

    @parameterized.expand(FAMILIES)
    def test_each_page_is_an_image_and_a_thumbnail_is_none(self, family):
        def page(seed=0, size=(320, 256), **tags):
            return picture(*size, seed), {int(key[1:]): value for key, value in tags.items()}

        with serving(family, "on") as processor:
            expected = features(processor.prepared([tiff(page())]))
            thumbnails = [page(1, (80, 64)), page(1, (300, 300), _254=1)]
            for pages in (*([page(), one] for one in thumbnails), [page(1, (80, 64), _254=1), page()]):
                assert_identical(features(processor.prepared([tiff(*pages)])), expected)
            for pages in (
                [page(), page(1), page(2, (100, 300))],
                [page(), page(1, (80, 64), _254=2), page(2)],
            ):
                found = processor.prepared([tiff(page()), tiff(*pages)])
                apart = processor.prepared([tiff(one) for one in (page(), *pages)])
                assert_identical(found, apart)
            half = tiff(page(size=(800, 1100)), page(1, (400, 550)))
            self.assertEqual(len(processor.prepared([half])["items"]), 2)
            self.assertRaisesRegex(ValueError, "2 pages", processor.prepared, videos=[half])
            stereo = encode_image(
                picture(320, 256), "MPO", save_all=True, append_images=[picture(320, 256, 1)]
            )
            self.assertEqual(len(processor.prepared([stereo])["items"]), 1)

    @parameterized.expand(
        [
            *((family, "on", {}) for family in FAMILIES),
            ("qwen3_vl", "exact,+tiff_pages", {}),
            ("qwen3_vl", "on", {"mm_preprocess_cache_size_mb": 64}),
        ]
    )
    def test_pages_in_text_and_in_ids(self, family, setting, options):
        pages = [(picture(320, 256, seed), {}) for seed in range(3)]
        with serving(family, setting, **options) as processor:
            expected = processor.prepared([tiff(page) for page in pages])
            text = processor.family.prompt(1)
            for prompt in (text, text, processor.sglang._tokenizer.encode(text)):
                found = processor.prepared([tiff(*pages)], text=prompt)
                assert_identical(
                    (features(found), found["input_ids"]), (features(expected), expected["input_ids"])
                )
                self.assertEqual(len({item["pad_value"] for item in found["items"]}), 3)
            expanded = processor.prepared([tiff(pages[0])])["input_ids"]
            if setting == "on":
                self.assertRaisesRegex(
                    ValueError, "3 pages.*no room", processor.prepared, [tiff(*pages)], text=expanded
                )

    @parameterized.expand([("unmarked", {}, 2), ("marked", {254: 2}, 1), ("numbered", {297: (0, 3)}, 1)])
    def test_a_document_that_breaks_off_is_refused(self, _, tags, whole_pages):
        pages = [(picture(320, 256, seed), tags) for seed in range(3)]
        cut = tiff(*pages)[: len(tiff(*pages[:whole_pages])) + 16]
        with serving("qwen3_vl", "on") as processor:
            self.assertRaisesRegex(ValueError, "later pages are damaged", processor.prepared, [cut])

    def test_a_photo_with_an_unreadable_entry_after_it_is_served(self):
        photo = picture(320, 256), {}
        cut = tiff(photo, (picture(80, 64), {}))[: len(tiff(photo)) + 16]
        with serving("qwen3_vl", "on") as processor:
            assert_identical(*(features(processor.prepared([file])) for file in (cut, tiff(photo))))

    def test_pages_are_within_the_usual_limits(self):
        scan = tiff((picture(400, 352), {}), *[(picture(640, 480), {})] * 3)  # each page has its own size
        limits = {
            "4 images": {"limit_mm_data_per_request": {"image": 3}},
            "1032 tokens": {"context_length": 1000},
        }
        for cause, options in limits.items():
            with (
                serving("qwen3_vl", "on", **options) as processor,
                mock.patch("PIL.TiffImagePlugin.TiffImageFile.load", side_effect=AssertionError),
            ):
                self.assertRaisesRegex(ValueError, cause, processor.prepared, [scan])

    @parameterized.expand(FAMILIES)
    def test_an_iphones_photo(self, family):
        import pillow_heif

        pillow_heif.from_pillow(quarters()).save(file := io.BytesIO())
        with serving(family, "on,-media_cache") as processor:
            self.assert_shown(processor, processor.prepared([file.getvalue()]), quarters())
            without = {name: one for name, one in Image.OPEN.items() if name != "HEIF"}
            with (
                mock.patch.dict(sys.modules, pillow_heif=None),
                mock.patch.multiple(Image, OPEN=without, ID=list(without)),
            ):
                self.assertRaisesRegex(ValueError, "HEIC.*pillow-heif", processor.prepared, [file.getvalue()])


class TestAnimations(ShownTestCase):
    @parameterized.expand(product(FAMILIES, (250, [100] * 4 + [1200] * 4)))
    def test_a_webp_is_the_video_that_a_gif_is(self, family, duration):
        first, *rest = (picture(160, 120, seed).quantize(64).convert("RGB") for seed in range(8))
        options = {"save_all": True, "append_images": rest, "duration": duration, "lossless": True}
        gif, animated = (encode_image(first, form, **options) for form in ("GIF", "WEBP"))
        with serving(family, "on") as processor:
            found, expected = (processor.prepared(videos=[one]) for one in (animated, gif))
            self.assertIn("animated_webp", parts.used())
            self.assertRaises(ValueError, processor.prepared, videos=[animated[: len(animated) // 2]])
        assert_identical((found["input_ids"], features(found)), (expected["input_ids"], features(expected)))

    def test_a_webp_that_would_take_too_long_is_refused(self):
        first, *rest = (picture(160, 120, seed) for seed in range(8))
        clip = encode_image(first, "WEBP", save_all=True, append_images=rest)
        with serving("glm4v", "on") as processor, mock.patch.object(webp, "_MOST_PIXELS", 7 * 160 * 120):
            self.assertRaisesRegex(ValueError, "WebP .* 8 frames", processor.prepared, videos=[clip])

    @parameterized.expand(product(("glm4v", "glm46v", "qwen3_vl"), (1, 2, 3)))
    def test_a_clip_of_a_few_frames(self, family, frames):
        with serving(family, "on") as processor:
            [(steps, _, _)] = parts.grids(processor.prepared(videos=[mp4_clip(160, 120, frames)]))
            self.assertEqual((steps, "short_videos" in parts.used() & FIXES), (1, family == "glm46v"))
