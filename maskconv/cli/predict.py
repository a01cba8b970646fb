"""`maskconv predict MODEL IMAGES...`"""

import argparse
import csv
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskconv.cli.options import add_model, count, model_options
from maskconv.evaluation import Prediction, Unreadable, find_images, open_classifier, predict
from maskconv.training.reporting.console import show_log
from maskconv.utils.errors import UserError
from maskconv.utils.files import atomic_path
from maskconv.utils.text import no_formula, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="image files, or folders of any depth")
    parser.add_argument("--top", type=count, default=1, metavar="K", help="give the K likeliest classes (default: 1)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.csv", help="write a table in place of printing")


@show_log(visible=True)
def run(arguments: argparse.Namespace) -> int:
    output = arguments.output and arguments.output.expanduser()
    if output and (output.suffix.lower() != ".csv" or output.is_dir()):
        raise UserError(f"--output is {output}. Give it the name of a .csv file.")
    files = find_images(arguments.images)
    classifier = open_classifier(arguments.model, **model_options(arguments))
    top, unreadable = min(arguments.top, len(classifier.run.classes)), 0
    with _writer(output, top) as write:
        for outcome in predict(classifier, files, top=top, batch_size=arguments.batch_size):
            if isinstance(outcome, Unreadable):
                unreadable += 1
                print(printable(outcome.reason), file=sys.stderr)
            else:
                write(outcome)
        if unreadable == len(files):  # inside the block, so that an earlier table is kept
            raise UserError("No image could be read.")
    if output:
        print(f"Wrote the labels of {len(files) - unreadable} images to {printable(str(output))}.")
    if unreadable:
        raise UserError(f"{unreadable} of {len(files)} files could not be read. The others have their labels.")
    return 0


@contextmanager
def _writer(output: Path | None, top: int) -> Iterator[Callable[[Prediction], object]]:
    if output is None:
        yield _show
        return
    with atomic_path(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        table.writerow(["file", *(column + rank for rank in ranks for column in ("label", "probability"))])
        yield lambda prediction: table.writerow(_cells(prediction, no_formula, ".6f"))


def _show(prediction: Prediction) -> None:
    print(*_cells(prediction, printable, ".1%"), sep="\t")


def _cells(prediction: Prediction, escape: Callable[[str], str], style: str) -> list[str]:
    pairs = [(escape(name), format(probability, style)) for name, probability in prediction.classes]
    return [escape(prediction.file), *(cell for pair in pairs for cell in pair)]
