"""Runs the trial for a server, and reports it."""

import copy
import logging
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from sglang_vl_fastpath.commands.measure import sides, verdict
from sglang_vl_fastpath.commands.measure.trial import IMAGES, Trial
from sglang_vl_fastpath.common.determinism import why_exact
from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.patcher.settings import mode_of
from sglang_vl_fastpath.telemetry.log import logger


@torch.no_grad()
def measure(
    server: sides.Subject, model_config: Any, setting: str, flags: Sequence[str], deadline: float
) -> int:
    """Exits with 1 if a side differs from stock, and with 2 if nothing could be measured."""
    logging.getLogger("sglang").setLevel(logging.ERROR)
    logger.handlers[0].setLevel(logging.ERROR)  # the table says which patches do not run
    must_be_exact = mode_of(setting) == "exact" or why_exact() is not None
    config = copy.deepcopy(model_config.hf_config.vision_config)
    config.num_dummy_heads = 0  # those only pad a sharded tower
    trial = Trial(TOWERS[server.tower], config, model_config.dtype, deadline)
    try:
        trial.run(server.attention, sides.levels(server, must_be_exact), tries_backends=not must_be_exact)
    except Exception as error:
        print(f"Nothing could be measured, since SGLang's own tower fails here: {error!r}", file=sys.stderr)
        return 2
    stock = trial.sides[0]
    if stock not in trial.seconds or stock in trial.problems:
        why = trial.problems.get(stock, "this device is too slow for three minutes")
        print(f"Nothing could be measured: {why}.", file=sys.stderr)
        return 2

    print("\nThe tower alone, with random weights. Times are in ms: the median, and the range.\n")
    print(verdict.table(trial.sides, trial.seconds, trial.problems, list(trial.images)))
    for note in _notes(server, trial, must_be_exact):
        print(f"\n{textwrap.fill(note, 100)}")
    best = verdict.winner(trial.sides, trial.seconds, trial.problems)
    print(f"\nThe winner is {best.level.label} with {best.backend}. Start your server with:\n")
    print(verdict.command(best, stock.backend, server.tower, setting, flags))
    return int(any(problem.startswith("DIFFERS") for problem in trial.problems.values()))


def _notes(server: sides.Subject, trial: Trial, must_be_exact: bool) -> list[str]:
    notes = ["The speed-up is the geometric mean over the images. A request gains less, since it does more."]
    if left_out := [name for name in IMAGES if name not in trial.images]:
        notes.append(f"There was no time for {' and '.join(left_out)} on this device.")
    if must_be_exact:
        notes.append(
            "Your setting or flags ask for exact answers, so nothing that rounds differently was tried."
        )
    elif server.is_sharded:
        notes.append(
            "Your flags shard the tower, and a whole one was timed. A sharded tower gets no graphs, "
            "so +tower_graph was not tried."
        )
    return notes
