"""Inputs for single steps of SGLang's scheduler, made of its own classes."""

import random
from array import array
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

Decoding = Sequence[tuple[Any, int]]  # each request's media, or None, and its length


def decoding_requests(count: int, rng: random.Random, text_share: float = 0.25) -> Decoding:
    from sglang.srt.managers.mm_utils import MultimodalInputs

    requests = []
    for _ in range(count):
        prompt = rng.randint(50, 900)
        inputs = MultimodalInputs(
            mm_items=[],
            mrope_positions=torch.randint(prompt, (3, prompt)),
            mrope_position_delta=torch.tensor([[rng.randint(-prompt + 1, 30)]]),
        )
        requests.append((None if rng.random() < text_share else inputs, prompt + rng.randint(1, 99)))
    return requests


def decode_step(
    requests: Decoding, device: torch.device | str, ahead: int = 0, drafts: int = 0
) -> Callable[[], torch.Tensor]:
    """Computes the batch's positions, for `drafts` speculative tokens each if that is not 0.

    The lengths on the device are `ahead` of those on the host.
    """
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    step = ForwardBatch.__new__(ForwardBatch)
    step.seq_lens_cpu = torch.tensor([length for _, length in requests])
    step.seq_lens = (step.seq_lens_cpu + ahead).to(device)
    step.spec_info = SimpleNamespace(
        positions=(step.seq_lens_cpu[:, None] + torch.arange(drafts)).flatten().to(device)
    )
    runner = SimpleNamespace(device=device)
    batch = SimpleNamespace(multimodal_inputs=[inputs for inputs, _ in requests], spec_info=step.spec_info)

    def run() -> torch.Tensor:
        (step.compute_spec_mrope_positions if drafts else step._compute_mrope_positions_decode)(runner, batch)
        return step.mrope_positions

    return run


def prompt_to_pad(items: Sequence[tuple[str, int, int]]) -> tuple[array, Any]:
    """The ids and inputs of a prompt. Each item is its modality, its number of spans, and their length."""
    from sglang.srt.managers.mm_schedule import MultimodalDataItem
    from sglang.srt.managers.mm_utils import Modality, MultimodalInputs

    ids, made = array("q", [7] * 3), []
    for number, (modality, spans, length) in enumerate(items):
        starts = range(len(ids), len(ids) + spans * (length + 6), length + 6)
        ids.extend(([1] * length + [7] * 6) * spans)
        offsets = [(start, start + length - 1) for start in starts]
        made.append(MultimodalDataItem(modality=Modality[modality], offsets=offsets, hash=number + 1))
        made[-1].set_pad_value()
    return ids, MultimodalInputs(mm_items=made, im_token_id=1, video_token_id=1)
