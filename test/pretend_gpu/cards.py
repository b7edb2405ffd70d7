from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_gib: int
    attention: str  # the back end that SGLang picks for the towers
    rocm_arch: str = ""


CARDS = {
    "h100": Card("H100", (9, 0), 80, "VisionFlash3Attention"),
    "b200": Card("B200", (10, 0), 180, "VisionFlash4Attention"),
    "l40s": Card("L40S", (8, 9), 48, "VisionTritonAttention"),
    "rocm": Card("MI300X without AITER", (9, 4), 192, "VisionTritonAttention", "gfx942"),
}
