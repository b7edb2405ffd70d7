"""From uint8 pixels to patches in one pass, through a table of 256 values for each of three channels."""

from typing import Any

from numba import types

from sglang_vl_fastpath.ops.kernels.memory import compile_serial, pointer_to


def compile_kernel(item_size: int, patch: int) -> Any:
    """Values are only moved, so one variant serves every type of `item_size` bytes."""
    bytes_at = pointer_to(types.uint8)
    values_at = pointer_to({1: types.uint8, 2: types.uint16, 4: types.uint32}[item_size])

    @compile_serial(
        "void(intp, intp, intp, UniTuple(intp, 4), UniTuple(intp, 4), UniTuple(intp, 2), intp, intp)"
    )
    def patchify(
        out_address: int,
        pixels_address: int,
        table_address: int,
        shape: tuple[int, int, int, int],
        strides: tuple[int, int, int, int],
        sizes: tuple[int, int],
        start: int,
        stop: int,
    ) -> None:
        out, pixels, table = values_at(out_address), bytes_at(pixels_address), values_at(table_address)
        frames, _, height, width = shape
        frame_stride, channel_stride, row_stride, column_stride = strides
        merge, temporal = sizes
        area = patch * patch
        plane = temporal * area
        bands = height // (patch * merge)
        patches_in_band = width // patch * merge

        for band in range(start, stop):  # one row of merge blocks in one time step
            for index in range(patches_in_band):
                top = (band % bands * merge + index // merge % merge) * patch
                left = (index // (merge * merge) * merge + index % merge) * patch
                for slot in range(temporal):
                    frame = band // bands * temporal + slot
                    first = (band * patches_in_band + index) * 3 * plane + slot * area
                    if frame >= frames:  # the last frame fills its time step
                        for channel in range(3):
                            to = first + channel * plane
                            for i in range(area):
                                out[to + i] = out[to - area + i]
                        continue
                    for y in range(patch):
                        source = frame * frame_stride + (top + y) * row_stride + left * column_stride
                        to = first + y * patch
                        for i in range(patch):
                            at = source + i * column_stride
                            red = table[pixels[at]]
                            green = table[256 + pixels[at + channel_stride]]
                            blue = table[512 + pixels[at + 2 * channel_stride]]
                            out[to + i] = red
                            out[to + plane + i] = green
                            out[to + 2 * plane + i] = blue

    return patchify
