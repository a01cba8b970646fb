"""A torch that has renamed one of its private names still gives the right results, by the dense kernel."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import maskconv
from maskconv.kernels import batch_norm
from maskconv.utils import private

NAMES = private._FOR_FAST_KERNELS


class Without:
    """A module that lacks one dotted name. Deleting it from torch would also break torch's own uses of it."""

    def __init__(self, module, path):
        self.module, (self.first, _, self.rest) = module, path.partition(".")

    def __getattr__(self, name):
        if name != self.first:
            return getattr(self.module, name)
        if not self.rest:
            raise AttributeError(name)
        return Without(getattr(self.module, name), self.rest)


class Missing:
    def __get__(self, *_):
        raise AttributeError


@pytest.fixture(params=NAMES)
def renamed(request):
    with pytest.MonkeyPatch.context() as patch:
        with patch.context() as importing:
            if request.param.startswith("Tensor."):
                patch.setattr(torch.Tensor, request.param.removeprefix("Tensor."), Missing())
            else:
                importing.setitem(sys.modules, "torch", Without(torch, request.param))
            importlib.reload(private)  # the functions that others have imported see the same globals
        yield
    importlib.reload(private)


def test_this_torch_has_every_name():
    assert [name for name in (*NAMES, private._FOR_PRECISION) if not private._has(name)] == []


def test_every_private_attribute_in_use_is_looked_for():
    nodes = ast.walk(ast.parse(Path(private.__file__).read_bytes()))
    read = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    used = {node.attr for node in read if node.attr.startswith("_")}
    names = *NAMES, *private._FOR_PACKING, private._FOR_PRECISION, private._FOR_MATRIX_UNITS
    assert used - {"__file__", "__code__", "_backward_hooks"} == {  # no kernel needs these
        part for name in names for part in name.split(".") if part.startswith("_")
    }


@pytest.mark.parametrize("name", private._FOR_PACKING)
def test_a_fused_model_does_without_the_packed_convolution(name, monkeypatch):
    monkeypatch.setattr(private, "torch", Without(torch, name))
    model, x = (
        maskconv.prune(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), 0.5, kernel="dense"),
        torch.randn(2, 3, 5, 5),
    )
    with torch.no_grad():
        assert_close(maskconv.fuse(model.eval(), x)(x), model(x))


def test_no_other_file_asks_a_tensor_for_one():
    names = {name.removeprefix("Tensor.") for name in NAMES if name.startswith("Tensor.")}
    users = {
        path.name
        for path in Path(maskconv.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in names and ast.unparse(node.value) != "self"
    }
    assert users == {"private.py"}


@pytest.mark.parametrize("kernel", ["compact", "sparse"])
def test_without_a_name_the_dense_kernel_gives_the_expressions_derivatives(renamed, kernel):
    x, weight = torch.randn(2, 24, 4, 4).double(), torch.randn(24, 24, 3, 3).double()
    mask, tangents = torch.rand(weight.shape) < 0.5, (torch.randn_like(x), torch.randn_like(weight))
    chosen = []

    def ours(x, weight):
        output = maskconv.masked_conv2d(x, weight, mask=mask, kernel=kernel)
        chosen.append(maskconv.kernels.last_kernel(mask))
        return output

    def results(conv):
        def loss(x, weight):
            return conv(x, weight).square().sum()

        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]
        with torch.no_grad(), forward_ad.dual_level():
            dual = forward_ad.unpack_dual(conv(*map(forward_ad.make_dual, (x, weight), tangents)))
        return (
            tuple(dual),
            torch.autograd.grad(loss(*leaves), leaves),
            torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, weight),
            torch.func.jvp(conv, (x, weight), tangents),
        )

    assert_close(results(ours), results(lambda x, weight: F.conv2d(x, torch.where(mask, weight, 0))))
    assert set(chosen) == {"dense"}


def test_without_a_name_the_batch_norm_is_the_stock_one(renamed, monkeypatch):
    monkeypatch.setattr(batch_norm, "SMALLEST", 0)
    model = maskconv.prune(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), 0.5, kernel="sparse")
    features = model[0](torch.randn(4, 2, 6, 6))
    actual, expected = model[1](features), nn.BatchNorm2d(4)(features)
    assert torch.equal(actual, expected)
    assert actual.grad_fn.name() == expected.grad_fn.name()


@pytest.mark.parametrize("renamed", ["compiler._is_exporting_flag"], indirect=True)
def test_without_the_flag_a_layer_still_exports(renamed):
    layer, x = maskconv.prune(nn.Conv2d(2, 4, 3), 0.5), torch.randn(2, 2, 4, 4)
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
