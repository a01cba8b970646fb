"""What the released commits stored still opens, and their runs are found and resumed.

Commit 8f62922 wrote everything in release_8f62922.zip, with torch 2.14 and on generated data alone:

- masks.*, compact.pt and resnet20.pickle hold `prune(build_model("resnet20", 10), 0.98, budget="erk")`, after some
  batches of noise in training mode.
- subclass.pickle holds timm's `Conv2dSame`, then an `nn.Conv2d` with `ClipGradient(0.01)` and `BinaryConnect()`, both
  half pruned.
- runs/ is what `maskconv train` left with RECIPE: FINISHED with its baseline and its `state_dict` export, and
  INTERRUPTED, which got SIGINT after step 6 of 8. The events, the locks, the baseline's checkpoint and the previous
  checkpoint are left out.
- expected.pt has four noise images, that commit's outputs for them, and `fc.weight` after it resumed INTERRUPTED.

Commit 7dbdc8a wrote release_7dbdc8a.zip in the same way, around the network in its tiny_net.py:

- NAME.pickle is a whole model and NAME.pt its `state_dict`. `masked` is 75% pruned, and is also in `fused`, masks.* and
  compact.pt. `unzeroed` got its masks from `layer.set_mask`, `tied` is a convolution and a transposed one with one
  weight, `binary` has `BinaryConnect()`, `own_conv` has `conv=F.conv2d`, and `shrunk` lost half of its channels.
- `rigl`, `st3` and `feather` stand at step 3 of the 8 in `train`. Their .pt files list the states of the model, the
  optimizer and the schedule.
- results/ is from `save_result`. runs/ is from TINY_RECIPE: `channel_50` with its baseline (copied as trained.pt) and
  its export, and those of TINY_INTERRUPTED, which got SIGINT after step 3 of 8. The events and the locks are left out.
- expected.pt has the images and labels, and that commit's outputs and masks, also after it went on to the end.

Never make these files again with later code. Nothing here depends on the processor: floats are compared to rounding,
and the generated images, whose hash is in the folders' names, are bytes that no rounding in float64 can change.
"""

import json
import runpy
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import maskconv
from maskconv.cli import main
from maskconv.config.compose import compose
from maskconv.evaluation import open_classifier
from maskconv.export.trained import load_trained
from maskconv.models import build_model
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.training.experiment import train_arms

RECIPE = [
    *("model=resnet20", "data=synthetic", "data.train_limit=64", "data.test_limit=30", "data.resize=8"),
    *("batch_size=16", "epochs=2", "optimizer.lr=0.02", "device=cpu", "kernel=dense", "twin_steps=0"),
]
FINISHED = ["mask=erk_90", "mask.sparsity=0.98"]
INTERRUPTED = ["mask=rigl_90", "mask.sparsity=0.98", "mask.every=2"]
FINISHED_RUN = Path("runs/synthetic-resnet20-erk_90-seed0-500c9635")
INTERRUPTED_RUN = Path("runs/synthetic-resnet20-rigl_90-seed0-b205dcf8")

TINY_RECIPE = ["model.name=tiny_net.py:build", *RECIPE[1:]]
OLD_CHANNEL_PRESET = ["mask=channel_50", "mask.score=magnitude"]
TINY_INTERRUPTED = {
    "st3": ["mask=st3_90"],
    "compress": ["mask=compress_50", "model.weights=trained.pt", "baseline=false"],
    "channel": [
        "mask=channel_50",
        "mask.score=magnitude",
        "mask.sparsity=0.25",
        "optimizer.average=0.5",
        "baseline=false",
    ],
}
SCHEDULES = {"rigl": {"every": 2}, "st3": {}, "feather": {}}


def unpack(commit, folder, monkeypatch):
    with zipfile.ZipFile(Path(__file__).with_name(f"release_{commit}.zip")) as archive:
        archive.extractall(folder)
    monkeypatch.chdir(folder)
    return torch.load("expected.pt", weights_only=True)


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks the files of 8f62922 into the current folder."""
    return unpack("8f62922", tmp_path, monkeypatch)


@pytest.fixture
def second(tmp_path, monkeypatch):
    """The same for 7dbdc8a."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield unpack("7dbdc8a", tmp_path, monkeypatch)
    sys.modules.pop("tiny_net", None)


def tiny_net():
    return runpy.run_path("tiny_net.py")["build"]().eval()


def loaded(model, state):
    model.load_state_dict(torch.load(state, weights_only=True) if isinstance(state, str | Path) else state)
    return model


def resnet20(state):
    return loaded(build_model("resnet20", 10).eval(), state)


