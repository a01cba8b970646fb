"""Training under channel masks on the smaller network, against plain autograd on the full one."""

import copy
import logging
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.func import functional_call
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation, StochasticDepth

import maskconv
from maskconv.export.trained import load_trained
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.models.cifar_resnet import CifarResNet
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.training.arms import Learner
from maskconv.training.distillation import Teacher
from maskconv.training.engine import Engine
from maskconv.training.experiment import train_arms
from maskconv.training.optimizers import build_optimizer, learning_rate
from maskconv.training.reporting.layers import gradient_norms
from tests.training import workers
from tests.training.test_processes import final_weights, processes, run_ranks  # noqa: F401

STEPS = 5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def head(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


def residual():
    return CifarResNet(1, 10)


def grouped():
    blocks = (Bottleneck(16, 4, groups=2, base_width=128) for _ in range(2))
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), *blocks, *head(16))


def mobile():
    """SiLU passes a gradient at zero, so these dead channels learn even from scratch."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.PReLU(8)),
        *(SqueezeExcitation(8, 4), StochasticDepth(0.2, "row"), nn.Conv2d(8, 12, 1), nn.BatchNorm2d(12), nn.SiLU()),
        *(nn.Dropout(0.2), *head(12)),
    )


def flat(*between):
    layers = nn.Conv2d(3, 8, 3), *between, nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


class Scale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, input):
        return input * self.gain


def shifted(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean):
                nn.init.normal_(values)
    return model


def batch(step, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(6, 3, 8, 8, dtype=torch.float64, generator=generator)
    return images.to(device, memory_format=torch.channels_last), torch.randint(10, (6,), generator=generator).to(device)


def engine_of(model, config, schedule=None, **settings):
    optimizer = build_optimizer(model, config.optimizer)
    if schedule is not None:
        settings = {"pattern": "channel", "example_input": batch(0)[0], **settings}
        schedule = maskconv.make_schedule(schedule, model, optimizer, sparsity=0.5, steps=STEPS, **settings)
    return Engine(
        Learner(model, optimizer, schedule), config, STEPS, Hardware(next(model.parameters()).device), World()
    )


def train(engine, steps=range(STEPS), device="cpu"):
    """Whether each step trained fewer parameters than the model has."""
    narrow = []
    for step in steps:
        torch.manual_seed(step)
        engine.train_step(batch(step, device), step)
        trained = sum(p.numel() for group in engine.optimizer.param_groups for p in group["params"])
        narrow.append(trained < sum(p.numel() for p in engine.model.parameters()))
    return narrow


def channel_pruned(model, **keywords):
    return maskconv.prune(model.double(), 0.5, pattern="channel", example_input=batch(0)[0], **keywords)


def assert_follows_autograd(model, config, narrow=True, device="cpu"):
    model.to(device, memory_format=torch.channels_last)
    masks, stock = maskconv.get_masks(model), maskconv.restore(copy.deepcopy(model))
    engine, optimizer = engine_of(model, config), build_optimizer(stock, config.optimizer)
    assert train(engine, device=device) == [narrow] * STEPS
    for step in range(STEPS):
        torch.manual_seed(step)
        images, labels = batch(step, device)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config.optimizer, step, STEPS)
        optimizer.zero_grad()
        weights = {f"{name}.weight": stock.get_submodule(name).weight * mask for name, mask in masks.items()}
        logits = functional_call(stock, weights, images)
        F.cross_entropy(logits, labels, label_smoothing=config.label_smoothing).backward()
        optimizer.step()
    close = {"rtol": 1e-7, "atol": 1e-8}
    torch.testing.assert_close(dict(engine.model.named_parameters()), dict(stock.named_parameters()), **close)
    saved = engine.state_dict()["optimizer"]
    torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], **close)
    assert saved["param_groups"] == optimizer.state_dict()["param_groups"]
    engine.show_gradients()
    assert gradient_norms(model) == pytest.approx(gradient_norms(stock))
    torch.testing.assert_close(model.eval()(images), stock.eval()(images), **close)
    assert engine.evaluate([(images, labels)])[0] == pytest.approx(F.cross_entropy(stock(images), labels).item(), 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("start", [lambda model: model, shifted], ids=["scratch", "shifted"])
@pytest.mark.parametrize("network", [residual, grouped, mobile, flat])
def test_the_narrow_network_learns_what_the_full_one_does(configure, network, start, device):
    assert_follows_autograd(channel_pruned(start(network())), configure("kernel=auto"), device=device)


@pytest.mark.parametrize("options", [{"linear": True}, {"exclude": ["layer2.0.conv2"]}], ids=str)
def test_with_adamw_and_other_layers_masked(configure, options, recwarn):
    model = channel_pruned(shifted(residual()), **options)
    assert_follows_autograd(model, configure("kernel=auto", "optimizer=adamw"))


def test_the_preset_ranks_channels_as_the_library_does(configure):
    model, score = shifted(residual()), configure("mask=channel_50").mask.score
    preset, default, magnitude = (
        maskconv.make_masks(model, 0.5, each, pattern="channel") for each in (score, None, "magnitude")
    )
    torch.testing.assert_close(preset, default)
    assert not torch.equal(preset["conv1"], magnitude["conv1"])


def test_a_weight_that_is_zero_but_not_masked_still_learns(configure):
    model = channel_pruned(shifted(residual()))
    nn.init.zeros_(model.fc.weight)
    nn.init.zeros_(model.layer1[0].conv2.weight)
    assert_follows_autograd(model, configure("kernel=auto"))


class Centre(nn.Module):
    def forward(self, input):
        return input - input.mean(1, keepdim=True) if self.training else input


@pytest.mark.parametrize("between", [Centre(), nn.Dropout(0.5)], ids=["mixing", "dropout"])
def test_channels_that_cannot_be_cut_exactly_train_at_full_size(configure, between, caplog):
    model = maskconv.convert(flat(between).double())
    maskconv.set_masks(model, maskconv.get_masks(channel_pruned(flat(nn.Identity()))))
    with caplog.at_level(logging.INFO, "maskconv"):
        assert_follows_autograd(model, configure("kernel=auto"), narrow=False)
    assert "the outputs would change" in caplog.text


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1, 1)])
def test_a_scale_whose_dead_entries_still_decay_trains_at_full_size(configure, shape):
    assert_follows_autograd(channel_pruned(flat(Scale(*shape))), configure("kernel=auto"), narrow=False)


def test_a_channel_mask_with_further_holes_trains_at_full_size(configure):
    model = channel_pruned(flat())
    maskconv.set_masks(model, {"0": model[0].mask & torch.eye(3, dtype=torch.bool)})
    assert_follows_autograd(model, configure("kernel=auto"), narrow=False)


def test_other_kernels_masks_transforms_and_rules_train_at_full_size(configure):
    for kernel in ("dense", "compact"):
        assert train(engine_of(channel_pruned(flat(), kernel=kernel), configure(f"kernel={kernel}")), [0]) == [False]
    models = [maskconv.prune(flat().double(), 0.5, pattern=pattern) for pattern in ("unstructured", "filter")]
    models.append(maskconv.convert(channel_pruned(flat()), weight_transform=maskconv.BinaryConnect()))
    models.append(maskconv.convert(channel_pruned(flat()), gradient_rule=lambda gradient, weight: gradient.sign()))
    for model in models:
        assert train(engine_of(model, configure("kernel=auto")), [0]) == [False]


@pytest.mark.parametrize(
    ("schedule", "settings", "full_steps"),
    [("fixed", {"start": 0.4}, 2), ("gradual", {"end": 0.6, "every": 1}, 3), ("lottery", {"rounds": 1}, STEPS)],
)
def test_a_schedule_switches_once_its_masks_are_final(configure, schedule, settings, full_steps):
    start = maskconv.convert(shifted(residual()).double())
    auto, dense = (
        engine_of(copy.deepcopy(start), configure(f"kernel={kernel}"), schedule, **settings)
        for kernel in ("auto", "dense")
    )
    assert train(auto) == [step >= full_steps for step in range(STEPS)]
    train(dense)
    images, _ = batch(STEPS)
    torch.testing.assert_close(auto.model.eval()(images), dense.model.eval()(images))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_resuming_is_bit_for_bit_on_both_sides_of_the_switch(configure, optimizer, stop):
    config = configure("kernel=auto", f"optimizer={optimizer}")
    engine = engine_of(maskconv.convert(shifted(mobile()).double()), config, "fixed", start=0.4)
    train(engine, range(stop))
    saved = copy.deepcopy(engine.state_dict())
    train(engine, range(stop, STEPS))
    expected = copy.deepcopy(engine.state_dict())
    for resumed in (engine_of(maskconv.convert(mobile().double()), config, "fixed", start=0.4), engine):
        resumed.load_state_dict(copy.deepcopy(saved))
        assert train(resumed, range(stop, STEPS))[-1]
        found = resumed.state_dict()
        torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
        torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)


@pytest.mark.parametrize("linear", [False, True])
def test_relative_rates_and_a_teachers_features_give_the_full_networks_steps(configure, linear):
    dense, models = shifted(residual()).double(), []
    settings = "optimizer=adamw", "optimizer.relative=true", "mask.teacher=baseline", "mask.feature_weight=4"
    for kernel in ("auto", "dense"):
        config = configure(*settings, f"kernel={kernel}", f"mask.linear={linear}")
        model = channel_pruned(copy.deepcopy(dense), linear=linear)
        learner = Learner(model, build_optimizer(model, config.optimizer))
        teacher = Teacher(copy.deepcopy(dense).eval(), 0.9, 4.0, feature_weight=4.0)
        engine = Engine(learner, config, STEPS, Hardware(torch.device("cpu")), World(), teacher)
        assert train(engine) == [kernel == "auto" and not linear] * STEPS
        models.append(dict(engine.model.named_parameters()))
    torch.testing.assert_close(*models, rtol=1e-5, atol=1e-6)


def test_the_narrow_network_compiles_as_one_graph(configure, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, mode: compile(model, backend="aot_eager", fullgraph=True))
    assert_follows_autograd(channel_pruned(flat()), configure("kernel=auto", "compile=true"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_reports_and_saves_the_full_shape(configure, tmp_path, device):
    config = configure("mask=channel_50", "baseline=false", "precision=float32", f"device={device}", "epochs=1")
    results, folders, boards = [], [], []
    with mock.patch("maskconv.training.arms.build_model", side_effect=lambda *_, **__: residual()):
        for kernel in ("auto", "dense"):
            results += train_arms(replace(config, kernel=kernel, output=str(tmp_path / kernel)))
            folders += [path.parent for path in (tmp_path / kernel).glob("*/checkpoint.pt")]
            boards.append(EventAccumulator(str(folders[-1])).Reload())
    assert results[0].layers == results[1].layers
    for tag in ("gradient_norm/conv1", "gradient_norm/layer3.0.conv2", "train/loss", "train/learning_rate"):
        ours, theirs = ([event.value for event in board.Scalars(tag)] for board in boards)
        assert ours[:2] == pytest.approx(theirs[:2], rel=0.02)
    ours, theirs = (board.Images("mask/layer1.0.conv1")[-1].encoded_image_string for board in boards)
    assert ours == theirs
    ours, theirs = (read_checkpoint(folder / "checkpoint.pt") for folder in folders)
    assert ours["format_version"] == 1
    assert {key: x.shape for key, x in ours["model"].items()} == {key: x.shape for key, x in theirs["model"].items()}
    assert ours["model"]["bn1.num_batches_tracked"] == 4
    assert (ours["model"]["bn1.running_var"] == 1).sum() == 8  # the channels that were cut out stood still
    with mock.patch("maskconv.training.rebuilding.build_model", side_effect=lambda *_, **__: residual()):
        assert maskconv.shrink(load_trained(folders[0]).model, torch.randn(1, 3, 8, 8)).fc.in_features == 32


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_follows_the_full_model(configure, device, precision):
    start = channel_pruned(shifted(residual())).float().to(device, memory_format=torch.channels_last)
    hardware, losses = Hardware(torch.device(device), getattr(torch, precision)), {}
    images, labels = batch(0, device)
    for kernel in ("auto", "dense"):
        config = configure(f"kernel={kernel}", "optimizer.lr=0.02", "optimizer.schedule=constant", "optimizer.warmup=0")
        model = copy.deepcopy(start)
        engine = Engine(Learner(model, build_optimizer(model, config.optimizer)), config, 12, hardware, World())
        seen = [engine.train_step((images.float(), labels), step)[0].item() for step in range(12)]
        losses[kernel] = list(dict.fromkeys(seen))[:6]  # a step that the scaler skips repeats its loss
        assert (engine.optimizer.param_groups[0]["params"][0].shape == model.conv1.weight.shape) == (kernel == "dense")
        assert engine.weights_are_finite()
    assert losses["auto"] == pytest.approx(losses["dense"], rel=0.02)
    assert losses["auto"][-1] < 0.9 * losses["auto"][0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_two_narrow_ranks_match_one_full_process(configure, processes, tmp_path):  # noqa: F811
    config = configure("mask=channel_50", "mask.start=0.25", "baseline=false", "kernel=auto")
    first, second = run_ranks(processes, config, tmp_path, batch_norm=False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    with workers.without_batch_norm():
        train_arms(replace(config, kernel="dense", output=str(tmp_path / "alone")))
    ours, theirs = final_weights(config.output), final_weights(tmp_path / "alone")
    # The biases of the channels that were cut out stand still, while momentum carries the full model's on.
    cut = ~ours["0.mask"].flatten(1).any(1)
    assert not torch.allclose(ours["0.bias"][cut], theirs["0.bias"][cut])
    ours["0.bias"][cut] = theirs["0.bias"][cut]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
