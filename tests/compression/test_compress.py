"""`compress`, `recalibrate` and `sensitivity` on small networks and generated images."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskconv
from maskconv.compression import samples, speedup, study


class Network(nn.Module):
    """Residual, depthwise, grouped and transposed layers, with or without batch norm."""

    def __init__(self, norm=True):
        super().__init__()

        def unit(*arguments, kind=nn.Conv2d, **keywords):
            layer = kind(*arguments, padding=arguments[2] // 2, bias=not norm, **keywords)
            nn.init.kaiming_normal_(layer.weight)
            return nn.Sequential(layer, nn.BatchNorm2d(arguments[1]) if norm else nn.Identity(), nn.ReLU(inplace=True))

        self.stem = unit(3, 16, 3, stride=2)
        self.branch = nn.Sequential(unit(16, 32, 1), unit(32, 32, 3, groups=32), unit(32, 16, 1))
        self.tail = nn.Sequential(unit(16, 24, 3, groups=2), unit(24, 16, 3, kind=nn.ConvTranspose2d), nn.Dropout())
        self.fc = nn.Linear(16, 8)

    def forward(self, x):
        x = self.stem(x)
        return self.fc(self.tail(x + self.branch(x)).mean((2, 3)))


def images(count):
    return F.interpolate(torch.randn(count, 3, 3, 3), 8, mode="bilinear") + torch.randn(count, 3, 1, 1)


@pytest.fixture
def batches():
    return images(256).split(64)


def settled(batches, norm=True):
    model = Network(norm)
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval()


@torch.no_grad()
def error(model, dense):
    """On fresh images, as a share of the output's variance."""
    with torch.random.fork_rng():
        x = images(256).to(dense.fc.weight)
    return float((model(x) - dense(x)).square().mean() / dense(x).var(0).mean())


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::maskconv.MaskWarning")
@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "4x2", "kernel", "channel"])
def test_it_keeps_the_outputs_far_better_than_magnitude_with_new_statistics(batches, pattern, norm):
    dense = settled(batches, norm)
    model = maskconv.compress(copy.deepcopy(dense), batches, 0.5, pattern=pattern)
    share = 0.3 if pattern == "channel" else 0.5
    plain = maskconv.prune(copy.deepcopy(dense), share, "magnitude", pattern=pattern, example_input=batches[0])
    if norm:
        maskconv.recalibrate(plain, batches)
    assert error(model, dense) < error(plain, dense) / 3
    layers = [model.get_submodule(name) for name in maskconv.get_masks(model)]
    assert not any(layer.weight[~layer.mask].any() for layer in layers)
    if pattern == "2:4":
        assert (model.branch[2][0].mask.view(16, 8, 4).sum(2) == 2).all()
    else:
        counts = maskconv.summary(model, batches[0]).layers
        convolutions = [row for name, row in counts.items() if name != "fc"]
        kept = sum(row.live_weights for row in convolutions) / sum(row.weights for row in convolutions)
        assert kept == pytest.approx(0.5, abs=0.001 if pattern == "unstructured" else 0.03)


@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_macs_are_removed_as_asked_and_channels_shrink(batches, pattern):
    model = maskconv.compress(settled(batches), batches, macs=0.4, pattern=pattern)
    counts = maskconv.summary(model, batches[0])
    assert 0.57 < counts.live_macs / counts.macs < 0.601
    if pattern == "channel":
        small = maskconv.shrink(model, batches[0])
        assert maskconv.summary(small, batches[0]).macs <= counts.live_macs
        torch.testing.assert_close(small(batches[1]), model(batches[1]), rtol=1e-3, atol=1e-4)


