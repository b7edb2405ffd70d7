"""The `ops` command."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sglang_vl_fastpath.commands.bench import (
    index_cases,
    kernel_cases,
    media_cases,
    scheduler_cases,
    tower_cases,
)
from sglang_vl_fastpath.commands.bench.peers import PLAIN, has_sglang
from sglang_vl_fastpath.commands.bench.report import describe
from sglang_vl_fastpath.commands.bench.results import Results
from sglang_vl_fastpath.commands.bench.timing import Case, measure

OPS: dict[str, Callable[[torch.device], Iterator[Case]]] = {
    cases.__name__: cases
    for cases in (
        index_cases.get_rope_index,
        index_cases.get_rope_index_glm4v,
        index_cases.compute_cu_seqlens_from_grid_numpy,
        index_cases.vision_layout,
        kernel_cases.add_rms_norm,
        kernel_cases.add_layer_norm,
        kernel_cases.add_pos_embed,
        kernel_cases.patchify,
        media_cases.image_processor,
        media_cases.media_processor,
        media_cases.short_behind_long,
        scheduler_cases.decode_mrope,
        scheduler_cases.pad_tokens,
        tower_cases.tower,
        tower_cases.tower_whole,
    )
}
# These time whole towers or minutes of video, which on two cores takes longer than all the ops together.
SLOW_ON_A_CPU = ("short_behind_long", "tower", "tower_whole")


@torch.no_grad()
def run(
    results: Results,
    names: Sequence[str],
    device: torch.device,
    rounds: int | None,
    match: str,
    file: Path | None,
) -> None:
    """Saves to `file` after every case, since a kernel that hangs cannot be interrupted."""
    torch.manual_seed(0)
    logging.getLogger("sglang_vl_fastpath").setLevel(logging.WARNING)  # patches come and go every round
    if not has_sglang():
        results.notes.append(
            f"SGLang is not installed. The baseline is '{PLAIN}' (sglang_vl_fastpath.testing.reference), "
            "and the processor and tower cases are left out."
        )
    failed = []
    for name in names:
        try:
            for case in OPS[name](device):
                if match in case.size:
                    row, *more = measure(case, rounds)
                    results.rows += [row, *more]
                    if file:
                        results.save(file)
                    print(f"{row.name}, {row.case}: {describe(row)}", file=sys.stderr, flush=True)
        except Exception as error:  # time on a GPU is too dear to lose the other ops
            print(f"{name}: this op failed: {traceback.format_exc()}", file=sys.stderr)
            failed.append(name)
            results.notes.append(f"{name} failed: {error!r}"[:500])
    if failed:
        raise RuntimeError(f"these ops failed: {', '.join(failed)}")
