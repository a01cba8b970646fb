"""Arguments that several commands share."""

import argparse
from pathlib import Path


def add_run_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run-code", action="store_true", help="import the network, convolution or data set that the files name"
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run's folder, a checkpoint or an exported file")
    parser.add_argument("--batch-size", type=count, default=64, metavar="N", help="(default: 64)")
    parser.add_argument("--device", default="auto", help="(default: CUDA, then MPS, then the CPU)")
    add_run_code(parser)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text!r}")
    return int(text)
