"""Shows a trial's times, picks the winner, and writes the command that starts a server with it."""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from statistics import geometric_mean, median

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands.measure.sides import STOCK, Side
from sglang_vl_fastpath.patcher.settings import VARIABLE, parse, wants_strict

Times = Mapping[Side, Mapping[str, Sequence[float]]]  # seconds, for each image

_WORTH_A_CHANGE = 1.03
_SECRETS = {"--api-key": "API_KEY", "--admin-api-key": "ADMIN_API_KEY"}


def table(sides: Sequence[Side], times: Times, problems: Mapping[Side, str], images: Sequence[str]) -> str:
    lines = [f"{'Back end':18}{'Setting':14}" + "".join(f"{name:28}" for name in images) + "Speed-up"]
    for side in sides:
        if side in problems or side not in times:
            cells = problems.get(side, "there was no time for it")
        else:
            spans = [[1e3 * pick(times[side][name]) for pick in (median, min, max)] for name in images]
            cells = "".join(f"{'{:.1f} ({:.1f} to {:.1f})'.format(*span):27} " for span in spans)
            cells += f"{_mean(times[sides[0]]) / _mean(times[side]):.2f}x"
        lines.append(f"{side.backend:18}{side.level.label:14}{cells}")
    return "\n".join(lines)


def winner(sides: Sequence[Side], times: Times, problems: Mapping[Side, str]) -> Side:
    """The first that is nearly the fastest. Stock comes last, since the default is `on`."""
    sound = [side for side in sides if side in times and side not in problems]
    fastest = min(_mean(times[side]) for side in sound)
    sound.sort(key=lambda side: side.level is STOCK)
    return next(side for side in sound if _mean(times[side]) <= fastest * _WORTH_A_CHANGE)


def command(side: Side, current_backend: str, tower: str, setting: str, flags: Sequence[str]) -> str:
    """The user's own setting and flags, with what the trial decides put in."""
    mode, switches = parse(setting, [patch.name for patch in PATCHES])
    tried = ("triton", "tower_graph", f"{tower}_layout", f"{tower}_norm", f"{tower}_pos_embed")
    words = [
        f"{'exact' if mode == 'exact' else 'on'},-{tower}_layout"
        if side.level is STOCK
        else side.level.setting
    ]
    words += [f"{'+' if is_on else '-'}{name}" for name, is_on in switches.items() if name not in tried]
    words += ["strict"] * wants_strict(setting)

    picking = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_SECRETS, *["--mm-attention-backend"] * (side.backend != current_backend)):
        picking.add_argument(name, dest=name)
    given, rest = picking.parse_known_args(flags)
    rest += ["--mm-attention-backend", side.backend] * (side.backend != current_backend)
    # A key stays off the screen, and the shell refuses the line until its variable is set.
    keys = [f'{flag} "${{{name}:?}}"' for flag, name in _SECRETS.items() if vars(given)[flag] is not None]
    return " ".join([f"{VARIABLE}={','.join(words)}", "sglang serve", shlex.join(rest), *keys])


def _mean(times: Mapping[str, Sequence[float]]) -> float:
    return geometric_mean(map(median, times.values()))
