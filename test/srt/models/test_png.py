"""The PNG decoder gives Pillow's very pixels, and refuses what Pillow refuses."""

import io
import random
import struct
import zlib
from itertools import product
from unittest import mock

import numpy as np
from parameterized import parameterized
from PIL import Image, PngImagePlugin

from sglang_vl_fastpath.processor.image import png
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.samples import encode_image, picture
from support import TestCase, needs_sglang, outcome
from support.faults import serving


def chunk(kind, data):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))


def chunks(content):
    at, found = 8, []
    while at < len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        found.append((kind, content[at + 8 : at + 8 + length]))
        at += length + 12
    return found


def joined(some):
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*one) for one in some)


def by_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def variants():
    scene, turned, notes = picture(150, 110), Image.Exif(), PngImagePlugin.PngInfo()
    turned[274] = 6
    notes.add(b"gAMA", struct.pack(">I", 20000))
    notes.add(b"sBIT", bytes([5, 5, 5]))
    clear = scene.convert("RGBA")
    clear.putalpha(scene.getchannel("R"))
    plain = encode_image(scene, "PNG")
    deep = zlib.compress(
        b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.asarray(scene, int) * 251)
    )
    return {
        **{mode: encode_image(scene.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
        "clear": encode_image(clear, "PNG"),
        "16 bits": joined(
            [(b"IHDR", struct.pack(">2I5B", 150, 110, 16, 2, 0, 0, 0)), (b"IDAT", deep), (b"IEND", b"")]
        ),
        "a clear colour": encode_image(scene, "PNG", transparency=scene.getpixel((0, 0))),
        "gamma": encode_image(scene, "PNG", pnginfo=notes),
        "turned": encode_image(scene, "PNG", exif=turned),
        "turned at its end": joined([*chunks(plain)[:-1], (b"eXIf", turned.tobytes()[6:]), (b"IEND", b"")]),
        "animated": encode_image(scene, "PNG", save_all=True, append_images=[picture(150, 110, 1)]),
        "three rows": encode_image(picture(300, 3), "PNG"),
        "cut short": plain[:-200],
    }


def damaged(content, rng):
    """In the file, in a chunk under a right checksum, or in the rows under a right stream."""
    some, how = chunks(content), rng.choice(["file", "chunk", "rows", "order"])

    def changed(data):
        at = rng.choice([rng.randrange(len(data)), len(data) - 1 - rng.randrange(min(len(data), 8))])
        return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :], rng.randbytes(3) + data[at:]])

    if how == "file":
        return changed(content)
    if how == "order":
        some.insert(
            rng.randrange(4),
            rng.choice(
                [
                    *some,
                    (b"tEXt", b"a\0b"),
                    (b"IDAT", b""),
                    (b"ABCD", b""),
                    (b"fcTL", struct.pack(">5I2H2B", 0, 5, 5, 0, 0, 1, 1, 0, 0)),
                ]
            ),
        )
    elif how == "rows":
        some[1] = b"IDAT", zlib.compress(changed(zlib.decompress(some[1][1])))
    else:
        place = rng.randrange(2)
        some[place] = some[place][0], changed(some[place][1])
    return joined(some)


@needs_sglang
class TestPng(TestCase):
    @parameterized.expand(product(("qwen2_5_vl", "qwen3_vl", "glm4v"), (False, True)))
    def test_every_kind_of_file_gives_what_it_gives_through_pillow(self, family, with_fixes):
        found = []
        for setting in ("exact,+fixes,-png_decoder", "exact,+fixes") if with_fixes else ("off", "exact"):
            with serving(family, setting) as processor:
                results = {name: outcome(processor.prepared, [file]) for name, file in variants().items()}
                self.assertTrue(issubclass(results.pop("cut short"), ValueError))
                found.append(results)
                used = parts.used()
        assert_identical(*found)
        assert_identical(*(found[1][name]["positions"] for name in ("turned", "turned at its end")))
        self.assertIn("png_decoder", used)

    def test_which_files_it_takes(self):
        taken = {name for name, file in variants().items() if png.decode_plain(file) is not None}
        self.assertEqual(taken, {"RGB", "RGBA", "clear", "gamma", "three rows"})

    def test_whatever_it_takes_pillow_reads_alike(self):
        rng, taken = random.Random(0), 0
        sound = [encode_image(picture(19, 13).convert(mode), "PNG") for mode in ("RGB", "RGBA")]
        for _ in range(3000):
            if (pixels := png.decode_plain(content := damaged(rng.choice(sound), rng))) is not None:
                assert_identical(pixels, by_pillow(content), content.hex())
                taken += 1
        self.assertTrue(100 < taken < 1500, taken)

    def test_a_decompression_bomb_is_never_decoded(self):
        file = variants()["RGB"]
        with (
            mock.patch.object(Image, "MAX_IMAGE_PIXELS", 5000),
            serving("qwen3_vl", "on") as processor,
            mock.patch.object(png, "_decode") as decode,
        ):
            self.assertRaisesRegex(ValueError, "bombs", processor.prepared, [file])
        decode.assert_not_called()

    def test_a_library_that_does_not_load_leaves_pillow_and_says_so(self):
        self.enterContext(mock.patch.object(png, "_decode", side_effect=ImportError("another NumPy")))
        with self.assertLogs("sglang_vl_fastpath") as log, serving("qwen3_vl", "on") as processor:
            self.assertTrue(processor.prepared([variants()["RGB"]]))
            self.assertNotIn("png_decoder", parts.used())
        self.assertRegex(str(log.output), "png_decoder is not used.*another NumPy")
