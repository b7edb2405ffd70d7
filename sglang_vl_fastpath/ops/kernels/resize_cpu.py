"""Resizes one 8-bit frame with separable filters, in float32 and with the very roundings of torch's sums."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from sglang_vl_fastpath.ops.kernels.memory import compile_serial, pointer_to

# After a sum's first product, torch's x86 builds round the products in groups of so many, and fuse the rest.
_GROUP = 4


@intrinsic
def _fused_multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), generate


def compile_kernel(rows_a_block: int) -> Any:
    """torch works out one sum at a time. Here the same sums run side by side, and so are vectorised."""
    bytes_at = pointer_to(types.uint8)
    floats_at = pointer_to(types.float32)
    indices_at = pointer_to(types.int64)
    lanes = 3 * rows_a_block

    @compile_serial("void(intp, intp, intp, UniTuple(intp, 4), intp)", keeps_rounding=True)
    def filter_rows(
        out_address: int, rows_address: int, width: int, taps: tuple[int, int, int, int], index: int
    ) -> None:
        """Writes output row `index`, a weighted sum of consecutive rows. `taps` is `Filter.arguments`."""
        out, rows, weights = floats_at(out_address), floats_at(rows_address), floats_at(taps[2])
        first, count = indices_at(taps[0])[index], indices_at(taps[1])[index]
        for x in range(width):
            out[x] = 0
        for tap in range(count):
            weight, start = weights[index * taps[3] + tap], (first + tap) * width
            if tap <= (count - 1) // _GROUP * _GROUP:
                for x in range(width):
                    out[x] += rows[start + x] * weight
            else:
                for x in range(width):
                    out[x] = _fused_multiply_add(rows[start + x], weight, out[x])

    @compile_serial("void(UniTuple(intp, 5), UniTuple(intp, 4), UniTuple(intp, 4), UniTuple(intp, 4))")
    def resize(
        addresses: tuple[int, int, int, int, int],
        sizes: tuple[int, int, int, int],
        across: tuple[int, int, int, int],
        down: tuple[int, int, int, int],
    ) -> None:
        frame_address, out_address, columns_address, sums_address, narrow_address = addresses
        frame, columns = bytes_at(frame_address), floats_at(columns_address)
        sums, narrow = floats_at(sums_address), floats_at(narrow_address)
        height, width, new_height, new_width = sizes

        for top in range(0, height, rows_a_block):
            rows = min(rows_a_block, height - top)
            for x in range(width):  # a block is transposed, so that a column's pixels are neighbours
                for row in range(rows):
                    source = ((top + row) * width + x) * 3
                    for channel in range(3):
                        columns[x * lanes + 3 * row + channel] = frame[source + channel]
            for x in range(new_width):
                filter_rows(sums_address, columns_address, lanes, across, x)
                for row in range(rows):
                    for channel in range(3):
                        narrow[(channel * height + top + row) * new_width + x] = sums[3 * row + channel]

        row_bytes = 4 * new_width
        for channel in range(3):
            plane = narrow_address + channel * height * row_bytes
            for y in range(new_height):
                filter_rows(out_address + (channel * new_height + y) * row_bytes, plane, new_width, down, y)

    return resize
