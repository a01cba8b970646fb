"""The command as users launch it: alone, in sweeps and under torchrun."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

from maskconv.cli import main
from maskconv.config.compose import compose
from maskconv.runs.results import load_result
from maskconv.training.engine import Engine, Score
from maskconv.training.experiment import train_arms

TRAIN = str(Path(__file__).parents[2] / "train.py")


def status(arguments):
    try:
        return main(["train", *arguments])
    except SystemExit as stop:
        return stop.code


def score(top1, images):
    return Score(1.0, top1, 90.0, ("1" * (top1 * images // 100)).ljust(images, "0"))


def masks_of(output):
    return sorted(json.loads(path.read_text())["mask"] for path in output.glob("*/result.json"))


def test_a_run_ends_with_a_table_and_writes_only_to_its_output(learning, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert status([*learning, "mask=none"]) == 0
    shown = capsys.readouterr()
    assert "Expected training time" in shown.out
    assert "generated" in shown.out
    assert all(heading in shown.out.lower() for heading in ("top-1", "top-5", "difference", "sparsity", "time"))
    assert "\r" not in shown.out + shown.err
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize(("tolerance", "expected"), [(1.5, 3), (30, 0)])
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_run_further_behind_than_its_tolerance_exits_with_3(tiny, monkeypatch, tolerance, expected, sweep):
    monkeypatch.setattr(Engine, "evaluate", lambda engine, _: score(60 if engine.schedule else 70, images=200))
    assert status([*sweep, *tiny, "epochs=1", "data.test_limit=200", f"mask.tolerance={tolerance}"]) == expected


def test_two_arms_at_chance_exit_with_3_and_say_why(tiny, capsys):
    assert status([*tiny, "mask=none", "optimizer.lr=0", "mask.tolerance=100"]) == 3
    shown = capsys.readouterr().out
    assert "the baseline learnt nothing" in shown
    assert "PASS" not in shown


def test_a_released_result_is_reused_and_paired_though_it_lacks_its_chance(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "evaluate", lambda *_: score(60, images=30))
    command = [*tiny, "epochs=1", "mask=none"]
    assert status([*command, "mask=stock"]) == 0
    (path,) = tmp_path.glob("runs/*/result.json")
    result = load_result(path)
    del result.recipe["data.chance"], result.recipe["data.test_images"]
    result.save(path.parent)
    reused, _ = train_arms(compose(command))
    assert (reused.seconds, reused.recipe["data.chance"]) == (result.seconds, 10)
    assert main(["compare", str(tmp_path / "runs"), "--strict"]) == 0


@pytest.mark.parametrize("mistake", ["epoch=3", "mask.sparsity=50", "mask=magnitude50", "mask=null"])
def test_a_mistake_exits_with_1_and_one_line(tiny, capsys, mistake):
    assert status([*tiny, mistake]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")


@pytest.mark.parametrize("sweep", ["mask.sparsity=0.5,80", "mask.score=random,size", "model.name=resnet20,resnet21"])
def test_a_mistake_in_a_sweeps_last_job_is_found_before_its_first(tiny, tmp_path, capsys, sweep):
    assert status(["-m", *tiny, sweep]) == 1
    assert sweep.partition(",")[2] in capsys.readouterr().err
    assert masks_of(tmp_path / "runs") == []


def test_a_sweep_reads_a_tilde_as_the_home_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert status(["-m", *tiny, "mask=stock", "epochs=1", "output='~/runs'"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_the_help_survives_the_check_of_help_texts_in_python_3_14(monkeypatch, capsys):
    def check_help(parser, action):
        if not isinstance(action.help, str | None):
            raise ValueError("badly formed help string")

    def add_argument(parser, *names, original=argparse.ArgumentParser.add_argument, **options):
        action = original(parser, *names, **options)
        parser._check_help(action)
        return action

    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", check_help, raising=False)
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_argument)
    assert status(["--help"]) == 0
    assert "magnitude_50" in capsys.readouterr().out
    assert argparse.ArgumentParser._check_help is check_help


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("experiment=mine -c job", "epochs: 7"), ("--cfg=job epochs=8", "epochs: 8")],
)
def test_hydras_flags_see_own_presets(tmp_path, capsys, arguments, shown):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yml").write_text("epochs: 7")
    assert status(["-cd", str(tmp_path), *arguments.split()]) == 0
    assert shown in capsys.readouterr().out


def test_an_interrupt_exits_with_130(tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "train_step", interrupt)
    assert status(tiny) == 130


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_parallel_jobs_train_their_one_baseline_once(learning, tmp_path, launcher):
    sweep = ["-m", *f"hydra/launcher={launcher}".split(), "mask=magnitude_50,random_50", "mask.tolerance=100"]
    done = subprocess.run([sys.executable, TRAIN, *sweep, *learning], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert masks_of(tmp_path / "runs") == ["magnitude_50", "random_50", "stock"]
    # Each launch that trains in a folder leaves an event file there.
    assert len(list(tmp_path.glob("runs/*-stock-*/events.*"))) == 1


def test_importing_the_library_loads_nothing_but_torch():
    heavy = {"hydra", "omegaconf", "torchvision", "tensorboard", "numba", "scipy", "safetensors", "torch_pruning"}
    code = f"import sys, maskconv; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
