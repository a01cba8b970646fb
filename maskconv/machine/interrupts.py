"""Holding back Ctrl-C and SIGTERM until the step in progress is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# SIGBREAK is Windows's only signal between processes that can be caught. SIGXCPU comes at a soft limit on CPU time.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK", "SIGXCPU") if hasattr(signal, name)]


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the signals set. Repeats do no more: torchrun sends each process the terminal's again."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(number: int, frame: FrameType | None) -> None:
        requested.set()

    previous = {number: signal.signal(number, request) for number in _STOPPING}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
