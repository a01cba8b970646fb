"""Whole runs: arms, reuse, resuming and what they leave in their folders."""

import errno
import json
import math
import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

import maskconv
from maskconv.config.compose import compose
from maskconv.config.files import CONF_DIR
from maskconv.data.batches import Batches
from maskconv.export.trained import load_trained
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.runs.identity import Run, plan_runs
from maskconv.runs.results import RunResult, load_result
from maskconv.training import arms
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session, train_arms
from maskconv.utils.errors import CheckFailed, UserError

CPU = Hardware(torch.device("cpu"))
SHORTENED = dict.fromkeys(("gradual_90", "set_90", "rigl_90"), "mask.every=2")
SHORTENED |= {"lottery_90": "mask.rounds=1", "synflow_90": "mask.iterations=5"}


def folders(config):
    return [run.folder for run in plan_runs(config, open_session(config, CPU, World()).dataset, CPU, 1)]


def weights(folder):
    return read_checkpoint(folder / "checkpoint.pt")["model"]


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def curve(result):
    return [replace(record, seconds=0) for record in result.history]


@contextmanager
def after_step(number, action):
    original = Engine.train_step

    def train_step(engine, batch, step):
        figures = original(engine, batch, step)
        if step + 1 == number:
            action(engine)
        return figures

    with mock.patch.object(Engine, "train_step", train_step):
        yield


def crash(engine):
    raise MemoryError


def test_converted_without_a_mask_equals_the_baseline_bit_for_bit(configure):
    config = configure("mask=none", "kernel=auto", "twin_steps=1")
    stock, converted = train_arms(config)
    assert curve(stock) == curve(converted)
    torch.testing.assert_close(*map(weights, folders(config)), rtol=0, atol=0)


def test_the_masked_arm_follows_torchs_own_pruning(configure):
    config = configure("reference=true", "baseline=false", "optimizer.lr=0.001")
    masked, reference = train_arms(config)
    assert (masked.arm, reference.arm) == ("masked", "reference")
    assert masked.layers == reference.layers
    ours, torchs = (load_trained(folder).model.state_dict() for folder in folders(config))
    for name in (key.removesuffix("mask") for key in ours if key.endswith(".mask")):
        torchs[name + "weight"] *= torchs[name + "mask"]
    torch.testing.assert_close(ours, torchs, rtol=1e-2, atol=1e-3)


def test_a_run_folder_holds_result_config_and_events(configure):
    config = configure("seeds=[7]")
    train_arms(config)
    stock, masked = folders(config)
    assert masked.name.startswith("synthetic-resnet20-magnitude_50-seed7-")
    result = json.loads((masked / "result.json").read_text())
    expected = {"format_version": 1, "mask": "magnitude_50", "seed": 7, "dataset": "synthetic", "epochs": 2}
    assert result.items() >= (expected | {"device": "cpu", "generated_data": True}).items()
    assert result["versions"]["torch"] in torch.__version__
    kernels = torch.cat([w.flatten() for key, w in weights(masked).items() if key.endswith("weight") and w.dim() == 4])
    assert result["sparsity"] == pytest.approx((kernels == 0).double().mean().item()) == pytest.approx(0.5)
    assert yaml.safe_load((masked / "config.yaml").read_text())["mask"]["sparsity"] == 0.5

    board = events(masked)
    assert set(board.Tags()["scalars"]) == set(events(stock).Tags()["scalars"])
    assert {"train/loss", "train/learning_rate", "sparsity/conv1", "gradient_norm/conv1"} < set(board.Tags()["scalars"])
    assert "mask/conv1" in board.Tags()["images"]
    assert board.Scalars("final/top1")[0].value == pytest.approx(result["top1"])
    assert "_hparams_/session_start_info" in board.PluginTagToContent("hparams")
    assert not [path for path in masked.iterdir() if path.is_dir()]


PRESETS = {path.stem for path in CONF_DIR.glob("mask/*.yaml") if not path.stem.startswith("compress")}


