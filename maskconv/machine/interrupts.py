"""Holding back Ctrl-C and SIGTERM until the step in progress is done, and stopping before a limit on CPU time."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

# What is kept back of a limit on CPU time to end a step and save: this share of it, up to so many seconds.
_SHARE_TO_SAVE, _SECONDS_TO_SAVE = 0.2, 30
# On Windows, Ctrl-Break is the only signal that one process can send to another and that can be caught.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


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


@contextmanager
def interrupt_before_cpu_limit() -> Iterator[None]:
    """At its limit (`ulimit -t`) the system kills a process without a word. Act as on Ctrl-C shortly before."""
    if (limit := _cpu_limit()) is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        log.warning("Stopping, as this process may use only %d s of CPU time. Raise `ulimit -t`, or train less.", limit)
        handler = signal.getsignal(signal.SIGINT)  # a job in the background ignores it
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    left = limit - min(_SHARE_TO_SAVE * limit, _SECONDS_TO_SAVE) - time.process_time()
    previous = signal.signal(signal.SIGPROF, interrupt)
    try:
        signal.setitimer(signal.ITIMER_PROF, max(left, 1e-3))
        yield
    except Exception as error:
        if _began_as_interrupt(error):  # a library that is interrupted may fail in its own clean-up
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _began_as_interrupt(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _began_as_interrupt(error.__context__))


def _cpu_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_CPU)
    return None if limit == resource.RLIM_INFINITY else limit
