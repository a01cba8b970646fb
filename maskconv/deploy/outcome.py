"""What `optimize` returns."""

from dataclasses import dataclass
from pathlib import Path

from maskconv.utils.text import table

RUNTIME_NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Measure:
    """Points lost against the dense float file, with their 95% interval. A metric gives none."""

    loss: float
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        return f"{self.loss:.2f}" + (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "")


@dataclass(frozen=True)
class Candidate:
    """A file that was tried. Its channels were chosen to save `cut` percent of the time.

    `loss` and `interval` are from the inputs that chose. `confirmed` is from the others, if it was asked.
    """

    path: Path
    cut: int
    int8: bool
    loss: float
    interval: tuple[float, float] | None
    confirmed: Measure | None
    seconds: float
    speedup: float
    bytes: int

    @property
    def name(self) -> str:
        return name_of(self.cut, self.int8)


def name_of(cut: int, int8: bool) -> str:
    return f"{f'{cut}% cut' if cut else 'dense'}, {'int8' if int8 else 'float'}"


@dataclass(frozen=True)
class Optimized:
    """`path` is a copy of `winner`, which is one of `candidates`. `str` gives their table.

    `basis` says how losses were measured, and `notes` what could not be tried.
    """

    path: Path
    winner: Candidate
    candidates: tuple[Candidate, ...]
    max_loss: float
    runtime: str
    batch_size: int
    threads: int
    basis: str
    notes: tuple[str, ...]

    @property
    def loss(self) -> float:
        return (self.winner.confirmed or self.winner).loss

    @property
    def interval(self) -> tuple[float, float] | None:
        return (self.winner.confirmed or self.winner).interval

    @property
    def speedup(self) -> float:
        return self.winner.speedup

    def headline(self) -> str:
        if self.winner is self.candidates[0]:
            return f"No faster file fits max_loss={self.max_loss:g}, so {self.path.name} is the dense float model."
        return (
            f"{self.path.name} ({self.winner.name}) is {self.speedup:.2f} times as fast as the dense float file. "
            f"Points lost: {Measure(self.loss, self.interval)}, of the {self.max_loss:g} allowed."
        )

    def remarks(self) -> list[str]:
        timing = (
            f"Times are for a batch of {self.batch_size} in {RUNTIME_NAMES[self.runtime]} on {self.threads} "
            f"thread{'s' * (self.threads > 1)} of this processor. A cut is the time that removing channels was to save."
        )
        return [self.basis, timing, *self.notes]

    def rows(self) -> list[list[str]]:
        """The table, with its heading."""
        rows = [["File", "Points lost", "ms", "Speed", "MB", ""]]
        for each in self.candidates:
            figures = f"{1e3 * each.seconds:.4g}", f"{each.speedup:.2f}×", f"{each.bytes / 1e6:.2f}"
            rows.append([each.name, str(Measure(each.loss, each.interval)), *figures, self._verdict(each)])
        return rows

    def _verdict(self, candidate: Candidate) -> str:
        if candidate is self.winner:
            return "chosen"
        if candidate.confirmed and candidate.confirmed.loss > self.max_loss:
            return f"lost {candidate.confirmed.loss:.2f} when confirmed"
        return "over the budget" if candidate.loss > self.max_loss else ""

    def __str__(self) -> str:
        heading, *rows = self.rows()
        return "\n".join([table([heading, [], *rows], "<>>>><"), "", *self.remarks(), "", self.headline()])
