"""`maskconv export RUN`."""

import argparse
from pathlib import Path

from maskconv.cli.options import add_run_code
from maskconv.export.writing import CHECK_INPUTS, FORMATS, Written, export_run
from maskconv.training.reporting.console import show_log
from maskconv.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of one finished run")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="where to write (default: RUN/export)")
    parser.add_argument(
        "-f",
        "--format",
        action="append",
        choices=list(FORMATS),
        type=str.lower,
        help="write only this; may be repeated (default: all that apply)",
    )
    add_run_code(parser)


@show_log(visible=True)
def run(arguments: argparse.Namespace) -> int:
    folder = arguments.run.expanduser()
    output = (arguments.output or folder / "export").expanduser()
    written, failed = [], []
    for outcome in export_run(folder, output, arguments.format, run_code=arguments.run_code):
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
        print(f"Differences are from the run's logits on {CHECK_INPUTS} noise images, as a share of the largest logit.")
        print(f"See {output / 'README.md'} for how to load each file.")
    if failed or not written:
        raise UserError("\n".join(failed) or "No format applies to this run. The reasons are above.")
    return 0
