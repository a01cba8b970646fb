"""`maskconv audit my_file.py:my_conv`"""

import argparse

import torch

from maskconv.checks import audit
from maskconv.checks.auditing.run import DECLARABLE, DIFFERENCES
from maskconv.cli import FAILED_CHECK
from maskconv.config.names import resolve
from maskconv.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="FILE.py:NAME", help="a function, autograd Function or layer class; or package.module:NAME"
    )
    parser.add_argument(
        "--reference",
        metavar="FILE.py:NAME",
        help=f"what it should equal, if not a plain convolution; or {DIFFERENCES!r} to check its gradients alone",
    )
    parser.add_argument(
        "--unsupported",
        action="append",
        default=[],
        metavar="NAMES",
        help=f"what to leave unchecked, with commas between: {', '.join(DECLARABLE)}",
    )
    parser.add_argument("--dims", type=int, choices=(1, 2, 3), help="spatial dimensions (default: 2)")
    parser.add_argument("--device", default="cpu", help="(default: cpu)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")


def run(arguments: argparse.Namespace) -> int:
    try:
        torch.ones(1, device=arguments.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"Cannot compute on --device {arguments.device}. Use cpu, or cuda if there is a GPU."
        ) from error
    unsupported = [name for names in arguments.unsupported for name in names.replace(",", " ").split()]
    subject = resolve(arguments.target)
    reference = arguments.reference if arguments.reference in (None, DIFFERENCES) else resolve(arguments.reference)
    try:
        report = audit(
            subject,
            reference=reference,
            unsupported=unsupported,
            dims=arguments.dims,
            device=arguments.device,
            seed=arguments.seed,
        )
    except (TypeError, ValueError) as error:
        raise UserError(str(error)) from error
    print(report)
    return 0 if report.ok else FAILED_CHECK
