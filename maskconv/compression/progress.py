"""A progress line that needs no package."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 30


def counted(items: Collection[Item], label: str, shown: bool) -> Iterator[Item]:
    """Yield `items`, and count them on standard error: in place on a terminal, else in a line now and then."""
    start = last = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        ends_line = done == len(items) or (not sys.stderr.isatty() and now - last > _SECONDS_BETWEEN_LINES)
        if shown and (ends_line or sys.stderr.isatty()):
            print(
                f"{label}: {done}/{len(items)}, {now - start:.0f} s", end="\n" if ends_line else "\r", file=sys.stderr
            )
            last = now
