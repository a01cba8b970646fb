"""int8 files, as the runtimes really run them. All inputs are generated."""

import copy
from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import maskconv
from maskconv import OnnxModel, export_onnx
from maskconv.deploy.int8 import balancing, graph, grids, rounding
from maskconv.utils.calling import tensors_in

pytestmark = pytest.mark.filterwarnings("error:(ONNX Runtime runs only|In int8)")


class Mixed(nn.Module):
    """A residual block, a depthwise one and attention, with a detector's several outputs and a choice of rows."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(
            nn.Conv2d(16, 16, (2, 3), padding="same", groups=2), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        )
        self.inverted = nn.Sequential(
            nn.Conv2d(16, 32, 1, bias=False), nn.ReLU6(), nn.Conv2d(32, 32, 3, 2, 1, groups=32), nn.Hardswish()
        )
        self.norm, self.qkv, self.classes = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 10)
        self.boxes = nn.Conv2d(32, 4, 1)

    def forward(self, images):
        x = self.stem(images)
        x = self.inverted((x + self.branch(x)).relu())
        tokens = x.flatten(2).mT
        tokens = tokens + F.scaled_dot_product_attention(*self.qkv(self.norm(tokens))[:, None].chunk(3, -1))[:, 0]
        scores = self.classes(tokens)
        return {"scores": scores, "boxes": (self.boxes(x), scores.flatten(1).topk(3).values)}


def error(found, expected):
    return max(float((a - b).std() / b.std()) for a, b in zip(tensors_in(found), tensors_in(expected), strict=True))


def stored(path):
    return {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in onnx.load(path).graph.initializer
    }


def weights_in(path):
    return [value for name, value in stored(path).items() if name.endswith(".weight.levels")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    torch.manual_seed(0)
    model, batches = Mixed().eval().requires_grad_(False), torch.randn(256, 3, 12, 12).split(50)
    folder = tmp_path_factory.mktemp("mixed")
    source = export_onnx(model, batches, folder / "float.onnx")
    return model, batches, source, export_onnx(source, batches, folder / "int8.onnx", int8=True)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("size", [1, 70])
def test_the_file_computes_the_model_at_any_batch_size(mixed, runtime, size):
    pytest.importorskip(runtime)
    model, _, _, path = mixed
    images = torch.randn(size, 3, 12, 12)
    found, expected = OnnxModel(path, runtime)(images), model(images)
    assert found["boxes"][1].shape == (size, 3)
    assert 0 < error([found["scores"], found["boxes"][0]], [expected["scores"], expected["boxes"][0]]) < 0.04


def test_the_file_is_standard_and_onnx_runtime_runs_every_layer_in_integers(mixed):
    file = onnx.load(mixed[3])
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in file.graph.node} == {""}
    kinds = Counter(node.op_type for node in graph.optimised(file, "ALL").graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["Conv"], kinds["Gemm"]) == (6, 1, 0, 0)
    assert kinds["QGemm"] + kinds["MatMulIntegerToFloat"] == 2
    assert "inverted.2/Conv" in {node.name for node in file.graph.node}


def test_openvino_runs_every_layer_in_integers(mixed):
    openvino = pytest.importorskip("openvino")
    steps = openvino.Core().compile_model(mixed[3], "CPU").get_runtime_model().get_ops()
    facts = [{key: value.astype(str) for key, value in step.get_rt_info().items()} for step in steps]
    layers = [each["runtimePrecision"] for each in facts if each["layerType"] in ("Convolution", "FullyConnected")]
    assert len(layers) == 8
    assert set(layers) <= {"u8", "i8"}


def test_the_symmetric_form_has_signed_activations_and_no_zero_points(mixed, tmp_path):
    model, batches, source, _ = mixed
    path = export_onnx(source, batches, tmp_path / "m.onnx", int8=True, symmetric=True)
    zeros = [value for name, value in stored(path).items() if name.endswith(".zero")]
    assert {(zero.dtype, bool(zero.any())) for zero in zeros} == {(torch.int8, False)}
    images = torch.randn(9, 3, 12, 12)
    assert error(OnnxModel(path)(images)["scores"], model(images)["scores"]) < 0.06


def test_balancing_changes_the_weights_and_not_the_outputs(mixed, tmp_path):
    model, batches, source, _ = mixed
    before = graph.Graph(graph.folded(source))
    after = balancing.balanced(before, [{"images": batches[0].numpy()}])
    pairs = zip(before.layers, after.layers, strict=True)
    changed = {old.node.name.partition("/")[0] for old, new in pairs if not torch.equal(old.weight, new.weight)}
    assert changed == {"stem.0", "branch.0", "branch.2", "inverted.0", "qkv"}
    onnx.save(after.model, tmp_path / "m.onnx")
    assert error(OnnxModel(tmp_path / "m.onnx")(batches[1]), model(batches[1])) < 1e-4


@pytest.fixture(scope="module")
def saturating(tmp_path_factory):
    """Every weight is near the largest of its filter, with one sign, and so is every input."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 16, 1), nn.Flatten(), nn.Linear(64, 8)]
    model = nn.Sequential(*layers).requires_grad_(False)
    for layer in model[0], model[1], model[3]:
        layer.weight.uniform_(0.9, 1).div_(layer.weight[0].numel())
    images = torch.rand(200, 1, 1, 1) + 0.05 * torch.rand(200, 32, 4, 4)
    return model, images, export_onnx(model, [images], tmp_path_factory.mktemp("full") / "m.onnx", int8=True)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_products_do_not_saturate_without_vnni(saturating, runtime):
    pytest.importorskip(runtime)
    model, images, path = saturating
    assert [int(weight.abs().max()) for weight in weights_in(path)] == [127, 64, 64]
    assert error(OnnxModel(path, runtime)(images), model(images)) < 0.02


