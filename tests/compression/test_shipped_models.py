"""`compress` on the shapes that detectors, transformers and video models have. All inputs are generated."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import maskconv
from maskconv.compression import goals, study
from maskconv.compression.compressor import Compressor
from maskconv.compression.outputs import Yardstick


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, x):
        return self.run(self, x)


def compressed(model, batches, *arguments, **keywords):
    return maskconv.compress(copy.deepcopy(model), batches, *arguments, progress=False, **keywords)


def plain(model, sparsity):
    return maskconv.prune(copy.deepcopy(model), sparsity)


@torch.no_grad()
def error(model, dense, x):
    return float((model(x) - dense(x)).square().mean() / dense(x).var(0).mean())


def images(count, channels=3):
    return 0.5 * torch.randn(count, channels, 6, 6) + torch.randn(count, channels, 1, 1)


def stack(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for a, b in pairs for layer in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU())))[:-1].eval()


@pytest.mark.parametrize("join", [lambda *x: torch.cat(x, 1), lambda *x: torch.cat(x, 1).movedim(1, -1), lambda *x: x])
def test_scores_are_kept_beside_boxes_in_pixels(join):
    dense = Net(lambda net, x: join(640 * net.box(x), net.score(x)), box=stack(3, 12, 4), score=stack(3, 12, 1))
    model, x = compressed(dense, images(128).split(32), 0.6), images(64)
    alone = [error(compressed(part, images(128).split(32), 0.6), part, x) for part in (dense.box, dense.score)]
    assert error(model.box, dense.box, x) < 4 * alone[0]
    assert error(model.score, dense.score, x) < 4 * alone[1]


def test_outputs_of_one_kind_share_a_scale_and_a_silent_one_is_not_magnified():
    logits = torch.randn(64, 10) * torch.linspace(1, 2, 10)
    expected = float(0.01 / logits.var(correction=0))
    assert Yardstick([[logits]]).error([[logits + 0.1]]) == pytest.approx(expected, rel=1e-3)
    logits[:, 0] = 1e-6 * torch.randn(64)
    assert Yardstick([[logits]]).error([[logits + 0.01]]) < 0.01


def test_a_recurrent_cell_is_fitted_on_all_of_its_calls():
    def run(net, x):
        state = torch.zeros_like(x)
        for _ in range(4):
            state = net.cell(torch.cat([x, state], 1)).tanh()
        return state

    dense, x = Net(run, cell=nn.Conv2d(12, 6, 3, padding=1)), images(64, 6)
    dense.cell.weight.data[:, 6:] *= 3
    assert error(compressed(dense, images(128, 6).split(64), 0.5), dense, x) < error(plain(dense, 0.5), dense, x) / 2


@pytest.mark.parametrize("count", [2, 3, 8])
def test_few_samples_do_no_more_harm_than_the_plain_cut(count):
    dense = nn.Sequential(
        stack(3, 16, 32), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1)
    )
    model, x = compressed(dense, [images(count)], pattern="2:4", exclude="0.0"), images(256)
    cut = maskconv.prune(copy.deepcopy(dense), 0.5, pattern="2:4", exclude="0.0")
    assert error(model, dense, x) <= error(cut, dense, x)


def test_a_fit_that_fails_on_the_unseen_samples_gives_way_to_the_plain_cut():
    dense, x = nn.Conv1d(4, 1, 1, bias=False), torch.randn(64, 1, 8).repeat(1, 4, 1)
    dense.weight.data.copy_(torch.tensor([[[1.0], [0.1], [0.9], [0.2]]]))
    assert compressed(dense, [x], pattern="2:4").weight.sum().item() == pytest.approx(2.2, rel=0.02)
    x[:4] = torch.randn(4, 4, 8)  # only here do the channels differ
    assert compressed(dense, [x], pattern="2:4").weight.flatten().tolist() == pytest.approx([1, 0, 0.9, 0])
    with pytest.raises(ValueError, match="One input is too few"):
        compressed(dense, [x[:1]], 0.5)


@pytest.mark.parametrize("pick", [lambda scores: scores.topk(100).indices, lambda scores: scores > scores.median()])
def test_a_region_head_is_fitted_on_the_regions_that_it_gets(pick):
    def run(net, x):
        rows = net.body(x).movedim(1, -1).flatten(0, 2)
        return net.head(rows[pick(rows[:, 0])])

    dense = Net(run, body=stack(3, 8, 8), head=nn.Linear(8, 4))
    model = compressed(dense, images(128).split(16), 0.6)
    torch.testing.assert_close(model.head.state_dict(), dense.head.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("keep", [lambda x, y: y, lambda x, y: x])
def test_state_between_calls_is_refused_by_name(keep):
    def run(net, x):
        y = net.body(x + getattr(net, "hidden", 0))
        net.hidden = keep(x, y)
        return y

    with pytest.raises(ValueError, match="keeps state in 'hidden'"):
        compressed(Net(run, body=stack(3, 8, 3)), images(32).split(16), 0.5)


def test_a_model_that_draws_noise_meets_the_same_noise_when_pruned():
    def run(net, x):
        return net.decoder(net.encoder(x) + 0.3 * torch.randn_like(x))

    dense, x = Net(run, encoder=stack(3, 12, 3), decoder=stack(3, 4)), images(64)
    model = compressed(dense, images(128).split(32), 0.1)
    assert error(model.decoder, dense.decoder, x) < 0.02


def test_a_frozen_layer_stays_unless_all_are_frozen(capsys):
    dense, batches = stack(3, 8, 8, 4), images(64).split(32)
    dense[4].requires_grad_(False)
    model = maskconv.compress(copy.deepcopy(dense), batches, 0.5)
    torch.testing.assert_close(model[4].state_dict(), dense[4].state_dict(), rtol=0, atol=0)
    assert "Frozen, and left as they are: '4'." in capsys.readouterr().err
    assert list(maskconv.get_masks(compressed(dense.requires_grad_(False), batches, 0.5))) == ["0", "2", "4"]


@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_the_zeros_of_a_restored_model_stay(pattern):
    dense = maskconv.restore(
        maskconv.prune(
            maskconv.convert(nn.Sequential(stack(3, 8, 2), nn.Flatten(), nn.Linear(72, 6)), linear=True), 0.7
        )
    )
    model = compressed(dense, images(64).split(32), 0.3, pattern=pattern)
    assert not any(new[old == 0].any() for new, old in zip(model.parameters(), dense.parameters(), strict=True))


def test_batches_are_copied_and_never_cut_or_joined():
    def run(net, x):
        assert len(x) == 24
        return net.body(x)

    dense, batches, buffer = Net(run, body=stack(3, 8, 4)), images(96).split(24), images(24)
    refilled = compressed(dense, (buffer.copy_(batch) for batch in batches), 0.5, samples=60)
    torch.testing.assert_close(refilled.state_dict(), compressed(dense, batches[:3], 0.5).state_dict(), rtol=0, atol=0)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack(3, 8, 4)

    def forward(self, image, depth=None):
        return self.body(image * depth)


class Detector(TwoInputs):
    def forward(self, images, targets=None):
        return [{"boxes": self.body(image[None])} for image in list.copy(images)]


@pytest.mark.parametrize("size", [2, 5])
def test_it_takes_what_a_data_loader_collates(size):
    pairs = DataLoader([((image, image[:1]), 0) for image in images(12)], size)
    lists = DataLoader([(image, {}) for image in images(12)], size, collate_fn=lambda x: tuple(zip(*x, strict=True)))
    for model in (compressed(TwoInputs(), pairs, 0.5), compressed(Detector(), lists, 0.5)):
        assert maskconv.summary(model.body, images(1)).sparsity == pytest.approx(0.5, abs=0.01)


class Padded(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)


def test_layers_with_their_own_forward_or_that_a_parent_reads_are_fitted():
    def run(net, x):
        return F.linear(net.conv(x).relu().flatten(1), net.read.weight, net.read.bias)

    dense, x = Net(run, conv=Padded(3, 8, 3), read=nn.Linear(72, 8)), images(128)
    model, cut = compressed(dense, images(512).split(64), 0.7, linear=True), copy.deepcopy(dense)
    assert error(model, dense, x) < error(plain(maskconv.convert(cut, linear=True), 0.7), dense, x) / 3


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    layers = {"embed": nn.Conv2d(3, 32, 2, 2), "blocks": nn.TransformerEncoder(layer, 2)}
    return Net(lambda net, x: net.blocks(net.embed(x).flatten(2).mT), **layers)


def test_it_says_how_little_of_a_transformer_goes_without_linear():
    with pytest.warns(maskconv.MaskWarning, match=r"Only 1.1% of the model's parameters .* linear=True"):
        compressed(transformer(), images(32).split(16), 0.5)


def test_the_projection_in_torchs_attention_is_fitted():
    dense, x = transformer(), images(64)
    options = {"pattern": "2:4", "linear": True, "exclude": ["embed", "*.linear?"]}
    model, cut = (
        compressed(dense, images(128).split(32), **options),
        maskconv.prune(copy.deepcopy(dense), 0.5, **options),
    )
    assert type(model.blocks.layers[0].self_attn) is nn.MultiheadAttention
    assert error(model, dense, x) < error(cut, dense, x) / 3


def test_the_head_goes_whose_work_another_can_do():
    dense, x = transformer(), images(64)
    attention = dense.blocks.layers[0].self_attn
    heads = attention.in_proj_weight.data.view(3, 4, 8, 32)
    heads[:, 2] = heads[:, 1]
    model = compressed(dense, images(128).split(32), macs=0.05, pattern="channel", linear=True)
    small = maskconv.shrink(model, x)
    assert [layer.self_attn.num_heads for layer in small.blocks.layers] == [3, 4]
    assert error(small, dense, x) < 1e-3


def test_one_measurement_serves_several_goals_and_a_price_with_plateaus(monkeypatch):
    dense, batches, labels = stack(3, 16, 16, 4), images(64).split(32), []
    monkeypatch.setattr(study, "counted", lambda names, label, *_: labels.append(label) or names)
    compressor = Compressor(dense, batches, pattern="channel")
    models = [compressor.compressed(goals.fewer_macs(compressor.study, share)) for share in (0.2, 0.5)]
    stairs = goals.Goal("stairs", 0.5, 2, lambda name, left: (name == "2") * (1 + (left.outputs > 0.5)))
    narrow = compressor.for_timing(stairs)
    assert labels == ["Measuring channels", "Fitting layers", "Fitting layers"]
    assert (narrow[0].out_channels, narrow[2].out_channels) == (16, 8)
    assert not maskconv.masked_layers(dense)
    alone = compressed(dense, batches, macs=0.5, pattern="channel")
    torch.testing.assert_close(models[1].state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_shrink_takes_every_channel_that_was_paid_for_and_passes_over_a_filter_that_training_killed():
    def run(net, x):
        x = net.stem(x)
        return net.head(x + net.branch(x))

    dense, x = Net(run, stem=stack(3, 64), branch=stack(64, 64, 64), head=stack(64, 4)), images(32)
    dense.stem[0].weight.data[:3] = 0
    dense.head[0].weight.data[:, :3] *= 10
    small = maskconv.shrink(compressed(dense, x.split(16), macs=0.4, pattern="channel"), x[:1])
    assert maskconv.summary(small, x).macs <= 0.6 * maskconv.summary(dense, x).macs
    assert not small.stem[0].weight[:3].any()


def test_recalibrate_joins_no_batches_of_a_model_that_mixes_their_samples():
    class Clip(nn.BatchNorm2d):
        def forward(self, frames):
            return super().forward(frames - frames.mean(0))

    clips = [torch.randn(8, 3, 6, 6) + 5 * torch.randn(1, 3, 1, 1) for _ in range(8)]
    expected = torch.cat([clip - clip.mean(0) for clip in clips]).var((0, 2, 3))
    torch.testing.assert_close(maskconv.recalibrate(Clip(3), clips).running_var, expected, rtol=0.01, atol=0)


def test_a_frozen_backbone_gets_a_warning():
    model = nn.Sequential(nn.Conv2d(3, 16, 3).requires_grad_(False), nn.ReLU(), nn.Conv2d(16, 4, 1))
    with pytest.warns(maskconv.MaskWarning, match="requires_grad_"):
        maskconv.compress(model, torch.randn(32, 3, 6, 6).split(16), 0.5, progress=False)