def test_a_speedup_is_sought_only_where_the_clock_shows_one(batches, monkeypatch):
    def seconds(work):
        """The transposed layer takes 6 s when dense, and each other convolution 0.8 s at any sparsity."""
        called = []
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.append(module)):
            work()
        layers = [layer for layer in called if hasattr(layer, "transposed")]
        return sum(6 * (1 - getattr(layer, "sparsity", 0)) if layer.transposed else 0.8 for layer in layers)

    monkeypatch.setattr(speedup, "_seconds", lambda works, *_, **__: list(map(seconds, works)))
    model = maskconv.compress(settled(batches), batches, speedup=1.5)
    assert {name for name, mask in maskconv.get_masks(model).items() if not mask.all()} == {"tail.1.0"}
    assert model.tail[1][0].sparsity == pytest.approx(0.6, abs=0.001)  # the first level that saves 3.33 s
    with pytest.raises(ValueError, match=r"speedup=3 needs a saving of 66.7%.* at most 59.7%"):
        maskconv.compress(settled(batches), batches, speedup=3)


def test_a_speedup_by_channels_is_that_of_the_whole_shrunk_model(batches, monkeypatch):
    """On this clock a model takes its MACs, and a fixed time that no layer's own time shows."""
    dense, now = settled(batches), itertools.count()
    fixed = maskconv.summary(dense, batches[0]).macs

    def seconds(model):
        return fixed + maskconv.summary(model, batches[0]).macs

    monkeypatch.setattr(speedup, "_now", lambda _: next(now))
    monkeypatch.setattr(speedup, "_seconds", lambda works, _: [seconds(work.args[0]) for work in works])
    model = maskconv.compress(copy.deepcopy(dense), batches, speedup=1.5, pattern="channel")
    assert seconds(dense) / seconds(maskconv.shrink(model, batches[0])) == pytest.approx(1.5, rel=0.05)
    with pytest.raises(ValueError, match=r"speedup=2.5 needs a saving of 60.0%.* at most 4\d"):
        maskconv.compress(dense, batches, speedup=2.5, pattern="channel")


def test_the_real_clock_refuses_a_speedup_out_of_reach(batches):
    with pytest.raises(ValueError, match="speedup=1000 needs"):
        maskconv.compress(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=16)), batches, speedup=1000)


def test_only_the_weights_change_and_labels_do_not_matter(batches):
    dense = settled(batches).train()
    dense.stem.requires_grad_(False)
    state, inputs = torch.get_rng_state(), torch.cat(batches)
    first = maskconv.compress(copy.deepcopy(dense), batches, 0.6, exclude="stem")
    with torch.inference_mode(), torch.autocast("cpu"):
        pairs = ((x, "no label") for x in torch.cat([inputs, inputs]).split(64))
        second = maskconv.compress(dense, pairs, 0.6, exclude="stem", samples=256)
    assert second is dense
    assert_same_state(second, first.state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in second.modules())
    assert (type(second.stem[0]), second.stem[0].weight.requires_grad) == (nn.Conv2d, False)
    assert second.branch[0][0].kernel == "auto"
    second(inputs).sum().backward()
    assert second.branch[0][0].weight.grad.any()


def test_excluded_layers_keep_their_weights_and_linear_ones_can_be_pruned(batches):
    dense = settled(batches)
    model = maskconv.compress(copy.deepcopy(dense), batches, 0.9, exclude=["stem", "branch", "tail"], linear=True)
    assert_same_state(model.branch, dense.branch.state_dict())
    assert model.fc.sparsity == pytest.approx(0.9, abs=0.01)


def test_pruned_weights_stay_pruned_and_count_towards_the_goal(batches):
    model = maskconv.prune(settled(batches), 0.4, "random")
    before = maskconv.get_masks(model)
    after = maskconv.get_masks(maskconv.compress(model, batches, 0.6))
    assert not any((after[name] & ~before[name]).any() for name in before)
    assert maskconv.summary(model, batches[0]).masked.sparsity == pytest.approx(0.6, abs=0.001)


def test_passes_that_start_late_to_save_memory_give_as_good_a_result(batches, monkeypatch):
    dense = settled(batches)
    whole = maskconv.compress(copy.deepcopy(dense), batches, 0.7)
    monkeypatch.setattr(study, "_WAITING_BYTES", 4e5)
    counts, batches_at = [], study.Study._batches_at
    monkeypatch.setattr(study.Study, "_batches_at", lambda *a: counts.append(batches_at(*a)) or counts[-1])
    model = maskconv.compress(copy.deepcopy(dense), torch.cat(batches).split(32), 0.7)
    assert error(model, dense) < 2 * error(whole, dense)
    assert (min(counts), max(counts)) == (2, 8)


