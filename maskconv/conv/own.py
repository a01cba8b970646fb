"""A masked layer that computes through the user's own function or layer class."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.conv.adapter import MASKS, SETTINGS, ConvClass, ConvFunction, as_written
from maskconv.conv.base import weight_for_autograd
from maskconv.conv.capture import between_graphs
from maskconv.conv.functional import autocast
from maskconv.conv.layers import _MaskedConvNd
from maskconv.conv.mask import apply_mask
from maskconv.conv.stored import stored_tensor, tensor_at
from maskconv.utils.calling import copy_model, kept_random_state
from maskconv.utils.examples import relative_difference
from maskconv.utils.text import name_of

OWN_ATTRIBUTES = ("own_conv", "own_state", "_delegate")
_lending = threading.RLock()


class OwnConvLayer(_MaskedConvNd):
    """Mixin for a layer that keeps its weight, bias and mask, and hands them to `own_conv` in each call.

    The child `own_state` exists if `own_conv` has tensors of its own, so that they train, move and are saved.
    """

    _delegate: "Delegate"

    @between_graphs
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, output_padding: Any = None) -> Tensor:
        if self.own_conv is None:  # switched off, as a rule or a transform can be
            return super()._conv_forward(input, weight, bias)
        delegate, mask, dims = self._delegate, self.mask, len(self.kernel_size)
        if self.gradient_rule is not None or self.weight_transform is not None:
            weight = weight_for_autograd(self, weight)
        elif "mask" not in delegate.takes:
            weight = apply_mask(weight, mask)
        batch = input if input.dim() == dims + 2 else input.unsqueeze(0)
        if _pads_first(self, delegate.takes):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            batch = F.pad(batch, self._reversed_padding_repeated_twice, mode=mode)
        output = delegate(self, batch, weight, bias if "bias" in delegate.takes else None, mask)
        if not isinstance(output, Tensor) or output.dim() != dims + 2 or output.shape[1] != self.out_channels:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"{name_of(self.own_conv)} must return a {dims + 2}D tensor with {self.out_channels} channels for a "
                f"weight of shape {tuple(weight.shape)}, not {found}. maskconv.audit shows where it goes wrong."
            )
        if self.gradient_rule is not None and mask is not None and "mask" in delegate.takes:
            output = output + self._path_to_pruned(batch, weight, mask).to(output.dtype)
        if bias is not None and "bias" not in delegate.takes:
            output = output + bias.to(output.dtype).view(-1, *[1] * dims)
        return output if input.dim() == dims + 2 else output.squeeze(0)

    def _path_to_pruned(self, input: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        """Zeros that bring the stock gradient of the pruned weights to a rule, such as RigL's."""
        zeros = apply_mask(weight - weight.detach(), ~mask)
        return getattr(F, f"conv{input.dim() - 2}d")(input.detach(), zeros, **_settings(self, self._delegate.takes))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, conv={name_of(self.own_conv)}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A stock checkpoint leaves `own_state` as it is."""
        prefix_of_state = f"{prefix}own_state."
        if "own_state" in self._modules and not any(key.startswith(prefix_of_state) for key in state_dict):
            state_dict.update(self.get_submodule("own_state").state_dict(prefix=prefix_of_state, keep_vars=True))
        super()._load_from_state_dict(state_dict, prefix, *args)


def own_attributes(layer: Any, conv: Any, adapter: ConvFunction | ConvClass) -> dict[str, Any]:
    """What makes the convolution `layer` an `OwnConvLayer`, by name. `layer` is not changed."""
    delegate: Delegate
    if isinstance(adapter, ConvFunction):
        delegate, state = _FunctionCall(adapter), conv if isinstance(conv, nn.Module) else None
    else:
        delegate = _LayerCall(adapter, layer)
        state = delegate.take_state()
    return {"own_conv": conv, "_delegate": delegate, "own_state": state}


def is_plain_convolution(layer: Any) -> bool:
    """Whether the layer, in evaluation mode, gives the same outputs without its own convolution, on random inputs."""
    if layer.own_conv is None or layer.weight.is_meta:
        return True
    trial, weight = copy_model(layer).eval(), layer.weight
    spans = [dilation * size for dilation, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    with kept_random_state(weight.device), torch.no_grad():
        input = 3 * weight.new_empty(2, layer.in_channels, *(2 * span + 2 for span in spans)).normal_()
        found = trial.forward(input.clone())
        trial.own_conv = None
        expected = trial.forward(input)
    # A GPU may round the factors of a float32 convolution to 10 bits.
    tolerance = max(1e-4 if weight.is_cpu else 5e-3, 8 * torch.finfo(weight.dtype).eps)
    return relative_difference([found], [expected]) <= tolerance


def _pads_first(layer: Any, takes: set[str]) -> bool:
    """Few convolutions take more than zeros by number, so for any other padding they get a padded input."""
    return isinstance(layer.padding, str) or layer.padding_mode != "zeros" or "padding" not in takes


def _settings(layer: Any, takes: set[str]) -> dict[str, Any]:
    settings = {name: as_written(getattr(layer, name)) for name in SETTINGS if name != "padding_mode"}
    return settings | {"padding": 0} if _pads_first(layer, takes) else settings


class _FunctionCall:
    def __init__(self, function: ConvFunction) -> None:
        self.function, self.takes = function, function.takes

    def __call__(self, owner: Any, input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Any:
        if mask is None and self.function.needs_mask:
            mask = torch.ones_like(weight, dtype=torch.bool)
        # Autocast would lower the output alone, and a hand-written backward would meet two dtypes.
        input, weight, bias = autocast(input, weight, bias)
        tensors = {"input": input, "weight": weight, "bias": bias, "mask": mask}
        return self.function(_settings(owner, self.takes) | tensors)


class _LayerCall:
    """The user's layer stays out of the model, where it would pass for one more convolution, and borrows tensors."""

    def __init__(self, cls: ConvClass, owner: Any) -> None:
        self.cls, self.takes = cls, cls.takes
        self.given: Tensor | None = None  # the mask that the layer has
        self.stamp: object = None
        self._build(owner, torch.ones_like(owner.weight, dtype=torch.bool))

    def _build(self, owner: Any, mask: Tensor) -> None:
        settings = _settings(owner, self.takes) | {"bias": owner.bias is not None, "padding_mode": "zeros"}
        with kept_random_state(mask.device):
            self.layer = self.cls.build(settings, mask)
        self.layer.to(mask.device, owner.weight.dtype)
        weight, bias = (stored_tensor(self.layer, name) for name in ("weight", "bias"))
        if weight is None or weight.shape != mask.shape:
            raise ValueError(f"{name_of(self.cls.constructor)} does not build a weight of shape {tuple(mask.shape)}.")
        tensors = dict((*self.layer.named_parameters(), *self.layer.named_buffers()))
        self.weights = [path for path, tensor in tensors.items() if tensor is weight]
        self.biases = [path for path, tensor in tensors.items() if tensor is bias]
        self.others = {
            path: path.replace(".", "_")
            for path, tensor in tensors.items()
            if tensor is not weight and tensor is not bias and path.rpartition(".")[2] not in MASKS
        }
        self._swap(dict.fromkeys(self.weights, owner.weight.detach()))  # frees its own

    def take_state(self) -> nn.Module | None:
        """A module that holds the layer's tensors other than its weight, bias and mask."""
        state = nn.Module()
        for path, name in self.others.items():
            tensor: Any = tensor_at(self.layer, path)
            (state.register_parameter if isinstance(tensor, nn.Parameter) else state.register_buffer)(name, tensor)
        return state if self.others else None

    def __call__(self, owner: Any, input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Any:
        with _lending:
            if "mask" in self.takes:
                self._follow_mask(owner, mask)
            if self.layer.training != owner.training:
                self.layer.train(owner.training)
            if bias is None and self.biases:  # a layer that always has one
                bias = weight.new_zeros(len(weight))
            with self._lent(owner, dict.fromkeys(self.weights, weight) | dict.fromkeys(self.biases, bias)):
                return self.layer(input)

    def _follow_mask(self, owner: Any, mask: Tensor | None) -> None:
        weight = owner.weight
        now = weight.dtype, weight.device, mask is None
        if now == self.stamp and (mask is None or (self.given is not None and mask.equal(self.given))):
            return
        with torch.inference_mode(False), torch.no_grad():
            given = torch.ones_like(weight, dtype=torch.bool) if mask is None else mask.clone()
            if self.cls.is_built_with_mask:
                self._build(owner, given)
            # It gets a copy of the weight, whose pruned values it may zero.
            with self._lent(owner, dict.fromkeys(self.weights, nn.Parameter(weight.clone()))):
                self.cls.give_mask(self.layer, given, weight.dtype)
        self.given, self.stamp = given, now

    @contextmanager
    def _lent(self, owner: Any, tensors: dict[str, Any]) -> Iterator[None]:
        state = {path: getattr(owner.own_state, name) for path, name in self.others.items()}
        before = self._swap(tensors | state)
        try:
            yield
        finally:
            for path, tensor in self._swap(before).items():
                if path in state and tensor is not state[path]:  # the layer has assigned a new one
                    setattr(owner.own_state, self.others[path], tensor)

    def _swap(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Put `tensors` into the layer, and return those that were there."""
        before = {}
        for path, tensor in tensors.items():
            parent, _, name = path.rpartition(".")
            module = self.layer.get_submodule(parent)
            table: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            before[path], table[name] = table[name], tensor
        return before

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LayerCall":
        """The layer may have kept a computed weight, which `deepcopy` alone refuses."""
        copy_model(self.layer, memo)
        twin = copy.copy(self)
        twin.__dict__ = copy.deepcopy(vars(self), memo)
        return twin


Delegate = _FunctionCall | _LayerCall
