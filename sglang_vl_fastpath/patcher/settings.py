"""Reads the one setting, `MODE[,+NAME][,-NAME][,strict]`."""

from collections.abc import Mapping, Sequence

from sglang_vl_fastpath.patcher.records import Patch

VARIABLE = "SGLANG_VL_FASTPATH"
FIXES = "fixes"
STRICT = "strict"
_MODES = {"on": "on", "1": "on", "true": "on", "exact": "exact", "off": "off", "0": "off", "false": "off"}


def switched_off(setting: str, patches: Sequence[Patch]) -> dict[str, str]:
    """The patches that `setting` leaves off, each with the reason."""
    named = [patch for patch in patches if not patch.is_internal]
    mode, switches = parse(setting, [patch.name for patch in named])
    off = {}
    for patch in named:
        if patch.name in switches:
            if not switches[patch.name]:
                off[patch.name] = f"switched off with -{patch.name}"
        elif patch.kind == "fix":
            if not switches.get(FIXES, mode == "on"):
                off[patch.name] = (
                    f"switched off with -{FIXES}" if FIXES in switches else f"the mode is {mode}"
                )
            elif mode == "off" and not _has_company(patch, named, switches):
                off[patch.name] = "the mode is off"
        elif mode == "off" or (mode == "exact" and patch.kind != "exact"):
            off[patch.name] = f"the mode is {mode}"
        elif not patch.default:
            off[patch.name] = f"opt in with +{patch.name}"
        if patch.name not in off and patch.why_off and (reason := patch.why_off()):
            off[patch.name] = reason
        if patch.name not in off and (lack := patch.lack(off)):
            off[patch.name] = f"{lack}, which is off"
    internal = [patch for patch in patches if patch.is_internal]
    # Those that no patch needs only carry others to a further place, and keep none of them on.
    followers = [patch for patch in internal if not any(patch.name in one.dependencies for one in patches)]
    for patch in reversed(internal):  # each comes after those that it needs
        users = [one for one in patches if patch.name in one.dependencies and one not in followers]
        if users and all(user.name in off for user in users):
            off[patch.name] = "no patch that needs it is on"
    return off | {patch.name: "no patch that it runs is on" for patch in followers if patch.lack(off)}


def _has_company(fix: Patch, patches: Sequence[Patch], switches: Mapping[str, bool]) -> bool:
    """Whether a patch that it runs in or beside is named. Otherwise `off,+fixes` is the way back to stock."""
    named = (other for other in patches if other.kind != "fix" and switches.get(other.name))
    return any({other.name, *other.needs} & {*fix.needs} for other in named)


def parse(setting: str, names: Sequence[str]) -> tuple[str, dict[str, bool]]:
    modes, switches = set(), {}
    for word in _words(setting):
        if word in _MODES:
            modes.add(_MODES[word])
        elif word[0] in "+-" and word[1:] in (*names, FIXES):
            switches[word[1:]] = word[0] == "+"
        elif word != STRICT:
            raise ValueError(
                f"{VARIABLE}: unknown word {word!r}. The modes are on, exact and off (or 1, 0, true, false). "
                f"+{FIXES} and -{FIXES} switch every fix, "
                f"and {STRICT} refuses to start without a needed patch. "
                f"+NAME and -NAME switch one of these patches: {', '.join(names)}."
            )
    if len(modes) > 1:
        raise ValueError(f"{VARIABLE}: give one mode, not {' and '.join(sorted(modes))}.")
    return mode_of(setting), switches


def mode_of(setting: str) -> str:
    return next((_MODES[word] for word in _words(setting) if word in _MODES), "on")


def wants_strict(setting: str) -> bool:
    return STRICT in _words(setting)


def without_strict(setting: str) -> str:
    return ",".join(word for word in _words(setting) if word != STRICT) or "on"


def refusal(lost: Mapping[str, str]) -> str:
    reasons = "".join(f"\n  {name}: {reason}." for name, reason in lost.items())
    return f"sglang_vl_fastpath: {STRICT} refuses to start without these:{reasons}"


def _words(setting: str) -> list[str]:
    return [word for part in setting.split(",") if (word := "".join(part.lower().split()))]