@pytest.mark.parametrize("mask", sorted(PRESETS - {"file"}))
def test_every_mask_preset_trains_to_its_sparsity_and_loads_again(configure, mask):
    extra = SHORTENED.get(mask, "epochs=1")
    config = configure(f"mask={mask}", "baseline=false", "epochs=1", "twin_steps=1", "optimizer.lr=0.01", extra)
    (result,) = train_arms(config)
    expected = 0.75 if mask == "channel_50" else config.mask.sparsity
    assert result.sparsity == pytest.approx(expected, abs=0.005)
    model, batches = load_trained(folders(config)[0]).model, open_session(config, CPU, World()).batches
    losses = torch.cat([torch.nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in batches.test()])
    assert losses.mean().item() == pytest.approx(result.history[-1].test_loss, rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("name", sorted(path.stem for path in CONF_DIR.glob("experiment/*.yaml")))
def test_every_experiment_preset_runs_on_a_gpu(name, tmp_path):
    """On a few generated images. A preset's trained weights are replaced by a file of untrained ones."""
    overrides = [f"experiment={name}", "device=cuda", "data=synthetic", "data.train_limit=32", "data.test_limit=16"]
    overrides += ["epochs=1", "batch_size=16", "twin_steps=1", f"output={tmp_path}"]
    if (model := compose(overrides).model).weights is not None:
        torch.save(arms.build_model(model.name, 1000, model.stem).state_dict(), tmp_path / "weights.pt")
        overrides.append(f"model.weights={tmp_path / 'weights.pt'}")
    stock, masked = train_arms(compose(overrides))
    assert (stock.sparsity, masked.sparsity) == pytest.approx((0, 0.5), abs=1e-3)
    for result in (stock, masked):
        assert result.device.startswith("cuda")
        assert result.recipe["precision"] != "float32"
        assert 0 < result.history[-1].train_loss < math.inf


@pytest.mark.parametrize(("name", "last_norm"), [("resnet20", "bn2"), ("resnet50", "bn3")])
def test_the_residual_gain_scales_the_last_norm_of_each_block_unless_it_is_trained(
    configure, tmp_path, name, last_norm
):
    def start(*overrides):
        config = configure(f"model={name}", *overrides)
        session = open_session(config, CPU, World())
        return arms.starting_model(plan_runs(config, session.dataset, CPU, 1)[0], session).state_dict()

    plain = start()
    expected = {key: value / 4 if key.endswith(f"{last_norm}.weight") else value for key, value in plain.items()}
    torch.testing.assert_close(start("model.residual_gain=0.25"), expected, rtol=0, atol=0)
    torch.save(plain, tmp_path / "trained.pt")
    torch.testing.assert_close(start("model.residual_gain=0.25", f"model.weights={tmp_path / 'trained.pt'}"), plain)


def test_masks_come_from_a_file(configure, tmp_path):
    masks = maskconv.make_masks(arms.build_model("resnet20", 10), 0.7, score="random")
    maskconv.save_masks(masks, tmp_path / "masks.pt")
    config = configure("mask=file", f"mask.path={tmp_path / 'masks.pt'}", "baseline=false")
    train_arms(config)
    (folder,) = folders(config)
    torch.testing.assert_close(maskconv.get_masks(load_trained(folder).model), masks)
    maskconv.save_masks({name: ~mask for name, mask in masks.items()}, tmp_path / "masks.pt")
    assert folders(config) != [folder]


def test_a_dense_warm_up_follows_the_baseline_until_it_ends(configure):
    stock, masked = train_arms(configure("mask.start=0.75"))
    assert curve(masked)[0] == curve(stock)[0]
    assert masked.sparsity == pytest.approx(0.5)


def test_the_baseline_is_reused_for_another_mask(configure):
    first, _ = train_arms(configure())
    with after_step(1, crash):
        assert train_arms(configure("mask=stock", "strict=true", "kernel=auto", "seeds=[0]")) == [first]


@pytest.mark.parametrize(
    "change",
    [
        *("epochs=3", "batch_size=8", "optimizer.lr=0.2", "optimizer=adamw", "augment.flip=false", "seeds=[1]"),
        *("label_smoothing=0", "data.train_limit=60", "data.test_limit=20", "model=resnet32", "model.stem=imagenet"),
        *("augment.mixup=1", "model.residual_gain=0.1"),
    ],
)
def test_a_changed_recipe_gets_new_folders(configure, change):
    assert not set(folders(configure())) & set(folders(configure(change)))


@pytest.mark.parametrize("change", ["mask.sparsity=0.6", "mask.exclude=[conv1]", "mask.start=0.5", "kernel=auto"])
def test_a_changed_mask_gets_a_new_folder_and_the_same_baseline(configure, change):
    before, after = folders(configure()), folders(configure(change))
    assert before[0] == after[0]
    assert before[1] != after[1]


def test_a_name_cannot_lead_out_of_the_output_folder(configure):
    config = configure("mask.name='../../up'")
    assert folders(config)[1].parent == Path(config.output)


@pytest.mark.parametrize(
    ("overrides", "step", "number"),
    [
        ("mask=stock", 3, signal.SIGINT),
        ("mask=magnitude_90 optimizer=adamw kernel=auto", 4, signal.SIGTERM),
        ("mask=gradual_90 mask.every=2", 3, signal.SIGINT),
        ("mask=rigl_90 mask.every=2", 3, signal.SIGINT),
        ("mask=lottery_90 mask.rounds=1", 10, signal.SIGINT),
        ("mask=stock model.name=mobilenet_v3_small model.stem=imagenet data.resize=32", 5, signal.SIGINT),  # dropout
    ],
)
def test_an_interrupted_run_ends_bit_for_bit_where_a_whole_one_does(configure, tmp_path, overrides, step, number):
    whole = configure("baseline=false", *overrides.split())
    parted = replace(whole, output=str(tmp_path / "parted"))
    with (
        after_step(step, lambda _: os.kill(os.getpid(), number)),
        pytest.raises(KeyboardInterrupt, match=f"step {step}"),
    ):
        train_arms(parted)
    with after_step(step, crash):  # no step is taken twice
        (resumed,) = train_arms(parted)
    assert curve(resumed) == curve(*train_arms(whole))
    torch.testing.assert_close(weights(*folders(parted)), weights(*folders(whole)), rtol=0, atol=0)


def test_an_interrupt_that_ends_a_worker_during_the_evaluation_loses_no_epoch(configure, monkeypatch):
    def test_images(batches):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    config = configure("mask=stock")
    monkeypatch.setattr(Batches, "test", test_images)
    with pytest.raises(KeyboardInterrupt, match="saved at step 4"):
        train_arms(config)
    assert len(read_checkpoint(folders(config)[0] / "checkpoint.pt")["progress"]["history"]) == 1


def test_a_crash_between_checkpoints_doubles_no_curve(configure):
    config = configure("mask=stock")
    with after_step(7, crash), pytest.raises(MemoryError):
        train_arms(config)
    train_arms(config)
    assert [point.step for point in events(*folders(config)).Scalars("train/loss")] == [*range(1, 9)]


@pytest.mark.parametrize("step", [6, 8])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(configure, step):
    config = configure("mask=stock")
    poison = after_step(step, lambda engine: engine.model.fc.weight.data.fill_(float("nan")))
    with poison, pytest.raises(UserError, match=r"became.*optimizer\.lr.*epoch 1"):
        train_arms(config)
    assert all(values.isfinite().all() for values in weights(*folders(config)).values())


def test_a_full_disk_says_what_to_do_and_loses_no_epoch(configure, monkeypatch):
    config = configure("mask=stock")
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    fills = after_step(8, lambda _: monkeypatch.setattr(os, "fsync", full))
    with fills, pytest.raises(UserError, match=r"No space left.*resumes"):
        train_arms(config)
    monkeypatch.undo()
    assert not list(folders(config)[0].glob(".*partial*"))
    with after_step(4, crash):
        assert train_arms(config)[0].epochs == 2


def test_a_disk_that_fills_under_tensorboard_prints_no_traceback(configure, monkeypatch):
    full, tracebacks = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")), mock.Mock()
    monkeypatch.setattr(threading, "excepthook", tracebacks)
    fills = after_step(1, lambda _: monkeypatch.setattr(RecordWriter, "write", full))
    with fills, pytest.raises(UserError, match=r"No space left.*resumes"):
        train_arms(configure("mask=stock"))
    assert not tracebacks.called
    assert threading.excepthook is tracebacks


def test_an_output_that_cannot_be_made_says_what_to_do(configure, tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(UserError, match=r"Cannot write to.*another output"):
        train_arms(configure("mask=stock"))


def test_a_finished_run_is_reused_without_writing_to_its_folder(configure, monkeypatch):
    config = configure("mask=stock", "epochs=1")
    results = train_arms(config)
    monkeypatch.setattr(Run, "claim", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert train_arms(config) == results


def test_divergence_that_a_schedule_meets_first_gets_the_same_message(configure):
    config = configure("mask=gradual_90", "mask.every=1", "baseline=false", "data.train_limit=320")
    poison = after_step(2, lambda engine: engine.model.fc.weight.data.fill_(float("nan")))
    with poison, pytest.raises(UserError, match=r"non-finite by step 3.*optimizer\.lr"):
        train_arms(config)


@pytest.mark.parametrize(
    "exhaust", [mock.Mock(side_effect=torch.OutOfMemoryError()), lambda _: torch.empty(2**60, dtype=torch.uint8)]
)
def test_running_out_of_memory_says_what_to_lower(configure, exhaust):
    with after_step(1, exhaust), pytest.raises(UserError, match=r"out of memory.*batch_size"):
        train_arms(configure("mask=stock"))


def test_a_compiler_that_fails_is_named(configure, monkeypatch):
    def backend(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    failing = torch.compile(lambda images: images + 1, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    with pytest.raises(UserError, match=r"(?s)torch.compile failed.*No working C.*without compile"):
        train_arms(configure("mask=stock", "compile=true"))


def test_a_short_gradual_run_of_the_first_release_resumes_at_its_own_interval(configure, tmp_path):
    config = configure("mask=gradual_90", "baseline=false")
    with mock.patch("maskconv.masks.schedules.pruning.default_interval", return_value=100):
        whole = train_arms(replace(config, output=str(tmp_path / "whole")))
        with after_step(5, crash), pytest.raises(MemoryError):
            train_arms(config)
    assert curve(*train_arms(config)) == curve(*whole)


@pytest.mark.skipif(not hasattr(signal, "SIGXCPU"), reason="needs limits on CPU time")
def test_a_run_saves_itself_at_a_soft_limit_on_cpu_time(configure):
    limit = after_step(2, lambda _: signal.raise_signal(signal.SIGXCPU))
    with limit, pytest.raises(KeyboardInterrupt, match="saved at step"):
        train_arms(configure("mask=stock"))


def test_a_warning_of_the_library_is_one_plain_message(configure, capsys):
    train_arms(configure("mask=rigl_90", "baseline=false", "epochs=1", "seeds=[0,1]"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: The masks will never change")


def test_an_interrupt_while_the_result_is_written_starts_no_further_run(configure, monkeypatch):
    def save(result, folder, original=RunResult.save):
        signal.raise_signal(signal.SIGINT)
        original(result, folder)

    monkeypatch.setattr(RunResult, "save", save)
    config = configure("epochs=1")
    with pytest.raises(KeyboardInterrupt, match="resumes"):
        train_arms(config)
    stock, masked = folders(config)
    assert (stock / "result.json").exists()
    assert not masked.exists()


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_one_weight(path):
    values = read_checkpoint(path)["model"]["fc.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(4) + values[4:]))


def claim_a_huge_tensor(path):
    torch.save(read_checkpoint(path) | {"extra": torch.zeros(1).expand(2**40)}, path)


@pytest.mark.parametrize("damage", [truncate, change_one_weight, claim_a_huge_tensor])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(configure, tmp_path, capsys, damage):
    config = configure("mask=stock", "epochs=3")
    with after_step(10, crash), pytest.raises(MemoryError):
        train_arms(config)
    damage(folders(config)[0] / "checkpoint.pt")
    with after_step(4, crash):
        (result,) = train_arms(config)
    assert "is damaged" in capsys.readouterr().err
    assert curve(result) == curve(*train_arms(replace(config, output=str(tmp_path / "whole"))))


def test_a_truncated_only_checkpoint_says_what_to_do(configure):
    config = configure("mask=stock")
    with after_step(6, crash), pytest.raises(MemoryError):
        train_arms(config)
    truncate(folders(config)[0] / "checkpoint.pt")
    with pytest.raises(UserError, match=r"damaged.*delete the folder"):
        train_arms(config)


def test_a_damaged_result_is_named_and_a_deleted_one_written_again_without_training(configure):
    config = configure("mask=stock")
    results = train_arms(config)
    path = folders(config)[0] / "result.json"
    for text in (json.dumps(json.loads(path.read_text()) | {"top1": None}), "{"):
        path.write_text(text)
        with pytest.raises(UserError, match=r"result\.json"):
            train_arms(config)
    path.unlink()
    with after_step(8, crash):
        assert train_arms(config) == results


def test_the_twin_stops_a_faulty_model_before_anything_trains(configure, monkeypatch):
    def faulty(model, *arguments):
        maskconv.convert(model).layer2[0].conv2.padding_mode = "reflect"

    monkeypatch.setattr(arms, "convert_layers", faulty)
    config = configure("twin_steps=1")
    with pytest.raises(CheckFailed, match=r"layer2\.0\.conv2"):
        train_arms(config)
    assert not Path(config.output).exists()


def test_a_lagging_curve_and_a_layer_without_gradient_are_warned_of(configure, capsys):
    config = configure("data.train_limit=400", "epochs=3", "optimizer.lr=0.02")
    train_arms(configure("data.train_limit=400", "epochs=3", "optimizer.lr=0.02", "mask=stock"))
    assert "warning" not in capsys.readouterr().err
    with after_step(1, lambda engine: engine.model.conv1.set_mask(torch.tensor(False))):
        train_arms(config)
    shown = capsys.readouterr().err
    logged = str(
        [event.tensor_proto.string_val for event in events(folders(config)[1]).Tensors("warnings/text_summary")]
    )
    for text in (shown, logged):
        assert "no gradient reaches conv1" in text
        assert "under the baseline's curve" in text


def test_a_finished_command_reads_each_result_a_few_times_however_many_seeds(configure, monkeypatch):
    config = configure(f"seeds={list(range(30))}")
    for run in plan_runs(config, open_session(config, CPU, World()).dataset, CPU, 1):
        RunResult(run.mask, run.seed, "synthetic", 50.0, 90.0, 0.0, 2, 1.0, "cpu", arm=run.arm).save(run.folder)
    monkeypatch.setattr("maskconv.runs.identity.load_result", reader := mock.Mock(side_effect=load_result))
    assert len(train_arms(config)) == 60
    assert reader.call_count < 120


def test_batches_are_made_for_every_twin_step_and_for_no_score_that_needs_none(configure, monkeypatch):
    made, original = [], Batches.train
    monkeypatch.setattr(Batches, "train", lambda *arguments: made.append(arguments[-1]) or original(*arguments))
    monkeypatch.setattr("maskconv.checks.twinning.run.Step.run", lambda _: [])
    train_arms(configure("mask.score_batches=10000", "twin_steps=11", "baseline=false", "epochs=0"))
    assert made == [*range(11)]
