"""Counting a model's weights and multiply-accumulates (MACs), dense and live."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskconv.conv import MaskedLayer
from maskconv.masks.channels.attention import split_attention
from maskconv.masks.channels.cutting import WeightLayer
from maskconv.surgery.classes import can_bypass
from maskconv.utils.calling import call, copy_model, tensors_in
from maskconv.utils.examples import Example, check_arguments, evaluating
from maskconv.utils.text import table


@dataclass(frozen=True)
class Counts:
    """MACs are for the whole example, so they grow with its batch size. Biases are not counted."""

    weights: int
    live_weights: int
    macs: int
    live_macs: int

    @property
    def sparsity(self) -> float:
        return 1 - self.live_weights / self.weights if self.weights else 0.0


@dataclass(frozen=True)
class LayerSummary(Counts):
    """`kernel` is how the layer computed the example. A layer that the example did not reach has no MACs.

    In a model from `fuse`, `fusion` says what a convolution is fused with, or why it is not.
    """

    name: str
    shape: tuple[int, ...]
    masked: bool
    calls: int
    kernel: str
    fusion: str = ""


@dataclass(frozen=True, repr=False)
class Summary(Counts):
    """The totals over all convolutions and linear layers, and each of them by name. It prints as a table."""

    layers: dict[str, LayerSummary]

    @property
    def masked(self) -> Counts:
        """The totals over the layers that have a mask."""
        return Counts(**_totals([layer for layer in self.layers.values() if layer.masked]))

    def __repr__(self) -> str:
        fusion = "fused with" if any(layer.fusion for layer in self.layers.values()) else ""
        header = ("layer", "shape", "weights", "live weights", "sparsity", "MACs", "live MACs", "kernel", fusion)
        rows = [
            (
                name or "(model)",
                "x".join(map(str, each.shape)),
                *_cells(each),
                each.kernel if each.calls else "-",
                each.fusion,
            )
            for name, each in self.layers.items()
        ]
        totals = [("total", "", *_cells(self), "", "")]
        if 0 < self.masked.weights < self.weights:
            totals.insert(0, ("masked layers", "", *_cells(self.masked), "", ""))
        columns = len(header) - (not fusion)
        return table([row[:columns] for row in (header, (), *rows, (), *totals)], "<<>>>>><<"[:columns])


def summary(model: nn.Module, example_input: Example) -> Summary:
    """Count the weights and MACs of each convolution and linear layer by running `example_input` through `model`.

    A weight is live if its mask keeps it or, in a layer without a mask, if it is not zero. It is also live if the
    layer's own `forward` makes it non-zero, as standardising does. Layers that share a weight make one row. The model
    runs in evaluation mode and is left as it was.
    """
    check_arguments(model, example_input)
    notes = {}
    if "unfused" in vars(model):
        notes, model = model.explain(example_input), vars(model)["unfused"]  # type: ignore[operator]
    if any(type(module) is nn.MultiheadAttention for module in model.modules()):  # which calls no layer
        originals = dict(model.named_modules())
        split_attention(model := copy_model(model))
        notes = {model.get_submodule(name): notes[module] for name, module in originals.items() if module in notes}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, WeightLayer)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no convolution or linear layer. Pass it before any scripting.")
    calls: Counter[nn.Module] = Counter()
    uses: Counter[nn.Module] = Counter()

    inputs: dict[WeightLayer, tuple[Any, Any]] = {}

    def record(layer: WeightLayer, args: Any, kwargs: Any, output: Any) -> None:
        calls[layer] += 1
        if can_bypass(type(layer)):
            inputs[layer] = args, kwargs
        uses[layer] += _uses_of_each_weight(layer, tensors_in((args, kwargs))[0], tensors_in(output)[0])

    with ExitStack() as hooks, evaluating(model):
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        call(model, example_input)
        hooks.close()
        computed = {layer: _weight_in_use(layer, *arguments) for layer, arguments in inputs.items()}
        # Still in evaluation mode, because reading a parametrized weight can update its state.
        sharing: dict[Tensor, list[str]] = {}
        for name, layer in layers.items():
            sharing.setdefault(layer.weight, []).append(name)
    rows = {
        names[0]: _summarise(
            names[0],
            layers[names[0]],
            weight,
            computed.get(layers[names[0]]),
            calls=sum(calls[layers[name]] for name in names),
            uses=sum(uses[layers[name]] for name in names),
        )
        for weight, names in sharing.items()
    }
    for name, row in rows.items():
        kernel, fusion = notes.get(layers[name], (None, ""))
        rows[name] = replace(row, kernel=kernel or row.kernel, fusion=fusion)
    return Summary(**_totals(rows.values()), layers=rows)


def _weight_in_use(layer: WeightLayer, args: Any, kwargs: Any) -> Tensor | None:
    """What a subclass's own `forward` hands to torch as its weight."""
    found: list[Tensor] = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.__name__.startswith(("conv", "linear")):
                found.extend(tensors_in((args, kwargs))[1:2])
            return function(*args, **(kwargs or {}))

    with Noting():
        layer.forward(*args, **kwargs)
    return next((each for each in found if each.shape == layer.weight.shape), None)


def _uses_of_each_weight(layer: WeightLayer, input: Tensor, output: Tensor) -> int:
    """Once for each position of the output, or of the input if the layer is transposed."""
    if isinstance(layer, nn.Linear):
        return output.shape[:-1].numel()
    return input.numel() // layer.in_channels if layer.transposed else output.numel() // layer.out_channels


def _summarise(
    name: str, layer: WeightLayer, weight: Tensor, computed: Tensor | None, calls: int, uses: int
) -> LayerSummary:
    mask = layer.mask if isinstance(layer, MaskedLayer) else None
    is_live = weight != 0 if mask is None else mask
    is_live = is_live if computed is None else is_live | (computed != 0)
    live = weight.numel() if weight.is_meta else int(is_live.count_nonzero())
    return LayerSummary(
        weights=weight.numel(),
        live_weights=live,
        macs=weight.numel() * uses,
        live_macs=live * uses,
        name=name,
        shape=tuple(weight.shape),
        masked=mask is not None,
        calls=calls,
        kernel=getattr(layer, "kernel_name", "dense"),
    )


def _totals(layers: Collection[Counts]) -> dict[str, Any]:
    return {count.name: sum(getattr(layer, count.name) for layer in layers) for count in fields(Counts)}


def _cells(counts: Counts) -> tuple[str, ...]:
    return (
        f"{counts.weights:,}",
        f"{counts.live_weights:,}",
        f"{counts.sparsity:.1%}",
        f"{counts.macs:,}",
        f"{counts.live_macs:,}",
    )
