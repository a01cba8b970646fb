"""Keeping a masked layer's Parameter and its gradient zero where the layer is pruned.

The layer's own call needs none of this, as the Function applies the mask. It is for code that computes with
`layer.weight` and never calls the layer, such as Swin's attention or the decoder of a tied autoencoder.
"""

import functools
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from maskconv.conv.mask import apply_mask
from maskconv.kernels.dense import zero_in_place
from maskconv.utils.calling import uncompiled
from maskconv.utils.private import attach_hooks_again, write_count

# By the id of the Parameter, which keeps its guard alive as one of its hooks.
_guards: "WeakValueDictionary[int, _Guard]" = WeakValueDictionary()
# How many guards have been made, and how often one has met a gradient from outside its layer's call.
_events: Counter[str] = Counter()
_last_step: "WeakKeyDictionary[Optimizer, tuple[object, int, int]]" = WeakKeyDictionary()
_MOMENTUM = {torch.optim.SGD: "momentum_buffer", torch.optim.Adam: "exp_avg", torch.optim.AdamW: "exp_avg"}


class _Guard:
    """A hook on a Parameter that masks its gradient."""

    __torch_unserializable__ = True  # a layer that is loaded or copied makes a new one

    def __init__(self, layer: nn.Module, weight: Tensor) -> None:
        self.layer, self.weight_id, self.mask_id = ref(layer), id(weight), id(layer.mask)
        trains = weight.requires_grad
        self.handle = weight.requires_grad_().register_hook(self)  # a frozen weight may be trained later
        attach_hooks_again(weight)
        weight.requires_grad_(trains)

    def mask(self) -> Tensor | None:
        """None once the layer has another weight, as under a parametrization."""
        layer = self.layer()
        if layer is None or id(layer._parameters.get("weight")) != self.weight_id:
            return None
        return layer._buffers.get("mask")

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.__dict__.pop("_masked", None) == (self.mask_id, write_count(gradient)):
            return None
        if (mask := self.mask()) is None:
            return None
        _events["readings"] += 1
        return apply_mask(gradient, mask)


def mark_as_masked(gradient: Tensor, mask: Tensor) -> None:
    """Spare the guard its work, if this gradient reaches the Parameter with no other added to it."""
    gradient.__dict__["_masked"] = id(mask), write_count(gradient)


def guard(layer: nn.Module) -> None:
    """Mask the gradient of the layer's weight, after its other hooks, and zero it again after each optimizer step."""
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.is_inference():
        return
    owner = guarded_by(weight) or layer  # tied layers have one mask
    release(weight)
    if owner._buffers.get("mask") is not None and (weight.is_floating_point() or weight.is_complex()):
        _guards[id(weight)] = _Guard(owner, weight)
        _events["guards"] += 1
        _follow_optimizers()


def guarded_by(weight: Any) -> nn.Module | None:
    """The layer whose mask holds for this Parameter."""
    found = _guards.get(id(weight))
    return None if found is None or found.mask() is None else found.layer()


def is_guarded(weight: Any, mask: Tensor | None) -> bool:
    """False for a weight or a mask that `torch.func.functional_call` has lent to a layer."""
    return (found := _guards.get(id(weight))) is not None and found.mask() is mask and found.mask_id == id(mask)


def release(weight: Any) -> None:
    if (found := _guards.pop(id(weight), None)) is not None:
        found.handle.remove()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_zero_after_step)


@uncompiled
def _zero_after_step(optimizer: Optimizer, *_: Any) -> None:
    """A zero gradient is not enough: old momentum moves a pruned weight, and so do Muon and Shampoo.

    Torch's usual optimizers cannot once that momentum is cleared, so their usual step is spared the work.
    """
    state, guards, readings = _last_step.get(optimizer, (None, 0, 0))
    _last_step[optimizer] = optimizer.state, _events["guards"], _events["readings"]
    is_cleared = state is optimizer.state and guards == _events["guards"]  # loading gives it a new state
    momentum = _MOMENTUM.get(type(optimizer))
    if momentum and is_cleared and readings == _events["readings"]:
        return
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        # A sharded Parameter is flat, and is not the one that the model computes with.
        if (found := _guards.get(id(weight))) and (mask := found.mask()) is not None and mask.shape == weight.shape:
            for tensor in (weight, None if is_cleared else optimizer.state.get(weight, {}).get(momentum)):
                if tensor is not None:
                    zero_in_place(tensor.data, mask)
