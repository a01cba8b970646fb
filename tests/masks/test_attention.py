"""Attention loses whole heads, and transformers the width of their MLPs."""

import copy
import pickle

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskconv
from maskconv.masks.channels.attention import SplitAttention, join_attention, split_attention
from maskconv.utils.calling import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::maskconv.MaskWarning")
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def unsettled(model):
    """Fresh biases are zero and fresh layer scales tiny, which would hide a wrong cut."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()


def cut(model, example, sparsity=0.5):
    """The shrunk model, after checking that it gives the masked one's outputs, reloads and trains."""
    full = copy.deepcopy(unsettled(model))
    maskconv.prune(model, sparsity, pattern="channel", linear=True, example_input=example)
    small, input = maskconv.shrink(model, example), torch.randn(3, *example.shape[1:])
    torch.testing.assert_close(small(input), model(input), rtol=1e-4, atol=1e-4)
    loaded = maskconv.load_shrunk(full, small.state_dict())
    assert repr(loaded) == repr(small)
    torch.testing.assert_close(loaded(input), small(input), rtol=0, atol=0)
    tensors_in(loaded.train()(input))[0].square().sum().backward()
    assert next(layer for layer in loaded.modules() if isinstance(layer, nn.Linear)).weight.grad.any()
    return small


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("heads", "width", "options", "left"),
    [(4, 24, {}, 2), (3, 24, {"qk_norm": True}, 1), (4, 16, {"qkv_bias": False}, 2), (2, 16, {}, 1)],
    ids=["plain", "as many as q, k and v", "as many as their width", "the last one"],
)
def test_timms_vision_transformer_loses_heads_and_mlp_width(heads, width, options, left, fused):
    model = timm.models.VisionTransformer(32, 8, embed_dim=width, depth=2, num_heads=heads, num_classes=5, **options)
    for block in model.blocks:
        block.attn.fused_attn = fused
    for block in cut(model, IMAGES).blocks:
        assert (block.attn.num_heads, block.attn.head_dim) == (left, width // heads)
        assert block.attn.qkv.weight.shape == (3 * left * width // heads, width)
        assert block.mlp.fc1.out_features == 2 * width


def test_swins_table_of_position_biases_loses_its_heads_too():
    model = timm.models.SwinTransformer(32, 4, embed_dim=16, depths=(2,), num_heads=(4,), window_size=4, num_classes=5)
    for block in cut(model, IMAGES).layers[0].blocks:
        assert block.attn.relative_position_bias_table.shape == (49, 2)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_hugging_faces_vision_transformers_lose_heads(family, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=96, attn_implementation=attention)
    small = cut(transformers.AutoModel.from_config(config), IMAGES)
    widths = [layer.out_features for layer in small.modules() if isinstance(layer, nn.Linear)]
    assert widths[:6] == [12, 12, 12, 24, 48, 24]
    assert {module.num_attention_heads for module in small.modules() if hasattr(module, "num_attention_heads")} == {2}


@given(
    batch=st.sampled_from([(), (2,)]),
    batch_first=st.booleans(),
    bias=st.booleans(),
    key_width=st.sampled_from([8, 5]),
    mask=st.sampled_from([None, "shared", "each head"]),
    padded=st.booleans(),
    need_weights=st.booleans(),
    average=st.booleans(),
)
def test_split_attention_is_torchs(batch, batch_first, bias, key_width, mask, padded, need_weights, average):
    torch.manual_seed(0)
    stock = unsettled(nn.MultiheadAttention(8, 4, 0.5, bias, kdim=key_width, batch_first=batch_first))
    shapes = [(3, 8), (6, key_width), (6, 8)]
    inputs = [torch.randn(*batch, n, width) if batch_first else torch.randn(n, *batch, width) for n, width in shapes]
    masks = {None: None, "shared": torch.eye(3, 6) > 0, "each head": torch.rand(4 * sum(batch) or 4, 3, 6) > 0.9}
    padding = (torch.arange(6) > 3).expand(*batch, 6) if padded else None
    arguments = (*inputs, padding, need_weights, masks[mask], average)
    split = copy.deepcopy(stock)
    split_attention(split)
    assert type(split) is SplitAttention
    torch.testing.assert_close(split(*arguments), stock(*arguments))
    join_attention(split)
    assert repr(split) == repr(stock)
    torch.testing.assert_close(split.state_dict(), stock.state_dict(), rtol=0, atol=0)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_loses_heads_and_takes_padding_without_gradients():
    model = encoder()
    small = pickle.loads(pickle.dumps(cut(model, TOKENS)))
    assert [(layer.self_attn.num_heads, layer.linear1.out_features) for layer in small.layers] == [(2, 16)] * 2
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        found, expected = (each(TOKENS, src_key_padding_mask=padding)[~padding] for each in (small, model))
    torch.testing.assert_close(found, expected)


def test_attention_that_keeps_its_heads_stays_torchs():
    model = maskconv.prune(encoder(), 0.5, pattern="channel", linear=True, exclude="*attn", example_input=TOKENS)
    small = maskconv.shrink(model, TOKENS)
    assert small.layers[0].linear1.out_features == 16
    assert type(small.layers[0].self_attn) is nn.MultiheadAttention
    assert small.use_nested_tensor


def test_the_head_that_does_least_goes_and_stays_gone():
    model = unsettled(encoder())
    model.layers[0].self_attn.out_proj.weight.detach()[:, 8:12] *= 1e-3
    for sparsity, dead in [(0.25, 1), (0.5, 2)]:
        maskconv.prune(model, sparsity, pattern="channel", linear=True, example_input=TOKENS)
        live = model.layers[0].self_attn.out_proj.mask.view(16, 4, 4).any(0).any(1)
        assert not live[2]
        assert (~live).sum() == dead


class Attending(nn.Module):
    def __init__(self, shows_weights):
        super().__init__()
        self.attention, self.shows_weights = nn.MultiheadAttention(16, 4), shows_weights
        self.last = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 2))

    def forward(self, x):
        x, weights = self.attention(x, x, x)
        return self.last(x), weights if self.shows_weights else None


@pytest.mark.parametrize(("shows_weights", "heads"), [(False, 2), (True, 4)])
def test_heads_stay_only_if_the_mean_of_their_weights_is_used(shows_weights, heads):
    assert cut(Attending(shows_weights), TOKENS).attention.num_heads == heads


def test_other_weights_leave_the_attention_as_it_was():
    model = Attending(False)
    state = cut(Attending(False), TOKENS).state_dict() | {"stray": torch.zeros(1)}
    with pytest.raises(ValueError, match="the model lacks stray"):
        maskconv.load_shrunk(model, state)
    assert type(model.attention) is nn.MultiheadAttention


def test_summary_counts_the_projections_before_and_after():
    model = encoder()
    assert maskconv.summary(model, TOKENS).macs == 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32)
    assert type(model.layers[0].self_attn) is nn.MultiheadAttention
    assert maskconv.summary(cut(model, TOKENS), TOKENS).macs == 10 * (4 * 16 * 16 + 2 * 16 * 32)


def test_heads_that_must_be_as_wide_as_their_input_stay_and_the_mlps_do_not():
    sizes = {"depths": (2,), "embed_dims": (16,), "num_heads": (2,), "sr_ratios": (1,), "mlp_ratios": (4,)}
    for block in cut(timm.models.PyramidVisionTransformerV2(num_classes=5, **sizes), IMAGES).stages[0].blocks:
        assert (block.attn.num_heads, block.mlp.fc1.out_features) == (2, 32)
