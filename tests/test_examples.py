"""The example study, shortened, from its one command to its table and figures."""

import csv
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from maskconv.cli import FAILED_CHECK

SHORT = ["epochs=2", "data.train_limit=96", "data.test_limit=24", "device=cpu", "kernel=dense"]


def test_the_study_ends_in_a_table_and_figures(tmp_path, monkeypatch):
    for file in (Path(__file__).parents[1] / "examples/study").glob("*.py"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["study.py", *SHORT])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path("study.py", run_name="__main__")
    for name in ("network", "shapes"):
        del sys.modules[name]
    assert stopped.value.code in (0, FAILED_CHECK)  # six steps need not learn

    configs = [yaml.safe_load(path.read_bytes()) for path in Path("runs").glob("*/config.yaml")]
    assert len(configs) == 8
    recipes = {(one["model"]["name"], one["augment"]["cutmix"], one["optimizer"]["schedule"]) for one in configs}
    assert recipes == {("network:Net", 1, "step")}
    rows = list(csv.DictReader(Path("runs/comparison.csv").read_text(encoding="utf-8").splitlines()))
    assert sorted(float(row["sparsity"]) for row in rows) == pytest.approx([0, 0.5, 0.8, 0.95], abs=1e-3)
    assert {row["seeds"] for row in rows} == {"2"}
    table = Path("runs/comparison.tex").read_text(encoding="utf-8")
    assert table.count(r"\begin{tabular}") == 1
    assert "generated" in table
    assert Path("runs/comparison-figures/recipe1-sparsity.pdf").read_bytes().startswith(b"%PDF")
