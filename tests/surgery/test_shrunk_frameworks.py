"""A shrunk model goes back to the framework that it came from."""

import copy

import pytest
import timm
import torch
from torch import nn

import maskconv

pytestmark = pytest.mark.filterwarnings("ignore:The pattern does not fit", "ignore:Not every dead channel")
IMAGES = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def halved(model, example=IMAGES, exact=True, **keywords):
    pattern = maskconv.CoupledChannels(exact=exact)
    masked = maskconv.prune(copy.deepcopy(model), 0.5, "magnitude", pattern=pattern, example_input=example, **keywords)
    return maskconv.shrink(masked, example, exact=exact)


@pytest.mark.parametrize("name", ["test_resnet", "test_byobnet", "mobilenetv3_small_050", "test_convnext"])
def test_timms_declared_widths_are_true(name):
    full = timm.create_model(name).eval()
    declared = full.num_features
    small = halved(full, exact="convnext" not in name, linear=True)
    for model in (small, maskconv.load_shrunk(full, small.state_dict())):
        _, maps = model.forward_intermediates(IMAGES)
        assert [x.shape[1] for x in maps] == [info["num_chs"] for info in model.feature_info]
        assert model.num_features == model.forward_features(IMAGES).shape[1] < declared
        model.reset_classifier(0)
        assert model(IMAGES).shape == (1, model.head_hidden_size)
        model.reset_classifier(7)
        assert model(IMAGES).shape == (1, 7)


def test_a_timm_backbone_inside_another_model_tells_its_widths():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = timm.create_model("test_byobnet", features_only=True, out_indices=(1, 2))
            self.heads = nn.ModuleList(nn.Conv2d(width, 2, 1) for width in self.backbone.feature_info.channels())

        def forward(self, x):
            return [head(features) for head, features in zip(self.heads, self.backbone(x), strict=True)]

    full = Segmenter().eval()
    small = halved(full)
    assert small.backbone.feature_info.channels() == [head.in_channels for head in small.heads]
    assert small.backbone.feature_info.channels() == [head.in_channels // 2 for head in full.heads]


def vit(transformers):
    sizes = {"hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    return transformers.AutoModelForImageClassification, transformers.ViTConfig(**sizes, intermediate_size=48), {}


def resnet(transformers):
    """The layer that stays unmasked has no bias, and gets one."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return transformers.AutoModelForImageClassification, config, {"exclude": "*.layer.2.convolution"}


def detr(transformers):
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[4])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 3}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, **sizes)
    return transformers.AutoModelForObjectDetection, config, {}


@pytest.mark.parametrize("family", [vit, resnet, detr])
def test_what_save_pretrained_stored_loads_again(family, tmp_path):
    cls, config, keywords = family(pytest.importorskip("transformers"))
    full = cls.from_config(config).eval()
    for name, parameter in full.named_parameters():
        if name.endswith("bias"):
            nn.init.uniform_(parameter, 0.1, 0.5)
    small = halved(full, linear=True, **keywords)
    assert small.num_parameters() < 0.9 * full.num_parameters()
    assert (small.state_dict().keys() > full.state_dict().keys()) == bool(keywords)
    small.save_pretrained(tmp_path)
    loaded = maskconv.load_shrunk_pretrained(cls, tmp_path)
    assert (type(loaded), repr(loaded)) == (type(full), repr(small))
    torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(IMAGES).logits, small(IMAGES).logits)


def test_a_class_whose_weights_were_not_saved_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    cls, config, _ = vit(transformers)
    halved(transformers.AutoModel.from_config(config), linear=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 'classifier\.bias'.*Name the class that was saved"):
        maskconv.load_shrunk_pretrained(cls, tmp_path)
