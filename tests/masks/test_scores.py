"""Each score against its paper's formula, written out for a small network without maskconv."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskconv
from maskconv import MaskWarning, make_masks
from maskconv.masks.scores import Needs

SHAPES = [(4, 2, 2), (3, 4, 2)]


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv1d(2, 4, 2), nn.Tanh(), nn.Conv1d(4, 3, 2), nn.Flatten()).double()


@pytest.fixture
def batches():
    return [(torch.randn(size, 2, 3, dtype=torch.float64), torch.randint(3, (size,))) for size in (5, 3)]


def flat_weights(model):
    return torch.cat([model[0].weight.flatten(), model[2].weight.flatten()]).detach()


def loss_at(weights, model, batches):
    first, second = (part.view(shape) for part, shape in zip(weights.split([16, 24]), SHAPES, strict=True))
    input, target = map(torch.cat, zip(*batches, strict=True))
    return F.cross_entropy(
        F.conv1d(F.conv1d(input, first, model[0].bias).tanh(), second, model[2].bias)[..., 0], target
    )


def scores_of(model, score, **keywords):
    seen = []

    def budget(scores, sparsity):
        seen.extend(values.flatten() for values in scores.values())
        return dict.fromkeys(scores, sparsity)

    make_masks(model, 0.5, score, budget, iterations=1, **keywords)
    return torch.cat(seen)


def gate_derivatives(model, batches):
    """By central differences of a gate on each weight."""
    weights = flat_weights(model)
    steps = 1e-6 * weights.diag()
    changes = [loss_at(weights + step, model, batches) - loss_at(weights - step, model, batches) for step in steps]
    return torch.stack(changes).detach() / 2e-6


def test_lamp(model):
    squares = [layer.weight.detach().flatten() ** 2 for layer in (model[0], model[2])]
    expected = torch.stack([square / layer[layer >= square].sum() for layer in squares for square in layer])
    torch.testing.assert_close(scores_of(model, "lamp"), expected)


def test_snip(model, batches):
    torch.testing.assert_close(scores_of(model, "snip", batches=batches), gate_derivatives(model, batches).abs())


def test_taylor(model, batches):
    expected = sum(len(batch[0]) / 8 * gate_derivatives(model, [batch]) ** 2 for batch in batches)
    torch.testing.assert_close(scores_of(model, "taylor", batches=batches), expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_grasp(model, batches, sparsity):
    maskconv.prune(model, sparsity)
    weights = flat_weights(model)
    live = weights != 0
    gradient = torch.func.grad(loss_at)(weights, model, batches) * live
    hessian = torch.autograd.functional.hessian(lambda w: loss_at(w, model, batches), weights)
    papers = (-weights * (hessian @ gradient)).detach()  # the paper removes the highest
    torch.testing.assert_close(
        scores_of(model, "grasp", batches=iter(batches), loss=F.cross_entropy)[live], -papers[live]
    )


def test_grasp_has_its_authors_temperature_by_default(model, batches):
    theirs = scores_of(model, "grasp", batches=batches, loss=lambda logits, y: F.cross_entropy(logits / 200, y))
    torch.testing.assert_close(scores_of(model, "grasp", batches=batches), 200**2 * theirs)


def test_synflow_sums_paths_and_rescores_each_round():
    model = nn.Sequential(*(nn.Conv1d(6, 6, 1, bias=False) for _ in range(3))).double()
    model.insert(1, nn.ReLU6())
    weights = 50 * torch.rand(3, 6, 6, dtype=torch.float64)
    for layer, weight in zip((model[0], model[2], model[3]), weights, strict=True):
        layer.weight.detach().copy_((weight * torch.randn(6, 6).sign())[..., None])
    for done in range(1, 101):
        paths = torch.einsum("ji,kj,lk->ijkl", *weights)
        scores = torch.stack([paths.sum((2, 3)).T, paths.sum((0, 3)).T, paths.sum((0, 1)).T])
        if done == 1:
            torch.testing.assert_close(scores_of(model, "synflow"), 32 * scores.flatten())
        kept = 108 - round(108 * (1 - 0.25 ** (done / 100)))
        weights = weights * (scores >= scores.flatten().topk(kept).values[-1])
    assert torch.equal(torch.stack(list(make_masks(model, 0.75, "synflow").values()))[..., 0], weights != 0)


def test_synflow_does_not_overflow_in_a_deep_network():
    model = nn.Sequential(*(nn.Conv1d(4, 4, 1, bias=False) for _ in range(30)))
    for layer in model:
        nn.init.uniform_(layer.weight, 10, 20)
    scores = scores_of(model, "synflow").view(30, 16).sum(1)
    assert scores[0] > torch.finfo(torch.float32).max
    torch.testing.assert_close(scores, scores[0].expand(30))  # the paper's conservation law


@pytest.mark.parametrize("score", ["snip", "grasp", "taylor", "synflow", "noise_taylor"])
@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_scoring_leaves_no_trace(score, pattern):
    layers = [nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 3, 2), nn.BatchNorm2d(3), nn.Flatten()]
    model = maskconv.prune(nn.Sequential(*layers), 0.25)
    batch = torch.randn(6, 2, 2, 2), torch.randint(3, (6,))
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    model[4].eval()
    model[0].requires_grad_(False)

    def state():
        modes = [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]
        return model.state_dict(), [p.grad for p in model.parameters()], modes, torch.get_rng_state()

    before = copy.deepcopy(state())
    with torch.inference_mode():
        make_masks(model, 0.5, score, pattern=pattern, batches=[batch], iterations=2)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_users_loss_and_a_layer_that_it_misses():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.aux = nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)

        def forward(self, x):
            return {"main": self.main(x), "aux": self.aux(x)}

    batches = [(torch.randn(2, 2, 3), torch.randn(2, 2, 3))]
    with pytest.raises(TypeError, match="Pass loss"):
        make_masks(TwoHeads(), 0.5, "snip", batches=batches)
    with pytest.warns(MaskWarning, match="zero throughout 'aux'"):
        masks = make_masks(TwoHeads(), 0.5, "snip", batches=batches, loss=lambda out, y: F.mse_loss(out["main"], y))
    assert [int(mask.sum()) for mask in masks.values()] == [3, 1]


def test_a_score_of_ones_own_gets_what_it_says_it_needs(model, batches):
    calls = []

    @Needs(iterations=3, temperature=200.0)
    def like_grasp(weight, hessian_gradient, name):
        calls.append(name)
        return weight * hessian_gradient

    masks = make_masks(model, 0.5, like_grasp, batches=batches)
    assert calls == ["0", "2"] * 3
    torch.testing.assert_close(masks, make_masks(model, 0.5, "grasp", batches=batches, iterations=3))
    torch.testing.assert_close(*(scores_of(model, score, batches=batches) for score in (like_grasp, "grasp")))