def test_masks_survive_and_the_model_is_left_as_it_was(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8))
    model[1].weight.data[:2] = torch.tensor([0, 1e-9])  # filters that are all bias
    model[1].bias.data.fill_(0.5)
    maskconv.prune(model, 0.5, pattern="2:4")
    before, images = copy.deepcopy(model.state_dict()), torch.randn(64, 8, 6, 6)
    path = export_onnx(model, [(image[None], 0) for image in images], tmp_path / "m.onnx", int8=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    for levels, mask in zip(weights_in(path), maskconv.get_masks(model).values(), strict=True):
        assert levels.any()
        assert not levels[~mask].any()
    assert error(OnnxModel(path)(images), model.eval()(images).detach()) < 0.03


def test_the_layer_that_int8_would_ruin_stays_in_float(tmp_path):
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))
    units = torch.tensor([1e4, 1, 1, 1])
    model.requires_grad_(False)[0].weight.div_(units)
    rows = torch.randn(600, 4) * units
    path = export_onnx(model, [rows[:500]], tmp_path / "m.onnx", int8=True)
    assert [weight.numel() for weight in weights_in(path)] == [32 * 32, 32 * 8]
    assert error(OnnxModel(path)(rows[500:]), model(rows[500:])) < 0.03


def test_a_file_that_fails_on_unseen_inputs_is_not_kept(mixed, tmp_path):
    _, batches, source, _ = mixed
    (path := tmp_path / "m.onnx").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="unseen inputs are off by"):
        export_onnx(source, [batches[0][:28] / 100, batches[1][:4] * 100], path, int8=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_rounding_in_turn_beats_rounding_to_nearest():
    patches = torch.randn(2, 2000, 300) + 2 * torch.randn(2, 2000, 20) @ torch.randn(2, 20, 300)
    weight = 20 * torch.randn(2, 5, 300).clamp(-3, 3)
    levels = rounding.round_in_turn(weight, patches.mT @ patches, torch.full_like(weight, 64))
    assert torch.equal(levels, levels.round().clamp(-64, 64))
    assert ((levels - weight) @ patches.mT).norm() < 0.4 * ((weight.round() - weight) @ patches.mT).norm()


@settings(max_examples=20)
@given(st.integers(0, 99), st.floats(-3, 3), st.sampled_from([1e-6, 1.0, 1e6]), st.booleans(), st.booleans())
def test_a_grid_holds_zero_and_is_no_worse_than_min_max(seed, shift, size, rectified, symmetric):
    values = size * (torch.randn(20_000, generator=torch.Generator().manual_seed(seed)) ** 3 + shift)
    values = values.relu() if rectified else values
    low, high = float(values.min().clamp(max=0)), float(values.max().clamp(min=0))
    scale = max(-low, high) / 127 if symmetric else (high - low) / 255
    plain = torch.fake_quantize_per_tensor_affine(values, scale, 128 if symmetric else round(-low / scale), 0, 255)
    grid = grids.choose_grid(list(values.split(7000)), symmetric)
    assert grid.snap(torch.zeros(1)) == 0
    assert (grid.snap(values) - values).norm() <= 1.02 * (plain - values).norm()


def test_the_memory_format_leaves_no_trace_in_the_file(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    images = torch.randn(8, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    path = export_onnx(model.to(memory_format=torch.channels_last), [images], tmp_path / "float.onnx")
    assert "Gather" not in {node.op_type for node in onnx.load(path).graph.node}
    assert not model[0].weight.is_contiguous()
