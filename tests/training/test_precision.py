"""`precision=auto`, on processors that are made to report bfloat16 or not."""

import signal

import pytest

from maskconv.machine import hardware
from maskconv.training.experiment import train_arms
from maskconv.training.precision import hardware_for
from tests.training.test_experiment import after_step


@pytest.fixture
def processor(monkeypatch):
    return lambda has_bfloat16: monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: has_bfloat16)


@pytest.fixture
def auto(configure):
    short = "data.train_limit=8", "data.test_limit=4", "batch_size=4", "epochs=1"
    return lambda *overrides: configure("precision=auto", *short, *overrides)


def precisions(config):
    return [result.recipe["precision"] for result in train_arms(config)]


@pytest.mark.parametrize(
    ("native", "override", "expected"),
    [
        (False, "kernel=auto", "float32"),
        (True, "kernel=auto", "bfloat16"),
        (True, "precision=float32", "float32"),
        (True, "kernel=sparse", "float32"),
        (True, "mask.conv=mine.py:conv", "float32"),
    ],
)
def test_auto_takes_bfloat16_where_all_can_compute_in_it(processor, auto, native, override, expected):
    processor(native)
    assert hardware_for(auto(override)).precision == expected


@pytest.mark.parametrize(("native", "precision"), [(False, "float32"), (True, "bfloat16")])
def test_a_run_resumes_in_its_precision_on_another_processor(processor, auto, native, precision, capsys, tmp_path):
    processor(native)
    with after_step(1, lambda *_: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train_arms(auto())
    processor(not native)
    assert precisions(auto()) == [precision] * 2
    assert "Resuming at step 1 of 2" in capsys.readouterr().out
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_further_runs_join_the_stored_baseline_in_its_precision(processor, auto):
    processor(False)
    train_arms(auto("mask=stock"))
    processor(True)
    assert precisions(auto("baseline=false", "seeds=[1]")) == ["float32"]


def test_a_stored_baseline_does_not_take_the_sparse_kernel_out_of_float32(processor, auto):
    processor(True)
    train_arms(auto("mask=stock"))
    assert precisions(auto("mask=stock", "kernel=sparse")) == ["float32"]


def test_a_precision_that_was_asked_for_does_not_become_autos(processor, auto):
    processor(False)
    assert precisions(auto("mask=stock", "precision=bfloat16")) == ["bfloat16"]
    assert precisions(auto("mask=stock")) == ["float32"]
