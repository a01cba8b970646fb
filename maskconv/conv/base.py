"""What all masked layers share: the mask and its life in checkpoints, copies and tied weights."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from maskconv.conv.capture import between_graphs
from maskconv.conv.function import GradientRule, WeightTransform, effective_weight, rewrite_gradient
from maskconv.conv.guard import guard, guarded_by, is_guarded
from maskconv.conv.mask import as_mask
from maskconv.conv.readers import own_use
from maskconv.kernels import check_kernel, last_kernel
from maskconv.kernels.dense import zero_in_place
from maskconv.utils.text import name_of

# The layers that take each mask that a layer is given. They are kept outside it, so that no copy inherits them.
FOLLOWERS: "WeakKeyDictionary[MaskedLayer, WeakSet[MaskedLayer]]" = WeakKeyDictionary()


class MaskedLayer(nn.Module):
    """Mixin for a layer whose `weight` is used through `mask`, a bool buffer of the weight's shape or None.

    `weight` is an ordinary Parameter. Its pruned entries are set to zero with each new mask, checkpoint, optimizer step
    and call of `train` or `eval`, and its gradient is zero there, so code that reads it obeys the mask too.
    """

    weight: Tensor
    mask: Tensor | None
    gradient_rule: GradientRule | None = None
    weight_transform: WeightTransform | None = None
    kernel: str = "auto"
    own_conv: Any = None  # the `conv` that `convert` was given
    # Every layer that shares this one's weight, itself included. A tuple hides them from `nn.Module`.
    _tied: tuple["MaskedLayer", ...] = ()

    def __init__(
        self,
        *args: Any,
        mask: Tensor | None = None,
        gradient_rule: GradientRule | None = None,
        weight_transform: WeightTransform | None = None,
        kernel: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("mask", None)
        self.gradient_rule = gradient_rule
        self.weight_transform = weight_transform
        self.kernel = check_kernel(kernel)
        self.set_mask(mask)

    @between_graphs
    def set_mask(self, mask: Tensor | None) -> None:
        """Use a copy of `mask` from now on, or no mask. The weights that it prunes become zero."""
        for layer in (self, *FOLLOWERS.get(self, ())):
            layer._store_mask(mask)

    def _store_mask(self, mask: Tensor | None) -> None:
        if mask is not None:
            checked = as_mask(mask, self.weight.shape, self)  # printed only on an error: `repr` waits for the device
            # A mask made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                mask = torch.empty_like(self.weight, dtype=torch.bool).copy_(checked)
        self._refuse_second_mask(self._parameters.get("weight"), mask)
        for layer in self._tied or (self,):
            layer._buffers["mask"] = mask
        self._enforce_mask()

    def _refuse_second_mask(self, weight: Any, mask: Tensor | None) -> None:
        other: Any = guarded_by(weight)
        if mask is not None and other not in (None, self, *self._tied) and not torch.equal(mask, other.mask):
            raise ValueError(
                f"{self} shares its weight with a layer that has another mask, and each would zero the other's live "
                "weights. Give each a weight of its own, or call maskconv.convert(model), which gives both one mask."
            )

    def _enforce_mask(self) -> None:
        self._zero_pruned(counts_as_write=True)
        guard(self)

    def _zero_pruned(self, counts_as_write: bool = False) -> None:
        """Autograd need not hear of it under the same mask: a backward pass that is still to come sees no change."""
        weight, mask = self._parameters.get("weight"), self._buffers.get("mask")
        if (
            type(weight) is nn.Parameter
            and mask is not None
            and (mask.shape, mask.device) == (weight.shape, weight.device)
        ):
            with torch.inference_mode(weight.is_inference()):
                zero_in_place(weight.detach() if counts_as_write else weight.data, mask)

    def train(self, mode: bool = True) -> Any:
        if not torch.compiler.is_compiling() and is_guarded(self._parameters.get("weight"), self.mask):
            self._zero_pruned()  # after an initialiser or an average has written there
        return super().train(mode)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self._refuse_second_mask(param, self._buffers.get("mask"))
        super().register_parameter(name, param)
        if name == "weight":
            self._enforce_mask()

    @between_graphs  # a fused graph asks the layer for its rule and its transform as it runs
    def __setattr__(self, name: str, value: Any) -> None:
        # torch.ao.quantization looks layers up by their exact class, and would pass over this one in silence.
        if name == "qconfig" and (value is not None or isinstance(self, nn.Linear)):
            raise TypeError(f"torch cannot quantise a {type(self).__name__}. Call maskconv.restore(model) first.")
        if name == "weight" and isinstance(value, nn.Parameter) and not self.training and self._is_unfoldable():
            raise ValueError(
                f"{self} does not compute with its weight alone, so a batch norm cannot be folded into it. Call "
                "maskconv.restore(model) first. To give it a new weight for another reason, do so in training mode."
            )
        if (
            name == "mask"
            and value is not None
            and "weight" in self._parameters
            and (value.dtype, value.shape) != (torch.bool, self.weight.shape)
        ):
            return self.set_mask(value)
        super().__setattr__(name, value)
        if name == "mask":
            self._enforce_mask()
        elif name in ("gradient_rule", "weight_transform"):
            vars(self)[name] = value  # or the class's None would hide one that is a module

    def _is_unfoldable(self) -> bool:
        return bool(self._computes_with())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enforce_mask()

    def __prepare_scriptable__(self) -> None:
        raise TypeError(f"TorchScript cannot compile a {type(self).__name__}. Call maskconv.restore(model) first.")

    @property
    def sparsity(self) -> float:
        """The share of the weights that the mask removes."""
        if self.mask is None or self.mask.numel() == 0:
            return 0.0
        return 1 - int(self.mask.count_nonzero()) / self.mask.numel()

    @property
    def kernel_name(self) -> str:
        """The kernel chosen in the last forward pass with this mask; "dense" before any."""
        return last_kernel(self.mask)

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self.mask is not None and not self.mask.is_meta:
            parts.append(f"sparsity={self.sparsity:.1%}")
        for name in ("gradient_rule", "weight_transform"):
            if (function := getattr(self, name)) is not None:
                parts.append(f"{name}={getattr(function, '__name__', function)}")
        if self.kernel != "auto":
            parts.append(f"kernel={self.kernel!r}")
        return ", ".join(parts)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.mask is not None:
            mask = self.mask.bool()  # `Module.type` casts every buffer
            for layer in self._tied or (self,):
                layer._buffers["mask"] = mask
        guard(self)
        return self

    def _computes_with(self) -> list[str]:
        """The arguments of `convert` without which the weights would give other outputs."""
        functions = {"weight_transform": self.weight_transform, "conv": self.own_conv}
        return [f"{name}={_describe(each)}" for name, each in functions.items() if each is not None]

    def _marker_keys(self, prefix: str) -> list[str]:
        """Keys that a layer which computes otherwise does not expect, so that a strict load says what is missing."""
        return [f"{prefix}needs {argument.replace('.', '_')}" for argument in self._computes_with()]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({key: torch.tensor(1, device=self.weight.device) for key in self._marker_keys(prefix)})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """Take the checkpoint's mask if it has one, and keep the present one if not."""
        *_, missing_keys, _, error_msgs = args
        for key in self._marker_keys(prefix):
            state_dict.pop(key, None)
        key = prefix + "mask"
        if key in state_dict:
            try:
                self.set_mask(as_mask(state_dict[key], self.weight.shape, f"layer {prefix[:-1]!r}"))
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                del state_dict[key]
            else:
                state_dict[key] = state_dict[key].bool().expand_as(self.weight).clone()
        if metadata.get("assign_to_params_buffers") and self.mask is not None and prefix + "weight" in state_dict:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"].detach().clone()  # the caller's stays whole
        training, self.training = self.training, True  # `assign=True` gives a new weight, and folds nothing
        try:
            super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        finally:
            self.training = training
        self._enforce_mask()
        if key in missing_keys:
            missing_keys.remove(key)