def test_large_inputs_are_limited_unless_a_number_is_given(batches, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_BYTES", 1.5 * batches[0].nbytes)
    assert [len(x) for x in samples.read_inputs(batches, None)] == [64, 64]
    assert [len(x) for x in samples.read_inputs(batches, 150)] == [64, 64, 64]


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight / self.weight.std(), self.bias)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.own, self.twice = nn.Conv1d(8, 8, 1), Standardised(2, 8, 3), nn.Conv1d(8, 8, 3)

    def forward(self, signal, gain):
        x = self.twice(input=self.own(signal.mul_(gain)))
        return {"values": self.twice(x.relu()), "count": torch.tensor(len(x))}


def test_layers_that_cannot_be_fitted_are_named_and_pruned_by_magnitude():
    model, batches = Odd(), [{"signal": torch.randn(32, 2, 20), "gain": 2.0}]
    given, expected = batches[0]["signal"].clone(), maskconv.make_masks(model, 0.5, budget="uniform")
    with pytest.warns(maskconv.MaskWarning, match="'unused', 'own' cannot be fitted"):
        maskconv.compress(model, batches, 0.5)
    assert torch.equal(model.own.mask, expected["own"])
    assert model.twice.sparsity == model.unused.sparsity == 0.5
    assert torch.equal(batches[0]["signal"], given)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_after_the_first_fits_leaves_the_model(batches, failure, monkeypatch):
    def write(self, model, name, *solution):
        if name == "fc":
            raise failure("at the last layer")
        unpatched(self, model, name, *solution)

    model, unpatched = settled(batches), study.Study.write
    monkeypatch.setattr(study.Study, "write", write)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(failure, match="at the last layer"):
        maskconv.compress(model, batches, 0.5)
    assert_same_state(model, state)
    assert type(model.stem[0]) is nn.Conv2d


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "exactly one goal"),
        ({"sparsity": 0.5, "macs": 0.5}, "exactly one goal"),
        ({"sparsity": 80}, "write 0.8"),
        ({"speedup": 0.5}, "above 1"),
        ({"macs": 0.5, "pattern": "2:4"}, "Leave macs"),
        ({"sparsity": 0.9, "pattern": "2:4"}, "contradicts"),
        ({"sparsity": 0.999}, "at most 99.5%"),
        ({"macs": 0.9, "exclude": "tail"}, "exclude fewer"),
        ({"sparsity": 0.5, "batches": []}, "empty"),
        ({"sparsity": 0.5, "batches": [torch.ones(0, 3, 8, 8)]}, "empty"),
        ({"sparsity": 0.5, "batches": [(torch.ones(3, 8, 8), 0)] * 4}, "a whole batch"),
        ({"sparsity": 0.5, "batches": [torch.full((2, 3, 8, 8), 1e30)]}, "overflow"),
        ({"sparsity": 0.5, "batches": torch.ones(2, 3, 8, 8)}, r"write \[images\]"),
        ({"sparsity": 0.5, "batches": [torch.full((2, 3, 8, 8), torch.nan)]}, "NaN"),
        ({"sparsity": 0.5, "batches": [torch.ones(2, 3, 8, 8, dtype=torch.uint8)]}, "uint8|Byte"),
    ],
)
def test_bad_arguments_are_refused_before_any_layer_is_measured(batches, keywords, message, capsys):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        maskconv.compress(Network(), **{"batches": batches, **keywords})
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float64), ("cpu", torch.bfloat16), pytest.param("cuda", torch.float32, marks=pytest.mark.cuda)],
)
@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_it_follows_the_models_device_and_dtype(batches, device, dtype, pattern):
    dense = settled(batches)
    expected = error(maskconv.compress(copy.deepcopy(dense), batches, 0.5, pattern=pattern), dense)
    model = maskconv.compress(copy.deepcopy(dense.to(device, dtype)), batches, 0.5, pattern=pattern)
    assert error(model, dense) < 2 * expected
    maskconv.recalibrate(model, batches)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {(device, dtype)}


