"""What a run shows: bars on a terminal, plain lines in a log."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(("warning: " if warning else "") + record.getMessage(), file=stream)
        stream.flush()


@contextmanager
def show_log(visible: bool, notes: bool = True) -> Iterator[None]:
    """Print the package's log, and each of Python's warnings once; in all processes but the leader, nothing.

    Without `notes` only the warnings are printed, which leaves the standard output to the command's result.
    """
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            log.warning("%s", message)

    logger = logging.getLogger("maskconv")
    handler = _AboveTheBar() if visible else logging.NullHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if notes else logging.WARNING)
    logger.propagate = False
    original, warnings.showwarning = warnings.showwarning, show_warning
    try:
        yield
    finally:
        warnings.showwarning = original
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class ProgressBar:
    def __init__(self, label: str, step: int, total: int) -> None:
        # disable=None draws the bar on a terminal only.
        self._bar = tqdm(desc=label, initial=step, total=total, unit="step", leave=False, disable=None)
        self._total, self._last_line = total, time.monotonic()

    def advance(self) -> None:
        self._bar.update()

    def show(self, step: int, loss: float) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(f"loss {loss:.3f}")
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("  step %d/%d: loss %.3f", step, self._total, loss)

    def close(self) -> None:
        self._bar.close()
