"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import Any


def add_run_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run-code", action="store_true", help="import the network, convolution or data set that the files name"
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run's folder, a checkpoint or an exported file")
    parser.add_argument("--batch-size", type=count, default=64, metavar="N", help="(default: 64)")
    parser.add_argument("--device", default="auto", help="(default: CUDA, then MPS, then the CPU)")
    parser.add_argument(
        "--pixel-range", type=pixel_range, metavar="BLACK,WHITE", help="of 16-bit images, or full (default: the run's)"
    )
    parser.add_argument(
        "--image-size", type=count, metavar="N", help="for a model that did not store how it takes files"
    )
    add_run_code(parser)


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """`open_classifier`'s keywords."""
    return {key: getattr(arguments, key) for key in ("device", "run_code", "pixel_range", "image_size")}


def pixel_range(text: str) -> str | list[float]:
    return text if text == "full" else [float(end) for end in text.strip("[]").split(",")]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text!r}")
    return int(text)
