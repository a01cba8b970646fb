import copy
import io
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskconv
from maskconv import MaskWarning, get_masks, make_masks, make_schedule
from maskconv.masks import ranking

SETTINGS = {
    "fixed": {"start": 0.5, "score": "random"},
    "gradual": {"start": 0.1, "end": 0.8, "every": 2},
    "set": {"every": 3, "end": 1.0},
    "rigl": {"every": 3, "end": 1.0},
    "lottery": {"rounds": 2, "rewind_to": 0.2},
    "acdc": {"start": 0.1, "end": 0.9, "every": 2},
    "granet": {"start": 0.0, "end": 0.7, "every": 3},
    "st3": {"start": 0.4, "end": 0.8},
    "feather": {"start": 0.4, "end": 0.8},
}


def network(seed=0, **keywords):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 4)]
    return maskconv.convert(nn.Sequential(*layers), linear=True, **keywords)


def batch(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(8, 4, 5, 5, generator=generator), torch.randint(4, (8,), generator=generator)


def backward(model, index, scale=1.0):
    input, target = batch(index)
    (scale * F.cross_entropy(model(input), target)).backward()


class Run:
    def __init__(self, name, model=None, optimizer=torch.optim.AdamW, steps=10, sparsity=0.75, **keywords):
        self.model = network() if model is None else model
        self.optimizer = optimizer(self.model.parameters(), lr=0.02)
        self.schedule = make_schedule(name, self.model, self.optimizer, sparsity=sparsity, steps=steps, **keywords)

    def train(self, until=None):
        while self.schedule.steps_done < (self.schedule.total_steps if until is None else until):
            self.optimizer.zero_grad()
            backward(self.model, self.schedule.steps_done)
            self.optimizer.step()
            self.schedule.step()
        return self

    @property
    def parts(self):
        return self.model, self.optimizer, self.schedule


def counts(model):
    return {name: int(mask.sum()) for name, mask in get_masks(model).items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_fixed_masks_are_those_of_make_masks_and_stay():
    expected = make_masks(network(), 0.75, "random", generator=torch.Generator().manual_seed(3))
    run = Run("fixed", score="random", generator=torch.Generator().manual_seed(3))
    assert same(get_masks(run.model), expected)
    assert same(get_masks(run.train().model), expected)


def test_warm_up_trains_densely_and_then_ranks_the_trained_weights():
    run = Run("fixed", start=0.5)
    assert run.train(4).schedule.sparsity == 0
    dense = Run("fixed", sparsity=0).train(5)
    assert same(get_masks(run.train(5).model), make_masks(dense.model, 0.75))


def test_gradual_follows_the_cubic_and_never_regrows():
    run = Run("gradual", steps=20, start=0.1, end=0.85, every=4)
    size, expected = sum(counts(run.model).values()), 0
    for step in range(1, 21):
        before = get_masks(run.model)
        run.train(step)
        if step in (6, 10, 14, 17):
            expected = 0.75 * (1 - (1 - (step - 2) / 15) ** 3)
        assert sum(counts(run.model).values()) == size - round(expected * size)
        assert not any((mask & ~before[name]).any() for name, mask in get_masks(run.model).items())


@pytest.mark.parametrize("name", ["gradual", "lottery"])
@pytest.mark.parametrize(
    "method",
    [{"pattern": "2:4"}, {"pattern": "block"}, {"pattern": "channel"}, {"budget": {"0": 0.25}}, {"score": "synflow"}],
    ids=str,
)
def test_ramps_end_at_the_one_shot_counts(name, method):
    method = method | {"example_input": batch(0)[0]}
    run = Run(name, sparsity=0.5, **SETTINGS[name], **method)
    halfway = run.train(3 if name == "gradual" else 10).schedule.sparsity
    assert 0 < halfway < run.train().schedule.sparsity
    expected = make_masks(network(), 0.5, iterations=1, **method)
    assert sum(counts(run.model).values()) == sum(int(mask.sum()) for mask in expected.values())
    if method.get("pattern") == "2:4":
        assert all((mask.unflatten(1, (-1, 4)).sum(2) == 2).all() for mask in get_masks(run.model).values())


@pytest.mark.parametrize("rewind", ["weights", "lr"])
@pytest.mark.parametrize("rewind_step", [0, 2])
def test_lottery_rewinds(rewind, rewind_step):
    run = Run("lottery", rounds=2, rewind=rewind, rewind_to=rewind_step / 10)
    assert run.schedule.total_steps == 30 - 2 * rewind_step
    dense = Run("fixed", sparsity=0).train(rewind_step)
    early = copy.deepcopy(dense.model.state_dict())
    late = copy.deepcopy(dense.train().model.state_dict())
    run.train(10)
    masks = get_masks(run.model)
    assert same(masks, make_masks(dense.model, 0.5))
    source = early if rewind == "weights" else late
    assert torch.equal(run.model[3].weight, source["3.weight"] * masks["3"])
    assert torch.equal(run.model[1].running_mean, source["1.running_mean"])
    assert run.optimizer.state[run.model[3].weight].get("step", 0) == (rewind_step if rewind == "weights" else 10)
    clocks = [run.train(step).schedule.clock for step in range(10, run.schedule.total_steps + 1)]
    assert clocks == [*range(rewind_step, 10), *range(rewind_step, 11)]
    assert run.schedule.sparsity == 0.75


@pytest.mark.parametrize("name", ["set", "rigl"])
@pytest.mark.parametrize("pattern", ["unstructured", "2x2", "kernel"])
def test_regrowth_keeps_counts_and_starts_new_weights_at_zero(name, pattern):
    run = Run(name, every=2, end=1.0, budget="uniform", pattern=pattern).train(1)
    before, expected = get_masks(run.model), counts(run.model)
    layer = run.model[3]
    state = run.optimizer.state[layer.weight]
    for tensor in (layer.weight, state["exp_avg"], state["exp_avg_sq"]):
        tensor.detach().add_(7)
    run.train(2)
    grown = layer.mask & ~before["3"]
    assert grown.any()
    for tensor in (layer.weight, state["exp_avg"], state["exp_avg_sq"]):
        assert not tensor[grown | ~layer.mask].any()
        assert tensor[layer.mask & ~grown].all()
    assert counts(run.train().model) == expected
    if pattern == "kernel":
        assert torch.equal(layer.mask.all((2, 3)), layer.mask.any((2, 3)))


def test_rigl_follows_the_paper_under_accumulation_and_a_users_rule():
    def rule(gradient, weight):
        return gradient * torch.linspace(0.1, 2, gradient.numel()).view_as(gradient)

    run = Run("rigl", network(gradient_rule=rule), every=3, end=0.9, budget="uniform").train(1)
    assert run.model[3].gradient_rule is rule
    run.train(2)
    stock, before = maskconv.restore(copy.deepcopy(run.model)), get_masks(run.model)
    run.optimizer.zero_grad()
    for index in (50, 51):
        backward(run.model, index)
        backward(stock, index)
    torch.testing.assert_close(run.model[3].weight.grad, rule(stock[3].weight.grad, None) * before["3"])
    run.optimizer.step()
    weights = {name: run.model.get_submodule(name).weight.detach().clone() for name in before}
    run.schedule.step()
    for name, mask in get_masks(run.model).items():
        live = int(before[name].sum())
        traded = int(live * 0.3 / 2 * (1 + math.cos(math.pi * 3 / 9)))
        expected = torch.zeros(mask.numel(), dtype=torch.bool)
        expected[weights[name].abs().flatten().topk(live - traded).indices] = True
        gradient = rule(stock.get_submodule(name).weight.grad, None).abs().flatten()
        expected[gradient.masked_fill(expected, -1).topk(traded).indices] = True
        assert torch.equal(mask.flatten(), expected)
    assert run.model[3].gradient_rule is rule


def test_rigl_waits_out_an_overflow_of_the_scaler():
    run = Run("rigl", every=2).train(1)
    scaler, before = torch.amp.GradScaler("cpu"), get_masks(run.model)
    for factor, changes in [(math.inf, False), (1.0, True)]:
        run.optimizer.zero_grad()
        input, target = batch(0)
        scaler.scale(factor * F.cross_entropy(run.model(input), target)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        run.schedule.step()
        assert same(get_masks(run.model), before) != changes
        assert run.schedule.state_dict()["overdue"] != changes


def test_rigl_sees_gradients_under_compile():
    eager, compiled = Run("rigl", every=2), Run("rigl", every=2)
    inner, compiled.model = compiled.model, torch.compile(compiled.model, backend="aot_eager")
    compiled.train(3)
    assert same(get_masks(eager.train(3).model), get_masks(inner))


def test_rigl_leaves_frozen_layers_and_sees_the_gradient_of_a_weight_that_is_only_read():
    class OwnForward(nn.Conv2d):
        def forward(self, input):
            return F.conv2d(input, self.weight, self.bias)

    plain, reading = network(), network()
    reading[3] = maskconv.convert(OwnForward(8, 8, 3))
    reading.load_state_dict(plain.state_dict())
    for model in (plain, reading):
        model[0].requires_grad_(False)
        torch.manual_seed(0)
        run = Run("rigl", model, every=2, budget="uniform")
        before = get_masks(model)
        run.train(2)
        assert [torch.equal(mask, before[name]) for name, mask in get_masks(model).items()] == [True, False, False]
    assert same(get_masks(plain), get_masks(reading))
    assert len(reading[3].weight._backward_hooks) == 1


@pytest.mark.parametrize("name", SETTINGS)
def test_resume_is_exact_at_every_step(name):
    whole, checkpoints = Run(name, **SETTINGS[name]), []
    for step in range(whole.schedule.total_steps):
        checkpoints.append(io.BytesIO())
        torch.save([part.state_dict() for part in whole.train(step).parts], checkpoints[-1])
    whole.train()
    for checkpoint in checkpoints:
        resumed = Run(name, network(seed=1), **SETTINGS[name])
        checkpoint.seek(0)
        for part, state in zip(resumed.parts, torch.load(checkpoint, weights_only=True), strict=True):
            part.load_state_dict(state)
        assert same(resumed.train().model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("name", SETTINGS)
def test_steps_without_an_update_read_no_tensor(name):
    class Forbid(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ == "__get__"
            return function(*args)

    schedule = Run(name, **SETTINGS[name]).train(3).schedule
    with Forbid():
        schedule.step()
    assert schedule.clock == 4


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_pruned_weights_have_no_effect_under_optimizers_and_averaging(kind):
    model = network()
    others = [parameter for parameter in model.parameters() if parameter is not model[5].weight]
    keywords = {"momentum": 0.9} if kind == "SGD" else {}
    optimizers = [getattr(torch.optim, kind)([model[5].weight], lr=0.02, **keywords), torch.optim.AdamW(others)]
    schedule = make_schedule("gradual", model, optimizers, sparsity=0.75, steps=10, end=0.5, every=2, budget="uniform")
    averages = [AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))]
    for step in range(10):
        model.zero_grad()
        backward(model, step)
        for part in (*optimizers, schedule):
            part.step()
        for average in averages:
            average.update_parameters(model)
    assert not model[5].weight[~model[5].mask].any()
    input = batch(0)[0]
    for trained in (model, *(average.module for average in averages)):
        assert same(get_masks(trained), get_masks(model))
        assert torch.equal(trained(input), maskconv.restore(copy.deepcopy(trained))(input))


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("cubic", {}, "Unknown schedule 'cubic'.*gradual"),
        ("fixed", {"start": 10}, "write 0.1"),
        ("fixed", {"steps": 0}, "steps=0"),
        ("fixed", {"start": 0.5, "score": "snip"}, "needs data"),
        ("gradual", {"start": 0.8, "end": 0.5}, "after start"),
        ("rigl", {"pattern": "2:4", "sparsity": 0.5, "budget": "uniform"}, "break this pattern"),
        ("set", {"every": 0.5}, "whole number"),
        ("lottery", {"rewind": "all"}, "weights, lr"),
        ("acdc", {"every": 4}, "do not fit.*Lower every"),
        ("granet", {"start": 0.8}, "after start"),
        ("st3", {"pattern": "block"}, "break this pattern"),
        ("st3", {"sparsity": 0.999}, "would be empty"),
        ("feather", {"score": "lamp"}, "no other score"),
    ],
)
def test_bad_settings_are_refused_before_any_change(name, keywords, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        Run(name, model, **keywords)
    assert same(model.state_dict(), network().state_dict())


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="convert"):
        Run("fixed", nn.Conv2d(1, 1, 1))
    with pytest.warns(MaskWarning, match="never change"):
        Run("set")
    schedule = Run("gradual").schedule
    with pytest.raises(ValueError, match=r"steps=20 \(now 10\)"):
        schedule.load_state_dict(Run("gradual", steps=20).schedule.state_dict())
    with pytest.raises(ValueError, match="Upgrade"):
        schedule.load_state_dict(schedule.state_dict() | {"format_version": 2})


def _train_on_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    generator = torch.Generator().manual_seed(rank)
    found = {"random": make_masks(network(), 0.5, "random", generator=generator)}
    found |= {score: make_masks(network(), 0.5, score, batches=[batch(rank)]) for score in ("snip", "grasp", "taylor")}
    wide = nn.Sequential(network()[0], nn.Conv2d(8, 64, 1), nn.ReLU(), nn.Conv2d(64, 2, 1))
    example = torch.ones(1, 4, 5, 5 + rank)  # so that the ranks draw different noise
    if rank == 0:  # the default score must not wait for the other rank
        make_masks(wide, 0.5, pattern="channel", example_input=example)
    found["channel"] = get_masks(Run("fixed", maskconv.convert(wide), pattern="channel", example_input=example).model)
    for name in ("set", "rigl"):
        run = Run(name, every=1, score="magnitude", generator=generator)
        wrapped = nn.parallel.DistributedDataParallel(run.model)
        backward(wrapped, rank)
        run.optimizer.step()
        run.schedule.step()
        found[name] = get_masks(run.model)
    found["wrapped"] = make_masks(wrapped, 0.9, "snip", batches=[batch(rank)])
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [process.wait(120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert all(same(first[key], second[key]) for key in first)
    for score in ("snip", "grasp", "taylor"):
        assert same(first[score], make_masks(network(), 0.5, score, batches=[batch(0), batch(1)]))
    run = Run("rigl", every=1, score="magnitude")
    for rank in range(2):
        backward(run.model, rank, scale=0.5)
    run.optimizer.step()
    run.schedule.step()
    assert same(first["rigl"], get_masks(run.model))


@pytest.mark.cuda
@pytest.mark.parametrize("name", SETTINGS)
def test_on_cuda(name):
    model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = make_schedule(name, model, optimizer, sparsity=0.75, steps=10, **SETTINGS[name])
    for step in range(schedule.total_steps):
        optimizer.zero_grad()
        input, target = batch(step)
        F.cross_entropy(model(input.cuda()), target.cuda()).backward()
        optimizer.step()
        schedule.step()
    assert schedule.sparsity == 0.75


@pytest.mark.cuda
@pytest.mark.parametrize("pattern", ["unstructured", "kernel"])
@pytest.mark.parametrize("name", ["gradual", "set", "rigl"])
def test_cuda_breaks_ties_as_the_cpu_does(name, pattern):
    def masks(device):
        model = maskconv.convert(nn.Conv2d(8, 8, 2, bias=False))
        model.weight.data = torch.randint(-2, 3, model.weight.shape).float()  # exact in any precision
        run = Run(name, model.to(device), every=1, pattern=pattern, generator=torch.Generator().manual_seed(0))
        for _ in range(4):
            model(torch.randint(-1, 2, (1, 8, 2, 2)).float().to(device)).sum().backward()
            run.schedule.step()
            yield model.mask.tolist()

    expected = list(masks("cpu"))
    torch.manual_seed(0)
    assert list(masks("cuda")) == expected
    assert expected[0] != expected[-1]


@pytest.mark.cuda
@pytest.mark.parametrize("pattern", ["unstructured", "block"])
def test_trading_and_setting_a_layers_mask_never_wait_for_the_device(pattern):
    schedule = Run("rigl", network().cuda(), pattern=pattern, **SETTINGS["rigl"]).schedule
    layer, before = schedule.layers["3"], get_masks(schedule.model)["3"]
    promise = schedule.units.gather(torch.rand(layer.weight.shape).cuda() + ~before, layer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        schedule.step()
        schedule.apply({"3": schedule.trade("3", 0.5, promise)})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(layer.mask, before)


@given(st.lists(st.sampled_from([-torch.inf, -0.0, 0.0, 2.0, torch.inf]), min_size=1, max_size=20), st.integers(0, 21))
def test_ranking_without_a_wait_is_a_stable_sort(values, count):
    expected = sorted(sorted(range(len(values)), key=lambda index: -values[index])[:count])
    for given_as in (count, torch.tensor(count)):
        assert ranking._keep_best_by_sorting(torch.tensor(values), given_as).nonzero().flatten().tolist() == expected


@pytest.mark.parametrize("name", SETTINGS)
def test_updates_write_into_the_masks_that_a_cuda_graph_holds(name):
    run = Run(name, **SETTINGS[name])
    first, held = get_masks(run.model), dict(run.model.named_buffers())
    addresses = [buffer.data_ptr() for buffer in held.values()]
    run.train()
    assert all(buffer is held[key] for key, buffer in run.model.named_buffers())
    assert [buffer.data_ptr() for buffer in held.values()] == addresses
    assert not same(first, get_masks(run.model))


def test_an_update_in_place_reaches_tied_layers_and_takes_masks_that_are_in_use():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(3)))
    model[2].weight = model[0].weight
    schedule = Run("fixed", maskconv.convert(model)).schedule
    model[2].mask = model[2].mask.clone()  # as moving to a device does
    held, first = [layer.mask for layer in model], get_masks(model)
    schedule.step()
    with torch.inference_mode():
        schedule.apply({"0": model[1].mask, "1": model[0].mask})
    assert all(layer.mask is mask for layer, mask in zip(model, held, strict=True))
    assert [mask.tolist() for mask in held] == [first[name].tolist() for name in "101"]
    model(torch.randn(4, 1, 1)).sum().backward()


def test_setting_masks_by_hand_leaves_the_old_tensor_alone():
    model = maskconv.prune(network(), 0.5)
    old, values = model[0].mask, model[0].mask.clone()
    maskconv.set_masks(model, {"0": ~old})
    assert torch.equal(old, values)


if __name__ == "__main__":
    _train_on_one_rank(int(sys.argv[1]), Path(sys.argv[2]))


@pytest.mark.parametrize("variant", ["sparse", "compact", "compiled"])
def test_rigl_sees_the_dense_gradient_however_the_model_is_computed(variant):
    model = network(kernel="dense" if variant == "compiled" else variant)
    run = Run("rigl", model, torch.optim.SGD, **SETTINGS["rigl"])
    first = get_masks(model)
    if variant == "compiled":
        run.model = torch.compile(model, backend="aot_eager", fullgraph=True)
    run.train()
    dense = Run("rigl", network(kernel="dense"), torch.optim.SGD, **SETTINGS["rigl"]).train()
    torch.testing.assert_close(model.state_dict(), dense.model.state_dict())
    assert not torch.equal(first["3"], model[3].mask)
    if variant != "compiled":
        assert model[3].kernel_name == variant


def short_gradual(**keywords):
    model = maskconv.convert(nn.Conv2d(8, 8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return maskconv.make_schedule("gradual", model, optimizer, sparsity=0.9, **{"steps": 69} | keywords)


def test_a_short_gradual_run_makes_several_cuts_and_a_long_one_keeps_its_interval():
    schedule, levels = short_gradual(), set()
    for _ in range(69):
        schedule.step()
        levels.add(schedule.sparsity)
    assert len(levels) > 10
    assert short_gradual(steps=1334).every == 100


def test_a_gradual_run_goes_on_at_the_interval_with_which_it_began():
    state, schedule = short_gradual(every=100).state_dict(), short_gradual()
    schedule.load_state_dict(state)
    assert (schedule.every, schedule.state_dict()) == (100, state)
    with pytest.raises(ValueError, match="every=100"):
        short_gradual(every=5).load_state_dict(state)
