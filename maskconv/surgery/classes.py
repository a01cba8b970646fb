"""The masked class that stands in for each stock class, or for a subclass of one."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from maskconv import conv
from maskconv.conv import MaskedLayer
from maskconv.conv.guard import is_guarded
from maskconv.conv.mask import apply_mask
from maskconv.conv.own import OwnConvLayer
from maskconv.utils.private import is_eager

MASKED_CLASSES: dict[type[nn.Module], type[MaskedLayer]] = {
    nn.Conv1d: conv.MaskedConv1d,
    nn.Conv2d: conv.MaskedConv2d,
    nn.Conv3d: conv.MaskedConv3d,
    nn.ConvTranspose1d: conv.MaskedConvTranspose1d,
    nn.ConvTranspose2d: conv.MaskedConvTranspose2d,
    nn.ConvTranspose3d: conv.MaskedConvTranspose3d,
    nn.Linear: conv.MaskedLinear,
}
_STOCK_CLASSES: dict[type[nn.Module], type[nn.Module]] = {masked: stock for stock, masked in MASKED_CLASSES.items()}
_WITHOUT_OWN_CONV: dict[type[nn.Module], type[nn.Module]] = {}


def has_own_forward(cls: type[nn.Module]) -> bool:
    """Whether `cls` computes otherwise than the torch or maskconv layer that it derives from."""
    base = next((parent for parent in cls.__mro__ if parent in MASKED_CLASSES), None)
    return base is not None and any(
        getattr(cls, method, None) not in (getattr(base, method, None), getattr(MASKED_CLASSES[base], method, None))
        for method in ("forward", "_conv_forward")
    )


@functools.cache
def masked_class(stock: type[nn.Module]) -> type[MaskedLayer]:
    """For a subclass, a class that derives from both it and the masked layer, so that it keeps its behaviour."""
    if stock in MASKED_CLASSES:
        return MASKED_CLASSES[stock]

    def reduce(self: MaskedLayer, protocol: int) -> tuple[Any, ...]:
        # pickle finds classes by name, and this one has none in any module.
        return _new_masked_layer, (stock,), self.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": reduce, "__module__": __name__}
    if has_own_forward(stock):
        members["forward"] = _under_the_mask(stock.forward)
    base = next(MASKED_CLASSES[parent] for parent in stock.__mro__ if parent in MASKED_CLASSES)
    masked = type(f"Masked{stock.__name__}", (stock, base), members)
    _STOCK_CLASSES[masked] = stock
    return masked


def _under_the_mask(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass computes with `self.weight`, past the Function, so that has to be zero where it is pruned."""

    @functools.wraps(forward)
    def wrapper(self: MaskedLayer, *args: Any, **kwargs: Any) -> Any:
        table: dict[str, Any] = self._parameters if "weight" in self._parameters else vars(self)
        weight, mask = table.get("weight"), self.mask
        if weight is None or mask is None or (isinstance(weight, nn.Parameter) and not is_eager()):
            return forward(self, *args, **kwargs)
        if isinstance(weight, nn.Parameter) and (weight.is_inference() or is_guarded(weight, mask)):
            self._zero_pruned()
            return forward(self, *args, **kwargs)
        # A hook or `torch.func.functional_call` has put this tensor or this mask here, and it is not ours to change.
        table["weight"] = apply_mask(weight, mask)
        try:
            return forward(self, *args, **kwargs)
        finally:
            table["weight"] = weight

    return wrapper


@functools.cache
def own_conv_class(masked: type[MaskedLayer]) -> type[MaskedLayer]:
    """The masked convolution class `masked`, computing through the user's own convolution."""
    if issubclass(masked, OwnConvLayer):
        return masked

    def reduce(self: MaskedLayer, protocol: int) -> tuple[Any, ...]:
        return _new_own_conv_layer, (_STOCK_CLASSES.get(masked, masked),), self.__getstate__()

    name = f"Own{masked.__name__.removeprefix('Masked')}"
    own = type(name, (OwnConvLayer, masked), {"__reduce_ex__": reduce, "__module__": __name__})
    if masked in _STOCK_CLASSES:
        _STOCK_CLASSES[own] = _STOCK_CLASSES[masked]
    _WITHOUT_OWN_CONV[own] = masked
    return own


def can_bypass(cls: type[nn.Module]) -> bool:
    """Whether `cls` may compute without the method that applies a rule, a transform or the user's convolution."""
    return has_own_forward(_WITHOUT_OWN_CONV.get(cls, cls))


def stock_class(masked: type[nn.Module]) -> type[nn.Module] | None:
    """The inverse of `masked_class`; None for a masked layer that has no stock form."""
    return _STOCK_CLASSES.get(masked)


def _new_masked_layer(stock: type[nn.Module]) -> MaskedLayer:
    return object.__new__(masked_class(stock))  # type: ignore[arg-type]


def _new_own_conv_layer(cls: type[nn.Module]) -> MaskedLayer:
    return object.__new__(own_conv_class(cls if issubclass(cls, MaskedLayer) else masked_class(cls)))  # type: ignore[arg-type]
