"""What the first release (commit 8f62922) stored still opens, and its runs are found and resumed.

That commit wrote everything in release_8f62922.zip, with torch 2.14 and on generated data alone:

- masks.*, compact.pt and resnet20.pickle hold `prune(build_model("resnet20", 10), 0.98, budget="erk")`, after some
  batches of noise in training mode.
- subclass.pickle holds timm's `Conv2dSame`, then an `nn.Conv2d` with `ClipGradient(0.01)` and `BinaryConnect()`, both
  half pruned.
- runs/ is what `maskconv train` left with RECIPE: FINISHED with its baseline and its `state_dict` export, and
  INTERRUPTED, which got SIGINT after step 6 of 8. The events, the locks, the baseline's checkpoint and the previous
  checkpoint are left out.
- expected.pt has four noise images, that commit's outputs for them, and `fc.weight` after it resumed INTERRUPTED.

Never make these files again with later code. Nothing here depends on the processor: floats are compared to rounding,
and the generated images, whose hash is in the folders' names, are bytes that no rounding in float64 can change.
"""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import maskconv
from maskconv.cli import main
from maskconv.config.compose import compose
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


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """Unpacks the files into the current folder."""
    with zipfile.ZipFile(Path(__file__).with_name("release_8f62922.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return torch.load("expected.pt", weights_only=True)


def resnet20(state):
    model = build_model("resnet20", 10).eval()
    model.load_state_dict(state)
    return model


def assert_outputs(model, expected, name):
    assert_close(model(expected["images"]), expected[name], rtol=1e-4, atol=1e-5)


def stored_runs():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["masks.pt", "masks.npz", "masks.safetensors"])
def test_a_mask_file_marks_the_live_weights(name):
    masks, weights = maskconv.load_masks(name), maskconv.load_compact("compact.pt")
    live = {key.removesuffix(".weight"): weight != 0 for key, weight in weights.items() if weight.dim() == 4}
    assert_close(masks, live)
    assert sum(int(mask.sum()) for mask in masks.values()) == round(0.02 * 270_256)


def test_a_compact_file_gives_its_outputs_and_its_masks(expected):
    assert_outputs(resnet20(maskconv.load_compact("compact.pt")), expected, "resnet20")
    masked = maskconv.convert(build_model("resnet20", 10))
    masked.load_state_dict(maskconv.load_compact("compact.pt", masks=True))
    assert_close(maskconv.get_masks(masked), maskconv.load_masks("masks.pt"))


def test_a_pickled_resnet_has_todays_classes_and_its_masks():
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


def test_a_finished_run_and_its_baseline_are_reused_untouched():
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
