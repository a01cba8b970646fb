"""What all masked layers share: the mask and its life in checkpoints, copies and tied weights."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from maskconv.conv.function import GradientRule, WeightTransform, effective_weight, rewrite_gradient
from maskconv.conv.mask import apply_mask, as_mask
from maskconv.conv.reading import Reader, WeightInUse, guard_gradient, reader_at
from maskconv.kernels import check_kernel, last_kernel
from maskconv.utils.private import is_eager

# The layers that take each mask that a layer is given. They are kept outside it, so that no copy inherits them.
FOLLOWERS: "WeakKeyDictionary[MaskedLayer, WeakSet[MaskedLayer]]" = WeakKeyDictionary()


class MaskedLayer(nn.Module):
    """Mixin for a layer whose `weight` is used through `mask`, a bool buffer of the weight's shape or None."""

    mask: Tensor | None
    gradient_rule: GradientRule | None = None
    weight_transform: WeightTransform | None = None
    kernel: str = "auto"
    own_conv: Any = None  # the `conv` that `convert` was given
    # Every layer that shares this one's weight, itself included. A tuple hides them from `nn.Module`.
    _tied: tuple["MaskedLayer", ...] = ()
    _has_own_code = False  # whether a class from elsewhere has a say in the forward pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ours = [each for each in cls.__mro__ if each.__module__.startswith(("maskconv.conv.", "torch.nn.modules."))]
        others = set(cls.__mro__) - set(ours)
        cls._has_own_code = any(vars(each).keys() & {"forward", "_conv_forward", "weight"} for each in others)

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

    @property
    def weight(self) -> Tensor:
        """The Parameter. While a model computes, the weight under its mask, so that a parent may read it."""
        stored = self._stored_weight()
        if "mask" not in self._buffers:  # still under construction
            return stored
        if torch.compiler.is_dynamo_compiling():
            used = self._weight_in_use(stored)
            return stored if used is stored else WeightInUse.of(self, used, used, stored)
        reader = reader_at(sys._getframe(1))
        if reader is Reader.FOLDING:
            self._prepare_for_folding()
        if reader in (Reader.FOLDING, Reader.LIBRARY):
            return stored
        # A guard would hide the faults of the user's own convolution.
        can_guard = isinstance(stored, nn.Parameter) and is_eager(stored) and self.own_conv is None
        if reader is not Reader.OTHER and (used := self._weight_in_use(stored)) is not stored:
            # A method may want the Parameter for other ends, and gets it if that comes to the same.
            is_same = reader is Reader.METHOD and can_guard and self.gradient_rule is None and used.equal(stored)
            if not is_same:
                return WeightInUse.of(self, used, used, stored) if is_eager(stored) else used
        if can_guard and self.mask is not None:
            guard_gradient(self, stored)
        return stored

    @weight.setter
    def weight(self, value: Tensor) -> None:
        vars(self)["weight"] = value  # one that is no Parameter, as under `torch.nn.utils.prune` or `DataParallel`

    @weight.deleter
    def weight(self) -> None:
        del vars(self)["weight"]

    def _stored_weight(self) -> Any:
        if "weight" not in self._parameters and "weight" in self.__dict__:
            return self.__dict__["weight"]
        return super().__getattr__("weight")

    def _weight_in_use(self, stored: Tensor) -> Tensor:
        # A subclass hands this on to our forward pass, which must be the only one to apply a rule or a transform.
        return apply_mask(stored, self.mask) if self._has_own_code else weight_for_autograd(self, stored)

    @property
    def _weight_to_mask(self) -> Tensor:
        """What our own forward pass starts from. A parametrization replaces the property `weight`."""
        return self._stored_weight() if type(self).weight is MaskedLayer.weight else self.weight

    def _prepare_for_folding(self) -> None:
        """Torch is about to scale the weight of its copy of this layer, which a transform would undo."""
        weight = self._stored_weight().detach()
        weight.copy_(effective_weight(weight, self.mask, self.weight_transform))
        self.weight_transform = None

    def __prepare_scriptable__(self) -> None:
        raise TypeError(f"TorchScript cannot compile a {type(self).__name__}. Call maskconv.restore(model) first.")

    def set_mask(self, mask: Tensor | None) -> None:
        """Use a copy of `mask` from now on, or no mask. The stored weights stay as they are."""
        for layer in (self, *FOLLOWERS.get(self, ())):
            layer._store_mask(mask)

    def _store_mask(self, mask: Tensor | None) -> None:
        if mask is not None:
            checked = as_mask(mask, self.weight.shape, self)  # printed only on an error: `repr` waits for the device
            # A mask made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                mask = torch.empty_like(self.weight, dtype=torch.bool).copy_(checked)
        for layer in self._tied or (self,):
            layer._buffers["mask"] = mask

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
            self.mask = self.mask.bool()  # `Module.type` casts every buffer
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the checkpoint's mask if it has one, and keep the present one if not."""
        *_, missing_keys, _, error_msgs = args
        key = prefix + "mask"
        if key in state_dict:
            try:
                self.set_mask(as_mask(state_dict[key], self.weight.shape, f"layer {prefix[:-1]!r}"))
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                del state_dict[key]
            else:
                state_dict[key] = state_dict[key].bool().expand_as(self.weight).clone()
        super()._load_from_state_dict(state_dict, prefix, *args)
        if key in missing_keys:
            missing_keys.remove(key)


def masked_layers(model: nn.Module) -> dict[str, MaskedLayer]:
    """The masked layers of `model` by name, one for each weight: shared and tied layers under their first name."""
    by_weight: dict[int, tuple[str, MaskedLayer]] = {}
    for name, module in model.named_modules():
        if isinstance(module, MaskedLayer):
            by_weight.setdefault(id(module._tied[0] if module._tied else module), (name, module))
    return dict(by_weight.values())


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
