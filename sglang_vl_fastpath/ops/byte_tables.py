"""The tables that turn 8-bit patches into the values which a processor would have made of them."""

import functools
from typing import NamedTuple

import torch

KEY = "fastpath_byte_table"  # in the data of an item whose feature is bytes


class Table(NamedTuple):
    values: torch.Tensor  # (3, 256): for each channel, each byte's value
    repeats: int  # how often a frame fills its time step: an image is sent once

    def pack(self) -> bytes:
        """As plain bytes, which every one of SGLang's transports carries, and its identities cover."""
        kind = str(self.values.dtype).removeprefix("torch.")
        return f"{kind} {self.repeats} ".encode() + self.values.view(torch.uint8).numpy().tobytes()


@functools.lru_cache(maxsize=16)
def unpack(packed: bytes, device: torch.device, dtype: torch.dtype | None = None) -> Table:
    """On `device`, and cast to `dtype` if there is one. Nobody may write to the values."""
    kind, repeats, data = packed.split(b" ", 2)
    values = torch.frombuffer(bytearray(data), dtype=getattr(torch, kind.decode())).view(3, 256).to(dtype)
    if device.type == "cuda":
        values = values.pin_memory()
    return Table(values.to(device, non_blocking=True), int(repeats))
