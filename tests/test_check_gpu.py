"""The piecewise runner of the GPU checks, on stages that need no GPU."""

import contextlib
import json
import re
import select
import shlex
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from maskconv.cli import main
from maskconv.comparison import find_results
from maskconv.config.compose import compose
from maskconv.machine.hardware import choose_hardware
from maskconv.runs.identity import Run
from maskconv.runs.results import RunResult
from maskconv.training.experiment import train_arms
from scripts import check_gpu

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")


def test_a_piece_stops_in_time_and_the_next_repeats_only_what_is_unfinished(tmp_path):
    stages = {"good": ["-c", "print('ran')"], "bad": ["-c", "print('ran'); exit(3)"]}
    assert check_gpu.run_stages(stages, tmp_path, 60) == 1
    slow = {"slow": ["-c", "import time; time.sleep(600)"]}
    assert check_gpu.run_stages(stages | slow, tmp_path, 0.2) == check_gpu.UNFINISHED
    check_gpu.forget_failures(tmp_path)
    assert check_gpu.run_stages(stages | dict.fromkeys(("bad", "slow"), stages["good"]), tmp_path, 60) == 0
    assert [(tmp_path / f"{name}.log").read_text().count("ran") for name in ("good", "bad", "slow")] == [1, 2, 1]


def test_a_stage_that_will_not_stop_is_killed_with_its_workers(monkeypatch):
    monkeypatch.setattr(check_gpu, "_SECONDS_TO_SAVE", 0.1)
    command = ["sh", "-c", "trap '' TERM; sleep 60 & echo started; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as stage:
        stage.stdout.readline()
        check_gpu._stop(stage)
        # The pipe ends only when the worker, which holds it too, is gone.
        assert select.select([stage.stdout], [], [], 30)[0]


def test_a_stage_that_passed_with_other_overrides_runs_again(tmp_path):
    assert check_gpu.run_stages({"recipe": ["-c", "exit(0)"]}, tmp_path, 60) == 0
    assert check_gpu.run_stages({"recipe": ["-c", "exit(3)"]}, tmp_path, 60) == 1


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"format_version": 2}', "Upgrade")])
def test_a_damaged_or_newer_record_is_refused(tmp_path, text, message):
    (tmp_path / "stages.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        check_gpu.run_stages({}, tmp_path, 60)


def test_the_valuable_stages_come_first_and_the_full_recipe_only_on_request(tmp_path):
    short, full = (list(check_gpu.stages(tmp_path, [], full)) for full in (False, True))
    assert "checks-test_twin" in short[:-5]
    assert short[-5:] == ["quick", "compress", "eager", "overhead", "graphs"]
    assert full == [*short, "speed", "recipe"]


@pytest.mark.parametrize(
    ("top1", "aim", "outcome"), [(77.0, 77, "passed: at least 77"), (76.9, 77, "FAILED: under 77"), (5.0, None, "")]
)
def test_the_table_judges_accuracy_and_shows_what_failed_or_is_left(configure, tmp_path, top1, aim, outcome):
    todo = check_gpu.stages(tmp_path, [])
    statuses = dict.fromkeys(list(todo)[:-1], 0) | {"checks-test_twin": 1}
    check_gpu.write_record(tmp_path, {f"{name}: {shlex.join(todo[name])}": code for name, code in statuses.items()})
    printed = "| In one step | ours | theirs | Target |\n| --- | ---: | ---: | --- |\n| Waits | 4 |  | 9 |\n"
    (tmp_path / "overhead.log").write_text(printed.replace("Waits", "Earlier") + printed)
    Path(todo["eager"][-1]).write_text(json.dumps({"batch": 8, "milliseconds": {"stock": 10, "masked": 12}}))
    run = Run(configure(), "stock", 0, {}, {})
    RunResult("stock", 0, "cifar100", top1, 90.0, 0.0, 60, 1.0, "cpu", seconds=90.0).save(run.folder)
    table = {check: rest for check, *rest in check_gpu.table_lines(todo, tmp_path, {"quick": [run]}, aim)}
    assert table["CUDA tests"][1] == "FAILED"
    assert table["`experiment=quick`, stock, seed 0"] == [
        f"top-1 {top1:.2f} after 60 epochs, 1.5 min of steps",
        outcome,
    ]
    assert table["Step of 8 images, eager, masked"][0] == "12.0 ms, 1.20 of stock's time"
    assert table["Waits"] == ["4", "target 9"]
    assert not table.keys() & {"Earlier", "In one step"}
    assert table["Step, CUDA graphs"][1] == "not finished"


def test_the_compress_stage_takes_the_baseline_that_quick_trained(learning, tmp_path, monkeypatch):
    def run_here(deadline, arguments, log):
        if arguments[0] != "train.py":
            return None  # out of time
        with log.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            return main(["train", *arguments[1:]])

    all_stages = check_gpu.stages
    monkeypatch.setattr(check_gpu, "stages", lambda *given: dict(list(all_stages(*given).items())[-5:]))
    monkeypatch.setattr(check_gpu, "run_until", run_here)
    monkeypatch.setattr(check_gpu, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor())
    overrides = [*learning, "mask.tolerance=30"]
    check_gpu.check(Namespace(output=tmp_path, overrides=overrides, full=False, retry=False, minutes=9))
    stock = {run.epochs: run.top1 for run in find_results([tmp_path / "runs"])[0] if run.arm == "stock"}
    assert stock[0] == stock[2] > 20
    assert re.search(r"`compress`.* points \(95% interval .* passed", (tmp_path / "table.md").read_text())


def test_it_looks_for_the_runs_that_train_py_makes_in_the_precision_that_they_began_in(tiny, monkeypatch):
    arguments = [*tiny, "mask=stock", "epochs=0", "data.validation=0.25", "precision=auto"]
    (result,) = train_arms(compose([*arguments, "precision=float32"]))
    monkeypatch.setattr(check_gpu, "hardware_for", lambda config: choose_hardware("cpu", "bfloat16"))
    _, runs = check_gpu.prepare({"quick": ["train.py", *arguments]})
    assert runs["quick"][0].load_result().recipe == result.recipe
