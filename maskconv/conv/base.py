"""What all masked layers share: the mask and its life in checkpoints, copies and tied weights."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from maskconv.conv.function import GradientRule, WeightTransform
from maskconv.conv.mask import as_mask
from maskconv.kernels import check_kernel, last_kernel

# The layers that take each mask that a layer is given. They are kept outside it, so that no copy inherits them.
FOLLOWERS: "WeakKeyDictionary[MaskedLayer, WeakSet[MaskedLayer]]" = WeakKeyDictionary()


class MaskedLayer(nn.Module):
    """Mixin for a layer whose `weight` is used through `mask`, a bool buffer of the weight's shape or None."""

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
