import argparse
import functools
import os
import shutil
import urllib.error

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import prune
from torch.testing import assert_close

import maskconv
from maskconv.models import build_model, resolve_weights
from maskconv.models.weights import load_weights
from maskconv.utils.errors import UserError


@pytest.fixture
def state():
    return build_model("resnet20", 10).state_dict()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "weights.PTH")


@pytest.mark.parametrize(
    "save",
    [
        save_file,
        lambda state, path: torch.save({"state_dict": state, "epoch": 3}, path),
        lambda state, path: torch.save({"model": {f"_orig_mod.module.{k}": v for k, v in state.items()}}, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    ],
    ids=["safetensors", "nested", "prefixed", "legacy"],
)
def test_every_form_gives_the_same_model_and_hash(state, path, tmp_path, save):
    torch.save(state, tmp_path / "plain.pt")
    save(state, path)
    assert_close(build_model("resnet20", 10, weights=path).state_dict(), state, atol=0, rtol=0)
    assert resolve_weights("resnet20", path) == resolve_weights("resnet20", str(tmp_path / "plain.pt"))


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model_state", "model", "net", "network"])
def test_weights_and_masks_are_found_under_the_same_keys(path, key):
    model = maskconv.prune(build_model("resnet20", 10), 0.5)
    torch.save({"model": {"depth": 20}, key: model.state_dict()}, path)
    assert_close(maskconv.load_masks(path), maskconv.get_masks(model))
    assert_close(build_model("resnet20", 10, weights=path).state_dict(), maskconv.restore(model).state_dict())


@pytest.mark.parametrize(
    ("taken", "other"), [("model", "model_state_dict"), ("model", "model_state"), ("net", "model_state")]
)
def test_of_two_state_dicts_the_one_that_the_first_release_took_is_taken(state, path, taken, other):
    torch.save({other: {key: value + 1 for key, value in state.items()}, taken: state}, path)
    assert_close(build_model("resnet20", 10, weights=path).state_dict(), state, atol=0, rtol=0)


def test_a_changed_file_has_another_hash(state, path):
    torch.save(state, path)
    first = resolve_weights("resnet20", path)
    state["fc.bias"][0] += 1e-3
    torch.save(state, path)
    assert resolve_weights("resnet20", path) != first


def test_masks_zero_the_pruned_weights(path):
    model = maskconv.prune(build_model("resnet20", 10), 0.5)
    model.conv1.weight.detach().masked_fill_(~model.conv1.mask, torch.nan)
    torch.save(model.state_dict(), path)
    assert_close(build_model("resnet20", 10, weights=path).state_dict(), maskconv.restore(model).state_dict())


def test_masks_of_torch_prune_zero_the_pruned_weights(path):
    model = build_model("resnet20", 10)
    prune.l1_unstructured(model.conv1, "weight", 0.5)
    torch.save(model.state_dict(), path)
    assert torch.equal(build_model("resnet20", 10, weights=path).conv1.weight, model.conv1.weight)


def test_another_head_and_stem_start_afresh(state, path, caplog):
    caplog.set_level("INFO")
    torch.save(state | {"conv1.weight": torch.ones(16, 3, 7, 7)}, path)
    torch.manual_seed(1)
    fresh = build_model("resnet20", 5).state_dict()
    torch.manual_seed(1)
    expected = state | {key: fresh[key] for key in ("conv1.weight", "fc.weight", "fc.bias")}
    assert_close(build_model("resnet20", 5, weights=path).state_dict(), expected, atol=0, rtol=0)
    assert "The stem (conv1) starts afresh" in caplog.text
    assert "The head (fc) starts afresh" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: build_model("resnet32", 10).state_dict(), r"unexpected \(first: layer1\.3\.conv1\.weight"),
        (lambda state: {k: v for k, v in state.items() if k != "bn1.bias"}, r"1 missing \(first: bn1\.bias"),
        (lambda state: state | {"fc.weight": torch.ones(10, 9)}, r"fc\.weight is 10×9, not 10×64"),
        (lambda state: state | {"conv1.weight": torch.ones(16, 1, 3, 3)}, r"conv1\.weight is 16×1×3×3"),
        (lambda state: state | {"fc.bias": torch.full((10,), torch.nan)}, r"not finite \(first: fc\.bias"),
        (lambda state: state | {"conv1.mask": torch.ones(5)}, r"conv1\.mask is 5"),
        (lambda state: {"epoch": 3}, "holds no state dict"),
        (lambda state: torch.nn.ReLU(), "holds Python objects"),
    ],
)
def test_any_other_mismatch_is_named(state, path, change, message):
    torch.save(change(state), path)
    with pytest.raises(UserError, match=message):
        build_model("resnet20", 10, weights=path)


