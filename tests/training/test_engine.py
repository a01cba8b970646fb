"""The step and the evaluation, on the CPU, on the meta device and on CUDA."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskconv
from maskconv.fusion.stage import Stage
from maskconv.machine.hardware import Hardware, choose_hardware
from maskconv.machine.world import World
from maskconv.models import build_model
from maskconv.runs.identity import plan_runs
from maskconv.training.arms import Learner, build_learner
from maskconv.training.averaging import Average
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session, train_arms
from maskconv.training.optimizers import build_optimizer, learning_rate


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        strays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.is_cpu and x.dim()]
        assert not strays, f"{function} was given a tensor on the CPU"
        return function(*args, **(kwargs or {}))


def test_a_step_on_another_device_neither_uses_nor_reads_host_tensors(configure):
    """Meta tensors have no values, so any `.item()` or copy to the host fails too."""
    config, hardware = configure(), Hardware(torch.device("meta"))
    batches = open_session(config, hardware, World()).batches
    model = maskconv.prune(build_model("resnet20", 10), 0.5).to("meta")
    engine = Engine(Learner(model, build_optimizer(model, config.optimizer)), config, 8, hardware, World())
    engine.train_step(batches.train(0, 0), 0)
    with NoHostTensors():
        assert engine.train_step(batches.train(0, 1), 1).is_meta
        assert all(images.is_meta and labels.is_meta for images, labels in batches.test())


def test_evaluation_counts_top1_and_top5(configure):
    model = nn.Linear(8, 8, bias=False)
    nn.init.eye_(model.weight)
    config, hardware = configure(), Hardware(torch.device("cpu"))
    engine = Engine(Learner(model, build_optimizer(model, config.optimizer)), config, 1, hardware, World())
    logits, labels = torch.arange(8.0).expand(4, 8), torch.tensor([7, 3, 2, 6])
    loss, top1, top5, correct = engine.evaluate([(logits[:3], labels[:3]), (logits[3:], labels[3:])])
    assert (top1, top5, correct) == (25, 75, "1000")
    assert loss == pytest.approx(nn.functional.cross_entropy(logits, labels).item())


def test_distributed_training_uses_no_deprecated_argument_and_sends_no_buffers(configure):
    model, config = nn.BatchNorm1d(2), configure()
    learner = Learner(model, build_optimizer(model, config.optimizer))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            engine = Engine(learner, config, 1, Hardware(torch.device("cpu")), World(size=2))
        assert not engine._forward.will_sync_module_buffers()
    finally:
        dist.destroy_process_group()


def test_every_run_of_a_sweep_is_compiled(configure, monkeypatch):
    graphs, config, compile = [], configure("compile=true"), torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, mode: compile(model, backend=backend))
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (2, 3):
            model = nn.Linear(width, 2)
            learner = Learner(model, build_optimizer(model, config.optimizer))
            engine = Engine(learner, config, 1, Hardware(torch.device("cpu")), World())
            engine.train_step((torch.ones(2, width), torch.arange(2)), 0)
    assert len(graphs) == 2


def test_the_learning_rate_follows_torchs_warm_up_and_cosine(configure):
    config = configure("optimizer.warmup=0.2").optimizer
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], config.lr)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    expected = [config.lr * share for share in (0.25, 0.5, 0.75, 1)]
    for _ in range(16):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [learning_rate(config, step, 20) for step in range(20)] == pytest.approx(expected)


def test_norms_and_biases_do_not_decay(configure):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    groups = build_optimizer(model, configure().optimizer).param_groups
    assert [id(p) for group in groups if group["weight_decay"] for p in group["params"]] == [id(model[0].weight)]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_trains(configure, device, precision):
    options = (f"device={device}", f"precision={precision}", "baseline=false", "epochs=4", "optimizer.lr=0.02")
    (result,) = train_arms(configure(*options))
    assert result.history[-1].train_loss < result.history[0].train_loss
    assert result.sparsity == pytest.approx(0.5, abs=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("mask", ["stock", "magnitude_50", "channel_50"])
def test_a_cuda_step_never_waits_for_the_host(configure, mask, precision):
    config = configure(f"mask={mask}", "baseline=false", "kernel=auto")
    hardware = choose_hardware("cuda", precision)
    session = open_session(config, hardware, World())
    (run,) = plan_runs(config, session.dataset, hardware, 1)
    engine = Engine(build_learner(run, session), config, 8, hardware, World())
    engine.train_step(session.batches.train(0, 0), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = engine.train_step(session.batches.train(0, 1), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()
    assert engine.optimizer.defaults["fused"]
    assert engine.model.conv1.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.cuda
@pytest.mark.parametrize("option", ["compile", "cuda_graphs"])
def test_compiled_training_follows_eager_training(configure, option):
    common = ("device=cuda", "precision=float32", "baseline=false", "optimizer.lr=0.001", "twin_steps=2")
    (eager,), (compiled,) = train_arms(configure(*common)), train_arms(configure(*common, f"{option}=true"))
    assert compiled.history[-1].train_loss == pytest.approx(eager.history[-1].train_loss, rel=0.02)


@pytest.mark.parametrize("steps", [2, 7, 20])
def test_the_other_schedules_follow_torchs(configure, steps):
    schedulers = torch.optim.lr_scheduler
    references = {
        "step optimizer.milestones=[0.3,0.8] optimizer.gamma=0.2": lambda optimizer: schedulers.MultiStepLR(
            optimizer, [round(0.3 * steps), round(0.8 * steps)], 0.2
        ),
        "linear": lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, steps),
        "one_cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, steps, cycle_momentum=False),
    }
    for options, reference in references.items():
        config = configure("optimizer.warmup=0", *f"optimizer.schedule={options}".split()).optimizer
        scheduler = reference(optimizer := torch.optim.SGD([nn.Parameter(torch.zeros(1))], config.lr))
        for step in range(steps):
            assert learning_rate(config, step, steps) == pytest.approx(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()


def test_accumulation_clipping_and_averaging_follow_a_plain_loop_on_whole_batches(configure):
    keys = "accumulate=3 clip=0.1 average=0.3 schedule=constant warmup=0 weight_decay=0"
    config = configure(*(f"optimizer.{key}" for key in keys.split()))
    model = nn.Linear(5, 4)
    plain, average = copy.deepcopy(model), model.weight.detach().clone()
    engine = Engine(
        Learner(model, build_optimizer(model, config.optimizer)), config, 6, Hardware(torch.device("cpu")), World()
    )
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, 0.9, nesterov=True)
    for step in range(6):
        images, labels = torch.randn(16, 5), torch.randint(4, (16,))
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(plain(images), labels, label_smoothing=0.1)).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
        optimizer.step()
        average = average.lerp(plain.weight.detach(), 1 - min(0.3, (1 + step) / (10 + step)))
        torch.testing.assert_close(engine.train_step((images, labels), step)[0], loss)
    torch.testing.assert_close(engine.model.state_dict(), plain.state_dict())
    torch.testing.assert_close(engine.final_model.weight, average)


@pytest.mark.parametrize(
    ("overrides", "is_fused"),
    [
        (["mask=magnitude_90", "kernel=dense"], False),
        (["mask=none", "kernel=auto"], False),
        (["mask=magnitude_90", "mask.start=0.5", "kernel=auto"], True),
    ],
)
def test_a_masked_run_on_a_cpu_is_fused(configure, monkeypatch, overrides, is_fused):
    config, ran, run_stage = configure(*overrides), [], Stage.run
    monkeypatch.setattr(Stage, "run", lambda stage, *args: ran.append(stage.uses_the_batch) or run_stage(stage, *args))
    session = open_session(config, choose_hardware("cpu", "auto"), World())
    run = plan_runs(config, session.dataset, session.hardware, 1)[-1]
    engine = Engine(build_learner(run, session), config, 8, session.hardware, session.world)
    engine.train_step(session.batches.train(0, 0), 0)
    engine.evaluate(session.batches.test())
    assert set(ran) == ({False, True} if is_fused else set())


def test_an_average_keeps_a_buffer_of_infinities():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("attention", torch.tensor([0, -torch.inf]))
    average, before = Average(model, 0.9), model.weight.detach().clone()
    model.weight.detach().add_(1)
    average.update(1000)
    assert torch.equal(average.model.attention, model.attention)
    torch.testing.assert_close(average.model.weight, before + 0.1)


@pytest.mark.parametrize("scale", [0.05, 5.0])
def test_a_relative_rate_moves_each_layer_by_that_share_of_its_live_weights(configure, scale):
    """Adam's first step moves each weight by its rate, whatever the gradient."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    with torch.no_grad():
        model[0].weight.copy_(scale * torch.eye(4))
        model[1].weight.copy_(torch.eye(4).roll(1, 0))
    settings = "optimizer.relative=true", "optimizer.lr=0.01", "optimizer.weight_decay=0", "optimizer.warmup=0"
    config, before = configure("optimizer=adamw", *settings), copy.deepcopy(model)
    learner = Learner(model, build_optimizer(model, config.optimizer))
    engine = Engine(learner, config, 1, Hardware(torch.device("cpu")), World())
    engine.train_step((torch.randn(8, 4).double(), torch.randint(4, (8,))), 0)
    moved = [(new - old).abs().max().item() for new, old in zip(model.parameters(), before.parameters(), strict=True)]
    assert moved == pytest.approx([0.01 * scale, 0.002, 0.01, 0.002], rel=1e-4)
    assert engine.rate == 0.01


def test_weights_that_start_at_zero_learn_under_a_relative_rate(configure):
    model, config = nn.Linear(4, 4), configure("optimizer=adamw", "optimizer.relative=true")
    nn.init.zeros_(model.weight)
    learner = Learner(model, build_optimizer(model, config.optimizer))
    Engine(learner, config, 1, Hardware(torch.device("cpu")), World()).train_step((torch.eye(4), torch.arange(4)), 0)
    assert model.weight.diagonal().min() > 0
