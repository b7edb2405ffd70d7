"""Runs the selected patches against the installed stock code, and reports on each.

Exits with 1 on a mismatch, and with 2 if nothing could be checked.
"""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence

import torch

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import coverage
from sglang_vl_fastpath.commands import checkpoint
from sglang_vl_fastpath.commands.verify.checks import CHECKS, checks_for
from sglang_vl_fastpath.commands.verify.fix_checks import FIX_CHECKS
from sglang_vl_fastpath.commands.verify.patched import Patched
from sglang_vl_fastpath.telemetry.log import logger
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.environment import has_gpu

_POOL_MB = "64"


def _run(check: Callable[[Patched], None], patched: Patched) -> tuple[set[str], str | None]:
    """The patches that the check exercised, and how they failed, if they did."""
    try:
        check(patched)
    except AssertionError as mismatch:
        return patched.used, str(mismatch)
    except Exception as error:
        if patched.raised:
            traceback.print_exc()
            return patched.used, f"the patched code raised {error!r}"
        print(f"  cannot run here: {error!r}"[:400], file=sys.stderr)
        return set(), None
    return patched.used, None


@torch.no_grad()
def main(setting: str, flags: Sequence[str] = ()) -> int:
    warnings.simplefilter("ignore")
    logging.getLogger("sglang").setLevel(logging.ERROR)
    logger.handlers[0].setLevel(logging.ERROR)
    # Each processor builds a pool for `cuda_ipc`, and a live server may have most of the card.
    os.environ["SGLANG_MM_FEATURE_CACHE_MB"] = _POOL_MB
    parts.prepare_imports()
    model, engine = checkpoint.resolve(flags).model if flags else None, sglang_vl_fastpath._engine
    with parts.setting(setting):
        forecast = (
            coverage.for_model(engine, engine.forecast(True), model).rows if model else engine.forecast()
        )
    applying = {patch.name for patch in forecast if patch.state == "applies"}
    checks = CHECKS | FIX_CHECKS
    if model:
        checks = checks_for(model, applying) | {
            n: c for n, c in FIX_CHECKS.items() if n.split()[-1] in applying
        }

    outcomes: dict[str, str] = {}
    reasons: dict[str, str] = {}
    failed = False
    for name, check in checks.items() if applying else ():
        print(f"checking {name}", file=sys.stderr, flush=True)
        used, failure = _run(check, patched := Patched(setting))
        parts.release_the_card()
        reasons |= patched.reasons
        for patch in used & applying:
            if failure or patch not in outcomes:
                outcomes[patch] = f"MISMATCH in {name}: {failure}" if failure else "ok"
        if failure:
            failed = True
            print(f"  MISMATCH: {failure}", file=sys.stderr)

    print(f"\ndevice: {torch.cuda.get_device_name() if has_gpu() else 'CPU'}")
    for row in forecast:
        unchecked = f"not checked: {reasons.get(row.name, 'it did not run on this machine')}"
        fallback = unchecked if row.name in applying else f"{row.state}: {row.reason}"
        print(f"{row.name:22}{outcomes.get(row.name, fallback)}")
    if failed and outcomes:  # if no patch ran at all, SGLang itself does not work here
        print("\nA patch differs from stock. Switch it off with SGLANG_VL_FASTPATH=on,-NAME and report it.")
        return 1
    fixes = sum(row.kind == "fix" and row.name in outcomes for row in forecast)
    print(
        f"\n{len(outcomes) - fixes} patches agree with stock." if outcomes else "\nNothing could be checked."
    )
    if fixes:
        print(f"{fixes} fixes give the right result.")
    return 0 if outcomes else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
