"""Choosing a kernel for a call, and keeping its plan for as long as the mask stays as it is.

Plans hang on the mask tensor by a weak reference. So the functional forms have them too, and they are in no
`state_dict`, pickle or copy.
"""

import functools
import weakref
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels import compact, costs, dense, sparse
from maskconv.kernels.geometry import Geometry, Shape
from maskconv.kernels.interface import Call, Kernel, Plan
from maskconv.utils.private import is_eager

REGISTRY: dict[str, Kernel] = {"dense": dense.KERNEL, "compact": compact.KERNEL, "sparse": sparse.KERNEL}

_REMEMBERED_CALLS = 32  # for each mask; images of ever new sizes must not fill the memory


class _Plans:
    """The plans for one state of one mask."""

    def __init__(self, mask: Tensor, on_host: Tensor) -> None:
        key, registry = id(mask), _plans
        self.mask = weakref.ref(mask, lambda _: registry.pop(key, None))
        host = on_host.numpy()
        self._bytes = bytearray(host.ravel("K"))
        self._layout = mask.device, on_host.shape, on_host.stride()
        # The same bytes as an array, unless the mask has gaps or is broadcast.
        whole = torch.empty_like(on_host, device="meta").stride() == on_host.stride()
        self._values = np.ndarray(host.shape, bool, self._bytes, 0, host.strides) if whole else host.copy()
        self._by_call: OrderedDict[tuple[object, ...], Plan | None] = OrderedDict()
        self._kept: dict[tuple[object, ...], object] = {}
        self.last_kernel = "dense"

    def describes(self, mask: Tensor, on_host: Tensor) -> bool:
        layout = mask.device, on_host.shape, on_host.stride()
        return self._layout == layout and self._bytes == on_host.numpy().ravel("K").data

    def get(self, input: Tensor, weight: Tensor, geometry: Geometry, kernel: str, learns: bool) -> Plan | None:
        key = input.shape, input.stride(), input.dtype, weight.shape, geometry, kernel, learns, torch.get_num_threads()
        if key not in self._by_call:
            call = Call(input, np.broadcast_to(self._values, weight.shape), geometry, self._kept, learns)
            with torch.inference_mode(False):
                self._by_call[key] = _choose(call, kernel)
            if len(self._by_call) > _REMEMBERED_CALLS:
                self._by_call.popitem(last=False)
        return self._by_call[key]


def _choose(call: Call, name: str) -> Plan | None:
    able = {each: kernel for each, kernel in REGISTRY.items() if kernel.supports(call.input)}
    if name == "auto":
        name = min(able, key=lambda each: able[each].cost(call))
    return able[name].plan(call) if name in able else None


_plans: dict[int, _Plans] = {}  # by the mask's id, which is ten times as quick to look up as a weak key


def check_kernel(kernel: str) -> str:
    if kernel not in ("auto", *REGISTRY):
        raise ValueError(f"Unknown kernel {kernel!r}. Use one of auto, {', '.join(REGISTRY)}.")
    return kernel


def plan(
    input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, geometry: Geometry, kernel: str
) -> Plan | None:
    """The plan for this call, or None for the dense kernel. `mask` is bool and broadcasts to the weight."""
    plans, chosen = _plans.get(id(mask)), None
    learns = weight.requires_grad and torch.is_grad_enabled()
    # A write through `.data` leaves no trace, so each call compares the mask with its plan's. That is quick on a CPU,
    # but would wait for a GPU, where "auto" is therefore dense.
    is_dense = kernel == "dense" or (kernel == "auto" and (not input.is_cpu or costs.is_small(input, weight, learns)))
    if not is_dense and _may_skip_work(input, weight, bias, mask) and _is_valid(input, weight, bias, geometry):
        on_host = mask.cpu()
        if plans is None or not plans.describes(mask, on_host):
            plans = _plans[id(mask)] = _Plans(mask, on_host)
        chosen = plans.get(input, weight, geometry, kernel, learns)
    if plans is not None:
        plans.last_kernel = "dense" if chosen is None else chosen.name
    return chosen


def last_kernel(mask: Tensor | None) -> str:
    """The kernel that was last chosen for `mask`."""
    plans = None if mask is None else _plans.get(id(mask))
    return "dense" if plans is None else plans.last_kernel


def _may_skip_work(input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> bool:
    return (
        is_eager(input, weight, bias, mask)
        and input.is_floating_point()
        and input.numel() > 0
        and 0 < weight.numel() < 2**31
        and input.device == weight.device == mask.device
        and not (input.is_cuda and torch.cuda.is_current_stream_capturing())  # reading the mask would break that
    )


def _is_valid(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> bool:
    """Any other call is left to the dense kernel, which raises the stock error."""
    channels = _output_channels(geometry, input.shape, weight.shape)
    bias_fits = bias is None or (bias.dtype, bias.device, bias.shape) == (input.dtype, input.device, (channels,))
    return channels is not None and bias_fits


@functools.lru_cache(maxsize=1024)
def _output_channels(geometry: Geometry, input_shape: Shape, weight_shape: Shape) -> int | None:
    return geometry.output_shape(input_shape, weight_shape)[1] if geometry.fits(input_shape, weight_shape) else None
