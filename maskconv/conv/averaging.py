"""Keeping the masks of a weight-averaged copy equal to its model's."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from maskconv.conv.base import FOLLOWERS, MaskedLayer, masked_layers
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import Model
from maskconv.utils.private import write_count


def follow_masks(average: Model, model: nn.Module) -> Model:
    """Give `average` the masks of `model`, now and whenever they change, and return it.

    `average` is a copy of the converted model, or any module that holds one, such as an `AveragedModel` or timm's
    `ModelEmaV3`. Its weights are left alone. The link is not saved: make it again after loading.
    """
    for each in (average, model):
        check_module(each)
    layers = list(masked_layers(model).values())
    copies = [layer for layer in masked_layers(average).values() if layer not in layers]
    if not layers or [layer.weight.shape for layer in copies] != [layer.weight.shape for layer in layers]:
        raise ValueError(
            f"The average does not match the model: it has {len(copies)} masked layers of its own, and the model has "
            f"{len(layers)}. Convert the model first, then copy it."
        )
    for copy, layer in zip(copies, layers, strict=True):
        _follow(copy, layer)
    if isinstance(average, AveragedModel) and average.use_buffers:  # torch's averages cannot subtract bool tensors
        if average.multi_avg_fn is None:
            average.avg_fn = functools.partial(_average_one, average.avg_fn)
        else:
            average.multi_avg_fn = functools.partial(_average_many, average.multi_avg_fn)
    return average


def _follow(copy: MaskedLayer, layer: MaskedLayer) -> None:
    copy.set_mask(layer.mask)
    for each in layer._tied or (layer,):
        FOLLOWERS.setdefault(each, WeakSet()).add(copy)


def _average_one(function: Callable[..., Tensor] | None, average: Tensor, value: Tensor, count: Any) -> Tensor:
    return value if value.dtype == torch.bool else (function or get_swa_avg_fn())(average, value, count)


def _average_many(function: Callable[..., None], averages: list[Tensor], values: list[Tensor], count: Any) -> None:
    if values[0].dtype != torch.bool:  # they come grouped by dtype
        function(averages, values, count)
        return
    for average, value in zip(averages, values, strict=True):
        average.copy_(value)


@dataclass
class _Copy:
    """A deep copy of `origin`, with the state of its mask at the last look."""

    origin: "ref[MaskedLayer]"
    writes: tuple[int, int] | None = None
    is_behind: bool = False


_copies: "WeakKeyDictionary[MaskedLayer, _Copy]" = WeakKeyDictionary()


class CopyNotice:
    """An attribute by which a scheduled layer learns of its deep copies. It is itself neither copied nor pickled."""

    def __init__(self, layer: MaskedLayer) -> None:
        self.layer = ref(layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        if (copy := memo.get(id(self.layer()))) is not None:
            _copies[copy] = _Copy(self.layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def note_new_masks(layers: Collection[MaskedLayer]) -> None:
    """Call it when a schedule has changed the masks of `layers`."""
    for copy, record in list(_copies.items()):
        if copy in layers:  # it has a schedule of its own
            del _copies[copy]
        elif record.origin() in layers:
            record.writes, record.is_behind = _writes(copy), True


def link_averages() -> None:
    """Make the copies follow whose masks are being averaged, for which nobody has called `follow_masks`.

    An average of bool masks keeps each position that was ever live, so such a copy would stay dense in silence.
    It gives itself away by the first write into its mask after a change, which leaves it different from the model's.
    A snapshot is either not written to, or made equal, or given new tensors by `load_state_dict`.
    """
    for copy, record in list(_copies.items()):
        if not record.is_behind or (writes := _writes(copy)) == record.writes:
            continue
        record.is_behind = False
        mask = getattr(origin := record.origin(), "mask", None)
        if origin is None or mask is None or writes is None or record.writes is None or writes[0] != record.writes[0]:
            continue
        if not torch.equal(copy.get_buffer("mask"), mask.to(copy.weight.device)):
            _follow(copy, origin)
            del _copies[copy]


def _writes(layer: MaskedLayer) -> tuple[int, int] | None:
    mask = layer._buffers.get("mask")
    return None if mask is None or mask.is_inference() else (id(mask), write_count(mask))
