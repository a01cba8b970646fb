"""A progress line that needs no package."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 30


def counted(
    items: Collection[Item], label: str, shown: bool, work: Callable[[Item], float] = lambda _: 1
) -> Iterator[Item]:
    """Yield `items`, and count them on standard error: in place on a terminal, else in a line now and then.

    The time left is estimated from the `work` that each is expected to take, in any unit.
    """
    start = last = time.monotonic()
    total, worked = sum(map(work, items)), 0.0
    for done, item in enumerate(items, start=1):
        yield item
        now, worked = time.monotonic(), worked + work(item)
        ends_line = done == len(items) or (not sys.stderr.isatty() and now - last > _SECONDS_BETWEEN_LINES)
        if shown and (ends_line or sys.stderr.isatty()):
            left = f", about {(now - start) * (total / worked - 1):.0f} s left" if 0 < worked < total else ""
            line = f"{label}: {done}/{len(items)}, {now - start:.0f} s{left}"
            print(line.ljust(60 * sys.stderr.isatty()), end="\n" if ends_line else "\r", file=sys.stderr)
            last = now
