"""`maskconv evaluate MODEL`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from maskconv.cli.options import add_model, count, model_options
from maskconv.evaluation import evaluate, open_classifier
from maskconv.training.reporting.console import show_log
from maskconv.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--data",
        metavar="DATA",
        help="a path of labelled images, cifar10, cifar100 or FILE.py:NAME (default: the run's own test set)",
    )
    parser.add_argument("--root", type=Path, metavar="PATH", help="where the data set is now, as data.root")
    parser.add_argument("--limit", type=count, metavar="N", help="a class-balanced sample (default: the run's own)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    with show_log(visible=True, notes=False):
        classifier = open_classifier(arguments.model, **model_options(arguments))
        options = {key: getattr(arguments, key) for key in ("root", "limit", "batch_size", "run_code")}
        found = evaluate(classifier, arguments.data, **options)
    if arguments.json:
        print(json.dumps(asdict(found)))
    else:
        print(f"top-1 {found.top1:.2f}%  top-5 {found.top5:.2f}%  loss {found.loss:.4f}")
        print(f"{found.images} {'generated ' if found.generated_data else ''}images from {printable(found.data)}")
    return 0
