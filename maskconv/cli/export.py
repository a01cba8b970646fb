"""`maskconv export RUN`."""

import argparse
import shlex
from pathlib import Path

from torch import Tensor

from maskconv.cli.options import add_run_code
from maskconv.export.trained import TrainedRun
from maskconv.export.writing import CHECK_INPUTS, FORMATS, Written, export_run
from maskconv.optimization.images import sample_inputs
from maskconv.training.reporting.console import show_log
from maskconv.utils.errors import UserError

_INT8_SAMPLES = 1100  # export_onnx takes 1,024, and checks on a few more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of one finished run")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="where to write (default: RUN/export)")
    parser.add_argument(
        "-f",
        "--format",
        action="append",
        choices=list(FORMATS),
        type=str.lower,
        help="write only this; may be repeated (default: all that apply but int8)",
    )
    parser.add_argument("--data", type=Path, metavar="IMAGES", help="to make int8 from (default: the run's own)")
    add_run_code(parser)


@show_log(visible=True)
def run(arguments: argparse.Namespace) -> int:
    if arguments.data and "int8" not in (arguments.format or ()):
        raise UserError("Only int8 is made from images. Add --format int8, or leave out --data.")
    folder = arguments.run.expanduser()
    output = (arguments.output or folder / "export").expanduser()
    written, failed = [], []

    def sample(run: TrainedRun) -> Tensor:
        return sample_inputs(run, arguments.data and arguments.data.expanduser(), _INT8_SAMPLES, arguments.run_code)

    for outcome in export_run(folder, output, arguments.format, run_code=arguments.run_code, sample=sample):
        name = outcome.path.name
        if isinstance(outcome, Written):
            written.append(name)
            size = f"{outcome.path.stat().st_size / 1e6:.2f} MB"
            print(f"written  {name:<14}{size:>10}  difference {outcome.difference:.1e}", flush=True)
        elif outcome.failed:
            failed.append(f"{name} was not written. {outcome.reason}")
        else:
            print(f"skipped  {name:<14}{outcome.reason}", flush=True)
    if written:
        print(f"Differences are from the run's logits on {CHECK_INPUTS} images, as a share of the largest logit.")
        if "int8.onnx" in written:
            print(f"For the accuracy of int8, run: maskconv evaluate {shlex.quote(str(output / 'int8.onnx'))}")
        print(f"See {output / 'README.md'} for how to load each file.")
    if failed or not written:
        raise UserError("\n".join(failed) or "No format applies to this run. The reasons are above.")
    return 0
