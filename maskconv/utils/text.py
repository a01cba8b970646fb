"""Durations and tables for the terminal, and users' text kept harmless."""

import functools
import re
from collections.abc import Sequence
from typing import Any


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has `<` or `>` for each column. An empty row is drawn as a rule."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join("  ".join(map("{:{}{}}".format, row or rule, sides, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Escape what a terminal would obey, and XML would refuse."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def no_formula(text: str) -> str:
    """A spreadsheet computes a cell that starts with one of these signs, and in many countries `;` starts a cell."""
    return re.sub(r"""(^|;)(?=[ "]*[=+\-@])""", r"\1'", printable(text))


def name_of(target: Any) -> str:
    """What to call a user's function, class, `Function.apply` or other callable in a message."""
    if isinstance(target, functools.partial):
        return name_of(target.func)
    owner = getattr(target, "__self__", None)
    return getattr(owner if isinstance(owner, type) else target, "__name__", type(target).__name__)
