"""Making masked layers known to `torch.ao.quantization`, which looks layers up by their exact class."""

import copy
import itertools
import sys
from typing import Any

from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.conv.batch_norm import FastBatchNorm2d
from maskconv.conv.mask import apply_mask
from maskconv.surgery.classes import MASKED_CLASSES, own_conv_class, stock_class
from maskconv.surgery.convert import restore
from maskconv.utils.private import _ConvNd, qconfig_lookup, quantization_tables


def register_for_quantization() -> None:
    """Beside each of torch's entries for a stock class, add one for our classes. No stock entry changes."""
    ours: dict[type, list[type]] = {nn.BatchNorm2d: [FastBatchNorm2d]}
    for stock, masked in MASKED_CLASSES.items():
        ours[stock] = [masked, own_conv_class(masked)] if issubclass(stock, _ConvNd) else [masked]  # type: ignore[arg-type]
    static, dynamic, for_training, fusers = quantization_tables()
    for table, swap in ((static, _Swap), (dynamic, _Swap), (for_training, _SwapForTraining)):
        table |= {cls: swap(table[stock]) for stock in ours.keys() & table.keys() for cls in ours[stock]}
    for chain, fuser in list(fusers.items()):
        for classes in itertools.product(*([stock, *ours.get(stock, ())] for stock in chain)):
            fusers.setdefault(classes, _Fuser(fuser))
    MaskedLayer.qconfig = _SettingsOfStock()  # type: ignore[attr-defined]


class _SettingsOfStock:
    """The `qconfig` of a masked layer that has none: what was asked for its stock class, as in `{nn.Linear}`."""

    def __get__(self, layer: nn.Module | None, owner: type[nn.Module]) -> Any:
        if layer is None:
            return self
        settings, name = qconfig_lookup(sys._getframe(1))
        for key in (name, owner, stock_class(owner)):
            if key in settings:
                return settings[key]
        raise AttributeError("qconfig")


class _Swap:
    """Stands for one of torch's quantised classes, and builds it from the restored layer."""

    def __init__(self, quantised: Any) -> None:
        self.quantised = quantised

    def from_float(self, layer: nn.Module) -> nn.Module:
        return self.quantised.from_float(restore(copy.deepcopy(layer)))


class _SwapForTraining(_Swap):
    """Torch's layer takes over the parameters, and its weight passes the mask on the way to the fake quantiser."""

    def from_float(self, layer: Any) -> nn.Module:
        for name in ("own_conv", "gradient_rule", "weight_transform"):
            if getattr(layer, name) is not None:
                raise ValueError(f"prepare_qat would drop the {name} of {layer}. Call maskconv.restore(model) first.")
        stock = restore(copy.deepcopy(layer, {id(parameter): parameter for parameter in layer.parameters()}))
        trainable = self.quantised.from_float(stock)
        trainable.weight_fake_quant.register_buffer("mask", layer.mask, persistent=False)
        trainable.weight_fake_quant.register_forward_pre_hook(_mask_weight)
        return trainable


def _mask_weight(quantiser: Any, arguments: tuple[Tensor]) -> Tensor:
    return apply_mask(arguments[0], quantiser.mask)


class _Fuser:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __call__(self, is_qat: bool, *layers: nn.Module) -> nn.Module:
        if masked := [layer for layer in layers if isinstance(layer, MaskedLayer)]:
            raise ValueError(
                f"fuse_modules would drop the mask of {masked[0]}. Call maskconv.restore(model) first. "
                "To keep the masks in quantisation-aware training, call prepare_qat without fusing."
            )
        return self.stock(is_qat, *map(restore, layers))
