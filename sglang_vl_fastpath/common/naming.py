"""Short ways to write a record's names. Records name code and do not import it, so they load no torch."""


def inside(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names)


def adapter(name: str) -> str:
    return f"sglang_vl_fastpath.{name}"


def protocols_of(folder: str, *names: str) -> tuple[str, ...]:
    return inside(f"sglang_vl_fastpath.{folder}.upstream", *names)


MANAGER = "sglang.srt.managers.tokenizer_manager"

DETERMINISM = protocols_of("common", "Context", "Execution", "Determinism")
