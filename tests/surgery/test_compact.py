import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskconv


def network():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ConvTranspose2d(5, 7, 3), nn.Linear(6, 3))


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, equal_nan=True)


@given(
    density=st.sampled_from([0, 0.1, 0.5, 1]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    transform=st.sampled_from([None, torch.sign]),
)
def test_round_trip(tmp_path_factory, density, dtype, memory_format, transform):
    model = network().to(dtype, memory_format=memory_format)
    expected = copy.deepcopy(model.state_dict())
    maskconv.convert(model, weight_transform=transform)
    for index in (0, 2):
        weight = model[index].weight.detach()
        weight[0] = 0  # live, although zero
        model[index].set_mask(torch.rand(weight.shape) < density)
        expected[f"{index}.weight"] = (transform or torch.clone)(weight) * model[index].mask
        weight[~model[index].mask] = torch.nan
    before = copy.deepcopy(model.state_dict())
    path = tmp_path_factory.mktemp("compact") / "model.pt"
    maskconv.save_compact(model, path)
    assert_same(model.state_dict(), before)
    assert_same(maskconv.load_compact(path), expected)
    network().load_state_dict(maskconv.load_compact(path))
    fresh = maskconv.convert(network())
    fresh.load_state_dict(maskconv.load_compact(path, masks=True))
    assert_same(maskconv.get_masks(fresh), maskconv.get_masks(model))


def test_resnet50_at_90_percent_takes_at_most_16_percent(tmp_path):
    model = torchvision.models.resnet50(num_classes=100)
    torch.save(model.state_dict(), tmp_path / "dense.pt")
    maskconv.save_compact(maskconv.prune(model, 0.9), tmp_path / "compact.pt")
    assert (tmp_path / "compact.pt").stat().st_size <= 0.16 * (tmp_path / "dense.pt").stat().st_size


def test_a_stock_models_zeros_are_left_out_and_a_shared_weight_is_stored_once(tmp_path):
    layer = maskconv.restore(maskconv.prune(nn.Conv2d(100, 100, 3), 0.9))
    model = nn.Sequential(layer, layer)
    maskconv.save_compact(model, tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size < 0.15 * layer.weight.nbytes
    assert_same(maskconv.load_compact(tmp_path / "model.pt", masks=True), model.state_dict())


def test_files_that_cannot_be_read(tmp_path):
    path = tmp_path / "model.pt"
    maskconv.save_compact(maskconv.prune(network(), 0.5), path)
    with pytest.raises(ValueError, match="load_compact"):
        maskconv.load_masks(path)
    contents = torch.load(path, weights_only=True)
    entry = contents["tensors"]["0.weight"]
    for changed, message in [
        (contents | {"format_version": 2}, "Upgrade"),
        (contents | {"tensors": {"0.weight": entry | {"bits": entry["bits"][:-1]}}}, "damaged"),
        (contents | {"tensors": {"0.weight": entry | {"values": entry["values"][:-1]}}}, "damaged"),
        (network().state_dict(), "not a compact file"),
    ]:
        torch.save(changed, path)
        with pytest.raises(ValueError, match=message):
            maskconv.load_compact(path)
