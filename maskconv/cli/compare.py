"""`maskconv compare RUNS...`"""

import argparse
import sys
from pathlib import Path

from maskconv.cli import FAILED_CHECK
from maskconv.comparison import compare, find_results
from maskconv.comparison.figures import render_charts
from maskconv.comparison.page import as_html
from maskconv.comparison.records import as_csv, as_json, as_junit
from maskconv.comparison.text import as_latex, as_markdown
from maskconv.utils.errors import UserError
from maskconv.utils.files import write_text
from maskconv.utils.text import printable

_REPORTS = {"json": as_json, "md": as_markdown, "xml": as_junit, "csv": as_csv, "tex": as_latex}
_FIGURES_FOLDER = "comparison-figures"
_RECIPES_WITH_CHARTS = 20  # Matplotlib would take minutes over a sweep of hundreds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUNS", help="folders of runs, or result.json files")
    parser.add_argument(
        "--tolerance", type=float, metavar="POINTS", help="top-1 that a mask may lose (default: each mask's own)"
    )
    parser.add_argument("--strict", action="store_true", help="fail unless every mask passes")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write the reports and figures (default: RUNS if it is one folder, else here)",
    )
    parser.add_argument(
        "--figures",
        type=int,
        default=5,
        metavar="N",
        help="write PDF and PNG figures of the first N recipes (default: 5); the page has charts of at least "
        f"{_RECIPES_WITH_CHARTS}",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.figures < 0:
        raise UserError(f"--figures is {arguments.figures}. Give a number of recipes, or 0 for no figures.")
    paths = [path.expanduser() for path in arguments.runs]
    results, unfinished = find_results(paths)
    for folder in unfinished:
        print(f"warning: {printable(str(folder))} has not finished, and is left out.", file=sys.stderr)
    comparison = compare(results, tolerance=arguments.tolerance, strict=arguments.strict)
    print(comparison, flush=True)

    default = paths[0] if len(paths) == 1 and paths[0].is_dir() else Path()
    output = (arguments.output or default).expanduser()
    try:
        for suffix, render in _REPORTS.items():
            write_text(output / f"comparison.{suffix}", render(comparison))
        shown = comparison.studies[: max(arguments.figures, _RECIPES_WITH_CHARTS)]
        charts = render_charts(shown, output / _FIGURES_FOLDER, arguments.figures)
        write_text(output / "comparison.html", as_html(comparison, charts))
    except OSError as error:
        raise UserError(
            f"Cannot write to {output}: {error.strerror or error}. Choose a folder with --output."
        ) from error
    print(
        f"\nWrote {printable(str(output / 'comparison.html'))}, and beside it .json, .md, .csv, .tex and .xml (JUnit)."
    )
    if drawn := arguments.figures:
        total = len(comparison.studies)
        rest = f", for the first {drawn} recipes. Add --figures {total} for all" if drawn < total else ""
        print(f"The figures are in {_FIGURES_FOLDER} as PDF and PNG{rest}.")

    if not comparison.ok:
        return FAILED_CHECK
    # Status 0 would tell a CI job that the masks were found good.
    statuses = {row.status for row in comparison.rows} - {None}
    has_baseline = any(result.arm == "stock" for result in results)
    if statuses == {"not judged"} and has_baseline:
        raise UserError("No masked run has a baseline with the same data, recipe and seed. The notes above say why.")
    if arguments.strict and (not statuses or "not judged" in statuses or unfinished):
        raise UserError("--strict needs a verdict for every run. Finish the runs, and give each mask its baseline.")
    return 0