def test_recalibration_is_torchs_update_bn_without_dropout(batches, capsys):
    model = maskconv.prune(nn.Sequential(nn.Dropout(), settled(batches)), 0.5)
    expected = copy.deepcopy(model[1])
    torch.optim.swa_utils.update_bn(batches, expected)
    assert maskconv.recalibrate(model, [(x, None) for x in batches]) is model
    torch.testing.assert_close(model[1].state_dict(), expected.state_dict())
    assert (model.training, model[1].training, model[1].stem[1].momentum) == (True, False, 0.1)
    assert "Recalibrating: 4/4" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no batch norm"):
        maskconv.recalibrate(Network(norm=False), batches)


class Around(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.Sequential(*layers)

    def forward(self, x):
        return self.run(self.layers, x)

    def train(self, mode=True):
        super().train(mode)  # many models forget to return it


def test_each_norm_is_recalibrated_on_all_that_reaches_it():
    def run(norms, batch):
        return [norms[0](batch["x"]), norms[0](batch["x"] + 2), batch["late"] and norms[1](batch["x"])]

    model = Around(run, *(nn.BatchNorm1d(1) for _ in range(3)))
    model.layers[2].running_mean += 7
    maskconv.recalibrate(model, [{"late": torch.tensor(x > 1), "x": torch.full((4, 1), x)} for x in (1.0, 5.0)])
    assert [float(norm.running_mean) for norm in model.layers] == pytest.approx([4, 5, 7])
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="not finite"):
        maskconv.recalibrate(model, [{"late": False, "x": 1e30 * torch.randn(4, 1)}])
    assert_same_state(model, state)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_models_that_turn_gradients_off_or_were_made_in_inference_mode(batches, mode):
    dense = settled(batches)
    plain = maskconv.recalibrate(maskconv.prune(copy.deepcopy(dense), 0.5), batches)
    with torch.inference_mode():
        model = Around(mode()(lambda layers, x: layers(x)), copy.deepcopy(dense))
    assert error(maskconv.compress(model, batches, 0.5), dense) < error(plain, dense) / 3
    assert error(maskconv.recalibrate(model, batches), dense) < error(plain, dense)


def test_a_head_may_get_other_rows_once_the_layers_before_it_are_pruned():
    def run(layers, x):
        rows = layers[0](x)
        return layers[1](rows[rows[:, 0] > 0])

    model = Around(run, nn.Linear(16, 8), nn.Linear(8, 4))
    head = model.layers[1].weight.detach().clone()
    maskconv.compress(maskconv.convert(model, "layers.1", linear=True), [torch.randn(512, 16)], 0.5)
    torch.testing.assert_close(model.layers[1].weight, head, rtol=0, atol=1e-4)


def test_models_and_sparsities_that_cannot_be_studied_are_refused(batches):
    with pytest.raises(ValueError, match="such as logits"):
        maskconv.compress(Around(lambda layers, x: layers(x).argmax(1), Network()), batches, 0.5)
    with pytest.raises(ValueError, match="lazy layers"):
        maskconv.recalibrate(nn.LazyBatchNorm2d(), batches)
    with pytest.raises(ValueError, match="sparsities is empty"):
        maskconv.sensitivity(Network(), batches, [])


def test_sensitivity_is_the_error_that_pruning_one_layer_leaves(tmp_path):
    # Uncorrelated inputs cannot make up for each other, so the error is the share of the squares that goes.
    model = nn.Sequential(nn.Conv2d(40, 1, 1, bias=False))
    state, squares = copy.deepcopy(model.state_dict()), model[0].weight.detach().flatten().square().sort().values
    table = maskconv.sensitivity(model, [torch.randn(64, 40, 12, 12)], [0.75, 0.5])
    expected = {level: float(squares[: int(40 * level)].sum() / squares.sum()) for level in (0.5, 0.75)}
    assert table.errors == {"0": pytest.approx(expected, rel=0.1)}
    assert str(table).splitlines()[-1].split() == ["0", *(f"{error:.3%}" for error in table.errors["0"].values())]
    assert_same_state(model, state)
    table.plot(tmp_path / "layers.png")
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