def assert_outputs(model, expected, name):
    assert_close(model(expected["images"]), expected[name], rtol=1e-4, atol=1e-5)


def stored_runs():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["masks.pt", "masks.npz", "masks.safetensors"])
def test_a_mask_file_marks_the_live_weights(name, expected):
    masks, weights = maskconv.load_masks(name), maskconv.load_compact("compact.pt")
    live = {key.removesuffix(".weight"): weight != 0 for key, weight in weights.items() if weight.dim() == 4}
    assert_close(masks, live)
    assert sum(int(mask.sum()) for mask in masks.values()) == round(0.02 * 270_256)


def test_a_compact_file_gives_its_outputs_and_its_masks(expected):
    assert_outputs(resnet20(maskconv.load_compact("compact.pt")), expected, "resnet20")
    masked = maskconv.convert(build_model("resnet20", 10))
    masked.load_state_dict(maskconv.load_compact("compact.pt", masks=True))
    assert_close(maskconv.get_masks(masked), maskconv.load_masks("masks.pt"))


def test_a_pickled_resnet_has_todays_classes_and_its_masks(expected):
    model = torch.load("resnet20.pickle", weights_only=False)
    fresh = maskconv.convert(build_model("resnet20", 10))
    assert [type(module) for module in model.modules()] == [type(module) for module in fresh.modules()]
    assert_close(maskconv.get_masks(model), maskconv.load_masks("masks.pt"))


@pytest.mark.parametrize("name", ["resnet20", "subclass"])
def test_a_pickled_model_runs_trains_and_restores(name, expected):
    model = torch.load(f"{name}.pickle", weights_only=False)
    assert_outputs(model, expected, name)

    model(expected["images"]).square().sum().backward()
    layers = list(maskconv.masked_layers(model).values())
    assert layers[-1].weight.grad.any()
    assert not any(layer.weight.grad[~layer.mask].any() for layer in layers)
    if name == "subclass":
        assert layers[-1].weight.grad.abs().max() == pytest.approx(0.01)  # the limit of its ClipGradient

    assert not maskconv.masked_layers(maskconv.restore(model))
    assert_outputs(model, expected, name)


def test_a_finished_run_and_its_baseline_are_reused_untouched(expected):
    before = stored_runs()
    stock, masked = train_arms(compose([*RECIPE, *FINISHED]))
    assert stored_runs() == before
    assert (stock.top1, masked.top1, masked.sparsity) == pytest.approx((100 * 4 / 30, 10, 0.98), abs=1e-4)
    assert [record.train_loss for record in masked.history] == pytest.approx([2.448, 2.254], abs=1e-3)
    assert stock.generated_data
    assert masked.generated_data


def test_an_export_loads_and_takes_a_further_format(expected):
    export = FINISHED_RUN / "export"
    assert_outputs(resnet20(torch.load(export / "state_dict.pt", weights_only=True)), expected, "export")
    assert_outputs(load_trained(FINISHED_RUN).model, expected, "export")

    assert main(["export", str(FINISHED_RUN), "--format", "compact"]) == 0
    assert_outputs(resnet20(maskconv.load_compact(export / "compact.pt")), expected, "export")
    assert set(json.loads((export / "model.json").read_bytes())["files"]) == {"state_dict.pt", "compact.pt"}


def test_an_interrupted_run_resumes_in_its_folder_and_ends_where_the_release_did(expected, capsys, monkeypatch):
    monkeypatch.setattr("maskconv.machine.hardware.cpu_has_bfloat16", lambda: True)  # it began in float32
    folders = sorted(Path("runs").iterdir())
    _, resumed = train_arms(compose([*RECIPE, *INTERRUPTED]))
    assert "Resuming at step 6 of 8." in capsys.readouterr().out
    assert sorted(Path("runs").iterdir()) == folders
    assert (INTERRUPTED_RUN / "result.json").is_file()
    assert [record.train_loss for record in resumed.history] == pytest.approx([2.49322, 2.22462], abs=1e-4)
    weights = read_checkpoint(INTERRUPTED_RUN / "checkpoint.pt")["model"]
    assert_close(weights["fc.weight"], expected["resumed fc"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["masks.pt", "masks.npz", "masks.safetensors", "masked.pt"])
def test_the_second_releases_mask_files(name, second):
    assert_close(maskconv.load_masks(name), second["masked masks"])


def test_the_second_releases_compact_and_shrunk_files(second):
    assert_outputs(loaded(tiny_net(), maskconv.load_compact("compact.pt")), second, "masked")
    masked = loaded(maskconv.convert(tiny_net()), maskconv.load_compact("compact.pt", masks=True))
    assert_close(maskconv.get_masks(masked), second["masked masks"])
    assert_outputs(maskconv.load_shrunk(tiny_net(), torch.load("shrunk.pt", weights_only=True)), second, "shrunk")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("masked", {}),
        ("unzeroed", {}),
        ("binary", {"weight_transform": maskconv.BinaryConnect()}),
        ("own_conv", {"conv": F.conv2d}),
    ],
)
def test_the_second_releases_state_dicts(name, options, second):
    model = loaded(maskconv.convert(tiny_net(), **options), f"{name}.pt")
    assert_outputs(model, second, name)
    assert_close(maskconv.get_masks(model), second[f"{name} masks"])


