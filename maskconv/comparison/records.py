"""A comparison for programs to read: JSON and JUnit XML."""

import json
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from maskconv.comparison.model import Comparison, Row, printable

FORMAT_VERSION = 1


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
        **{name: series.values(name) for name in ("top1", "top5", "sparsity", "seconds")},
        "difference": row.difference,
        "verdict": None if row.verdict is None else asdict(row.verdict),
        "implementation": None if row.implementation is None else asdict(row.implementation),
        "notes": row.notes,
        "ok": row.ok,
    }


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