def _describe(function: Any) -> str:
    """With its settings where it shows them, and the same in every process."""
    if isinstance(function, functools.partial) or dataclasses.is_dataclass(type(function)):
        return re.sub(r" at 0x\w+", "", repr(function))
    return name_of(function)


def masked_layers(model: nn.Module) -> dict[str, MaskedLayer]:
    """The masked layers of `model` by name, one for each weight: shared and tied layers under their first name."""
    by_weight: dict[int, tuple[str, MaskedLayer]] = {}
    for name, module in model.named_modules():
        if isinstance(module, MaskedLayer):
            by_weight.setdefault(id(module._tied[0] if module._tied else module), (name, module))
    return dict(by_weight.values())


@own_use
def weight_for_autograd(layer: MaskedLayer, weight: Tensor) -> Tensor:
    """`weight` under the layer's mask, transform and gradient rule, for operations other than our convolution."""
    if layer.gradient_rule is None:
        return effective_weight(weight, layer.mask, layer.weight_transform)
    value = effective_weight(weight.detach(), layer.mask, layer.weight_transform)
    return _RewriteGradient.apply(weight, value, layer.mask, layer.gradient_rule)


class _RewriteGradient(torch.autograd.Function):
    """Returns `value`, and hands its gradient to `weight` through the rule and the mask."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, value: Tensor, mask: Tensor | None, rule: GradientRule) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, _, mask, ctx.rule = inputs
        ctx.save_for_backward(weight, mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, mask = ctx.saved_tensors
        return rewrite_gradient(gradient, weight, mask, ctx.rule), None, None, None