@pytest.mark.parametrize("name", ["masked", "unzeroed", "tied", "binary", "own_conv", "fused", "shrunk", *SCHEDULES])
def test_the_second_releases_pickled_models_run_and_train_under_their_masks(name, second):
    model = torch.load(f"{name}.pickle", weights_only=False)
    assert_outputs(model, second, name)
    assert_close(maskconv.get_masks(model), second[f"{name} masks"])

    model.train()(second["images"]).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    for layer in maskconv.masked_layers(model).values():
        assert layer.mask is None or not layer.weight.grad[~layer.mask].any()
    if name == "tied":
        assert model[0].weight is model[2].weight
        assert model[0].mask is model[2].mask


@pytest.mark.parametrize("name", ["masked", "unzeroed", "tied", "binary"])
def test_the_second_releases_pickled_models_restore(name, second):
    model = maskconv.restore(torch.load(f"{name}.pickle", weights_only=False))
    assert not maskconv.masked_layers(model)
    assert_outputs(model, second, name)


def train(model, optimizer, schedule, images, labels):
    while schedule.steps_done < 8:
        optimizer.zero_grad()
        F.cross_entropy(model.train()(images), labels).backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_of_the_second_release_goes_on_to_the_same_end(name, second):
    model = maskconv.convert(tiny_net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = maskconv.make_schedule(name, model, optimizer, sparsity=0.75, steps=8, **SCHEDULES[name])
    for part, state in zip((model, optimizer, schedule), torch.load(f"{name}.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    train(model, optimizer, schedule, second["images"], second["labels"])
    assert_close(maskconv.get_masks(model), second[f"{name} masks at the end"])
    assert_outputs(model.eval(), second, f"{name} at the end")


def test_the_second_releases_finished_runs_are_reused_untouched(second):
    before = stored_runs()
    stock, masked = train_arms(compose([*TINY_RECIPE, *OLD_CHANNEL_PRESET]))
    assert stored_runs() == before
    losses = [record.train_loss for result in (stock, masked) for record in result.history]
    assert losses == pytest.approx([2.29825, 2.24147, 2.31513, 2.28591], abs=1e-5)


@pytest.mark.parametrize(
    "file", ["../checkpoint.pt", "state_dict.pt", "compact.pt", "shrunk.pt", "model.onnx", "shrunk.onnx"]
)
def test_each_file_of_the_second_releases_export_opens(file, second):
    (export,) = Path("runs").glob("*/export")
    assert_outputs(open_classifier(export / file, "cpu", run_code=True).run.model, second, "export")


def test_the_second_releases_results_are_compared(second, capsys):
    assert main(["compare", "results"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "mine" in line and "89.5" in line]
    assert "-0.5" in row


def test_a_run_of_the_old_channel_preset_resumes_from_its_own_config(second, capsys):
    (folder,) = [path for path in Path("runs").glob("*channel_50*") if not (path / "result.json").exists()]
    train_arms(compose([f"--config-dir={folder}"]))
    assert "Resuming at step 3 of 8." in capsys.readouterr().out
    assert (folder / "result.json").exists()


@pytest.mark.parametrize("name", TINY_INTERRUPTED)
def test_an_interrupted_run_of_the_second_release_ends_where_the_release_did(name, second, capsys):
    folders, finished = sorted(Path("runs").iterdir()), set(Path("runs").glob("*/result.json"))
    resumed = train_arms(compose([*TINY_RECIPE, *TINY_INTERRUPTED[name]]))[-1]
    output = capsys.readouterr().out
    assert "Resuming at step 3 of 8." in output
    assert "Compressing" not in output  # compressed.pt is read
    assert sorted(Path("runs").iterdir()) == folders
    assert [record.train_loss for record in resumed.history] == pytest.approx(
        second[f"resumed {name} losses"], abs=1e-4
    )
    (result,) = set(Path("runs").glob("*/result.json")) - finished
    model = load_trained(result.parent, run_code=True).model
    assert_close(maskconv.get_masks(model), second[f"resumed {name} masks"])
    assert_outputs(model, second, f"resumed {name}")