def test_infinities_that_the_model_is_built_with_are_no_damage(path):
    stored, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for each in (stored, model):
        each.register_buffer("attention", torch.tensor([0, -torch.inf]))
    torch.save(stored.state_dict(), path)
    load_weights(model, "mine:Net", path)
    assert_close(model.state_dict(), stored.state_dict())


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_truncated_file_is_named(state, path, save):
    save(state, path)
    os.truncate(path, 5000)
    with pytest.raises(UserError, match=r"weights\.PTH .* damaged"):
        resolve_weights("resnet20", path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [("runs/gone.pth", "does not exist"), ("/no/such", "does not exist"), ("V3", "IMAGENET1K_V1, IMAGENET1K_V2")],
)
def test_an_unknown_source_is_named(weights, message):
    with pytest.raises(UserError, match=message):
        resolve_weights("resnet50", weights)


def test_torchvision_weights_are_downloaded_once_with_their_checksum(state, path, tmp_path, monkeypatch):
    calls = []

    def download(url, target, checksum, **_):
        calls.append((url.rpartition("/")[2], checksum))
        if len(calls) == 1:
            raise urllib.error.URLError("Network is unreachable")
        shutil.copy(path, target)

    torch.save(state, path)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(UserError, match=r"unreachable.*set model\.weights to the file"):
        resolve_weights("resnet50", "DEFAULT")
    for spelling in ("DEFAULT", "imagenet1k_v2", "ResNet50_Weights.IMAGENET1K_V2"):
        assert resolve_weights("resnet50", spelling) == resolve_weights("resnet50", path)
    assert calls == [("resnet50-11ad3fa6.pth", "11ad3fa6")] * 2


def test_a_hub_repository_loads_or_is_named(state, path, monkeypatch):
    def download(repository, file):
        if (repository, file) != ("owner/resnet20.a1", "model.safetensors"):
            raise OSError("Repository not found.\nRequest ID: 1")
        return path

    save_file(state, path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_close(build_model("resnet20", 10, weights="owner/resnet20.a1").state_dict(), state)
    with pytest.raises(UserError, match=r"owner/other is not a local file.*\(Repository not found\.\)"):
        resolve_weights("resnet20", "owner/other")


def test_a_cached_repository_without_safetensors_loads_offline(state, tmp_path, monkeypatch):
    folder, revision = tmp_path / "models--owner--cached", "0" * 40
    (folder / "refs").mkdir(parents=True)
    (folder / "refs" / "main").write_text(revision)
    (folder / "snapshots" / revision).mkdir(parents=True)
    torch.save(state, folder / "snapshots" / revision / "pytorch_model.bin")
    offline = functools.partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, local_files_only=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert_close(build_model("resnet20", 10, weights="owner/cached").state_dict(), state)


def test_a_checkpoint_may_hold_its_scripts_arguments(state, path):
    torch.save({"state_dict": state, "args": argparse.Namespace(lr=0.1)}, path)
    assert_close(build_model("resnet20", 10, weights=path).state_dict(), state)


def test_training_can_start_from_the_state_of_a_transformed_model(tmp_path):
    model = maskconv.convert(build_model("resnet20", 10), weight_transform=maskconv.BinaryConnect())
    torch.save(model.state_dict(), tmp_path / "binary.pt")
    assert torch.equal(
        build_model("resnet20", 10, weights=str(tmp_path / "binary.pt")).conv1.weight, model.conv1.weight
    )
