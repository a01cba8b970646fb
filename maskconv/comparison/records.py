"""A comparison for programs to read: JSON, CSV and JUnit XML."""

import csv
import io
import json
import statistics
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from maskconv.comparison.model import Comparison, Row
from maskconv.comparison.series import method_of
from maskconv.utils.text import no_formula, printable

FORMAT_VERSION = 1
_FIGURES = ("top1", "top5", "validation_top1", "sparsity", "macs", "seconds")


def as_json(comparison: Comparison) -> str:
    studies = [
        {
            "title": study.title,
            "recipe": study.recipe,
            "recipe_problem": study.recipe_problem,
            "recipe_signs": study.recipe_signs,
            "rows": [_row_record(row) for row in study.rows],
        }
        for study in comparison.studies
    ]
    return json.dumps({"format_version": FORMAT_VERSION, "ok": comparison.ok, "studies": studies}, indent=2) + "\n"


def _row_record(row: Row) -> dict[str, Any]:
    series = row.series
    return {
        "label": row.label,
        "mask": series.first.mask,
        "arm": series.first.arm,
        "treatment": series.first.treatment,
        "seeds": series.seeds,
        **{name: series.values(name) for name in _FIGURES},
        "difference": row.difference,
        "verdict": None if row.verdict is None else asdict(row.verdict),
        "implementation": None if row.implementation is None else asdict(row.implementation),
        "notes": row.notes,
        "ok": row.ok,
    }


def as_csv(comparison: Comparison) -> str:
    """A line for each row of every table. Figures are means over seeds, and empty if there are none."""
    lines = [_csv_line(study.title, row) for study in comparison.studies for row in study.rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, lines[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def _csv_line(title: str, row: Row) -> dict[str, Any]:
    series, run = row.series, row.series.first
    names = {"recipe": title, "run": row.label, "method": method_of(run)[0], "arm": run.arm}
    line: dict[str, Any] = {key: no_formula(name) for key, name in names.items()} | {"seeds": len(series.runs)}
    for name in _FIGURES:
        values = series.measured(name)
        line[name] = statistics.fmean(values) if values else None
        if "top" in name:
            line[f"{name}_sd"] = statistics.stdev(values) if len(values) > 1 else None
    low, high = (None, None) if row.verdict is None else row.verdict.interval
    line |= {"difference": row.difference, "difference_low": low, "difference_high": high}
    line |= {"verdict": None if row.verdict is None else row.verdict.outcome, "status": row.status}
    return {key: f"{value:.12g}" if isinstance(value, float) else value for key, value in line.items()}


def as_junit(comparison: Comparison) -> str:
    """A suite for each recipe and a case for each mask. One that is neither passed nor failed counts as skipped."""
    root = ElementTree.Element("testsuites", name="maskconv compare")
    for study in comparison.studies:
        title = printable(study.title)
        suite = ElementTree.SubElement(root, "testsuite", name=title)
        for row in study.rows:
            if row.status is None:
                continue
            seconds = f"{sum(row.series.values('seconds')):.3f}"
            case = ElementTree.SubElement(suite, "testcase", name=printable(row.label), classname=title, time=seconds)
            notes = [printable(note) for note in row.notes]
            tag = {"passed": "system-out", "failed": "failure"}.get(row.status, "skipped")
            attributes = {} if row.status == "passed" else {"message": notes[0]}
            ElementTree.SubElement(case, tag, attributes).text = "\n".join(notes)
        if study.recipe_problem is not None:
            lines = map(printable, (study.recipe_problem, *study.recipe_signs))
            ElementTree.SubElement(suite, "system-out").text = "\n".join(lines)
    for element in (root, *root):
        for attribute, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
