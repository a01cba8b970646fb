"""The `maskconv` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Callable, Sequence

from maskconv import __version__
from maskconv.utils.errors import CheckFailed, UserError

ERROR, FAILED_CHECK, INTERRUPTED = 1, 3, 130

_COMMANDS = {
    "optimize": "make the fastest ONNX file of a trained model within a budget of accuracy",
    "train": "train a masked network beside its stock baseline",
    "compare": "judge finished runs against their baselines",
    "audit": "check a convolution against stock PyTorch and finite differences",
    "export": "write a run's model in forms that others can load",
    "evaluate": "give the top-1 and top-5 of a run, a checkpoint or an exported file",
    "predict": "label image files with a run, a checkpoint or an exported file",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has ±, or the letters of a name
    parser = argparse.ArgumentParser(prog="maskconv", description="Train under a mask, and check the result.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    if not argv or argv[0] not in parsers:
        parser.parse_args(argv)  # prints the help, the version or the usage, and exits

    def run() -> int:
        command = importlib.import_module(f"maskconv.cli.{argv[0]}")  # only this one, as each is slow to import
        if argv[0] == "train":  # Hydra has its own parser
            return command.run(argv[1:])
        command.add_arguments(parsers[argv[0]])
        return command.run(parser.parse_args(argv))

    return exit_status(run)


def exit_status(command: Callable[[], int]) -> int:
    """Run `command`, and turn the ways in which it is expected to stop into a message and a status."""
    try:
        return command()
    except CheckFailed as failure:
        print(failure, file=sys.stderr)
        return FAILED_CHECK
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return ERROR
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return INTERRUPTED
