"""`maskconv optimize MODEL [IMAGES]`"""

import argparse
import io
import json
import math
from pathlib import Path

import torch

from maskconv.cli.options import add_run_code, count
from maskconv.deploy import optimize
from maskconv.deploy.packages import require
from maskconv.deploy.release import PAGE
from maskconv.deploy.runtimes import RUNTIMES
from maskconv.export.trained import TrainedRun
from maskconv.export.writing import MANIFEST_FILE, ROSTER_FILE, checkpoint_hash, manifest_of
from maskconv.optimization.images import sample_batches
from maskconv.optimization.subjects import open_subject
from maskconv.runs.checkpoints import CHECKPOINT_FILE
from maskconv.training.reporting.console import show_log
from maskconv.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a pretrained timm or torchvision name, FILE.py:NAME, or a run's folder")
    add("images", nargs="?", type=Path, metavar="IMAGES", help="a folder, labelled or not (default: the run's own)")
    add("--max-loss", type=_positive, default=1.0, metavar="POINTS", help="of top-1 (default: 1)")
    add("-o", "--output", type=Path, metavar="FOLDER", help="(default: release, for a run in its folder)")
    add("--batch-size", type=count, default=64, metavar="N", help="at which files are timed (default: 64)")
    add("--runtime", choices=RUNTIMES, type=str.lower, default=RUNTIMES[0], help="(default: %(default)s)")
    add("--samples", type=count, metavar="N", help="images to use (default: 6,144 or 1 GB)")
    add("--exclude", action="append", default=[], metavar="LAYER", help="keeps its channels; may be repeated")
    add_run_code(parser)
    add = parser.add_argument_group("your own weights, which take ImageNet's preprocessing by default").add_argument
    add("--weights", metavar="FILE", help="a state dict or checkpoint for MODEL")
    add("--image-size", type=count, metavar="PIXELS", help="the side to which the central square is fitted")
    add("--mean", type=float, nargs=3, metavar=("R", "G", "B"), help="of pixels in 0..1")
    add("--std", type=_positive, nargs=3, metavar=("R", "G", "B"))


@show_log(visible=True)
def run(arguments: argparse.Namespace) -> int:
    try:
        require(arguments.runtime)
    except ImportError as error:
        raise UserError(str(error)) from error
    given = {key: value for key in ("image_size", "mean", "std") if (value := getattr(arguments, key))}
    subject = open_subject(arguments.model, arguments.weights, given, arguments.run_code)
    images = arguments.images and arguments.images.expanduser()
    subject, batches = sample_batches(subject, images, arguments.max_loss, arguments.samples, arguments.run_code)
    folder = Path(arguments.model).expanduser()
    is_run = (folder / CHECKPOINT_FILE).is_file()
    files = _describing_files(subject, checkpoint_hash(folder) if is_run else None)
    output = arguments.output or (folder if is_run else Path()) / "release"
    options = {key: getattr(arguments, key) for key in ("batch_size", "runtime", "exclude")}
    try:
        result = optimize(
            subject.model, batches, output, arguments.max_loss, samples=arguments.samples, other_files=files, **options
        )
    except ValueError as error:
        raise UserError(str(error)) from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Interrupted. The same command goes on from the last finished file.") from None
    print(f"{result}\nWritten: {result.path} and {result.path.with_name(PAGE)}")
    return 0


def _describing_files(subject: TrainedRun, digest: str | None) -> dict[str, bytes]:
    """What `evaluate` and `predict` read beside a file."""
    files = {MANIFEST_FILE: f"{json.dumps(manifest_of(subject, digest), indent=2)}\n".encode()}
    if subject.roster is not None:
        torch.save(subject.roster._asdict(), roster := io.BytesIO())
        files[ROSTER_FILE] = roster.getvalue()
    return files


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"give a number above 0, such as 0.5, not {text!r}")
    return number
