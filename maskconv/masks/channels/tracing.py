"""Following channels through the operations of a model as it runs.

A tensor that has channels carries a `Label`, and `operations.py` says how each operation hands labels on. An operation
without a rule pins the channels that reach it, so what the trace leaves free is known to be safe.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from maskconv.masks.channels.cutting import WeightLayer, is_depthwise
from maskconv.masks.channels.graph import INEXACT, OUTPUT, Graph, Reading, Slot, components
from maskconv.masks.channels.operations import CASTS, Label, Operation, Unfollowed, rule_for
from maskconv.masks.patterns import filter_shape
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.examples import evaluating, map_floats
from maskconv.utils.private import _NormBase

UNKNOWN = 0
"""The number of all channels that no layer writes."""
_FOREIGN = "its channels meet the model's input or another tensor that cannot be cut"
DeadFilters = Callable[[str, WeightLayer], Tensor | bool]


def trace(model: nn.Module, example: Any, dead_filters: DeadFilters, exact: bool = True) -> Graph:
    """Run `model` in evaluation mode and then, if it takes `example` there, in training mode. Give it a copy.

    Args:
        dead_filters: Which filters of a layer count as zero, for the `readings` of the graph.
        exact: Whether a channel must stay if others are computed from it, as under a layer norm.
    """
    tracer, modes = Tracer(model, dead_filters, exact), [False]
    tracer.run(example, training=False)
    with suppress(Exception):  # a detector wants targets in training mode
        tracer.run(example, training=True)
        modes.append(True)
    return tracer.graph(modes)


class Tracer(TorchFunctionMode):
    """Holds the labels, and notes what the rules find out."""

    def __init__(self, model: nn.Module, dead_filters: DeadFilters, exact: bool) -> None:
        super().__init__()
        self.model, self.dead_filters, self.exact = model, dead_filters, exact
        self.modules = dict(model.named_modules())
        self.depthwise = {name for name, module in self.modules.items() if is_depthwise(module)}
        self.grouped_norms = {name for name, module in self.modules.items() if _is_grouped_norm(module)}
        self.balances: list[Tensor] = []
        self.training = False
        self._labels, self._names = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        # Only what a state_dict stores, and under one module, can be cut and loaded again.
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
        held = [
            (f"{prefix}.{name}".lstrip("."), tensor)
            for prefix, module in self.modules.items()
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        ]
        holders = Counter(id(tensor) for _, tensor in held)
        self._names.update((tensor, name) for name, tensor in held if id(tensor) in stored and holders[id(tensor)] == 1)
        self._size, self._layer_calls = UNKNOWN + 1, 0
        self._slots: dict[Slot, Tensor] = {}
        self._joins: list[tuple[Tensor, Tensor]] = []
        self._pins: list[tuple[Tensor, str, int]] = []
        self._misused: dict[str, str] = {}
        self._readings: dict[str, Reading] = {}
        self._running, self._called = [""], set[str]()

    def run(self, example: Any, training: bool) -> None:
        self.training, self._running, first = training, [""], len(self._pins)
        with evaluating(self.model), self._watching_modules():
            for module in self.modules.values():
                module.training = training and not isinstance(module, _NormBase)  # which would refuse a batch of one
            example = map_floats(torch.clone, example)
            with self:
                output = call(self.model, example)
        # What stops the trace behind the last layer is the decoding of the outputs.
        self._pins[first:] = [
            (ids, OUTPUT if calls == self._layer_calls else why, calls) for ids, why, calls in self._pins[first:]
        ]
        for tensor in tensors_in(output):
            self._give_up(tensor, OUTPUT)

    @contextmanager
    def _watching_modules(self) -> Iterator[None]:
        def enter(name: str, *_: Any) -> None:
            self._running.append(name)
            self._called.add(name)

        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as hooks:
            for name, module in self.modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs or {})
        known = [x for x in tensors_in((args, kwargs)) if x in self._labels or x in self._names]
        self.meet(known)
        operation.result = func(*args, **operation.kwargs)
        if known:
            self._follow(operation, known)
        return operation.result

    def _follow(self, operation: Operation, known: list[Tensor]) -> None:
        results = tensors_in(operation.result)
        if operation.name in CASTS and results and (name := self.name_of(operation.input)):
            self._names[results[0]] = name
            return
        try:
            labels = rule_for(operation)(self, operation)
        except (Unfollowed, TypeError, AttributeError) as error:  # or arguments in a form that the rule does not know
            labels = []
            cause = (
                isinstance(error, Unfollowed) and str(error)
            ) or f"its channels cannot be followed through {operation.name}"
            for tensor in known:
                self._give_up(tensor, f"{cause} in {self.place}")
        for index, result in enumerate(results):
            self._labels.pop(result, None)
            if index < len(labels) and (label := labels[index]) is not None and len(label.ids) > 1:
                self._labels[result] = label

    def _give_up(self, tensor: Tensor, reason: str) -> None:
        if (label := self.label(tensor)) is not None:
            self.pin(label.ids, reason)
        self.misuse(tensor, reason)

    @property
    def running(self) -> str:
        """The name of the innermost module that is running."""
        return self._running[-1]

    @property
    def place(self) -> str:
        return repr(self.running) if self.running else "the model's forward"

    def name_of(self, tensor: Any) -> str | None:
        """The key of a parameter or buffer that can be cut."""
        return self._names.get(tensor) if isinstance(tensor, Tensor) else None

    def layer_of(self, tensor: Any) -> str | None:
        """The name of the layer whose weight or bias this is."""
        owner, _, attribute = (self.name_of(tensor) or "").rpartition(".")
        return owner if attribute in ("weight", "bias") and isinstance(self.modules[owner], WeightLayer) else None

    def is_own_weight(self, tensor: Tensor) -> bool:
        """Whether the layer that is running has a stored weight of this shape, and this one has its filters."""
        stored = getattr(self.modules[self.running], "weight", None)
        if self.layer_of(stored) != self.running or stored is None or stored.shape != tensor.shape:
            return False
        return tensor in self._labels or len(tensor) == 1

    def written_by(self, name: str) -> Tensor:
        slot = Slot(name, "carries" if name in self.depthwise else "writes")
        return self.slot(slot, filter_shape(self.modules[name])[0])

    def label(self, tensor: Tensor, axis: int | None = None) -> Label | None:
        """A stored tensor has channels on `axis`, or else on its only axis that is longer than 1."""
        if tensor in self._labels or (name := self.name_of(tensor)) is None:
            return self._labels.get(tensor)
        if self.layer_of(tensor) == self.running and not getattr(self.modules[self.running], "transposed", False):
            ids = self.written_by(self.running)
            return Label(-tensor.dim(), ids, torch.zeros_like(ids, dtype=torch.bool)) if len(ids) > 1 else None
        long = [index - tensor.dim() for index, length in enumerate(tensor.shape) if length > 1]
        axis = long[0] if len(long) == 1 else axis
        if axis not in long or self.layer_of(tensor) is not None:
            self.misuse(tensor, f"{name!r} is put to another use in {self.place}")
            return None
        ids = self.slot(Slot(name, "holds", axis), tensor.shape[axis])
        return Label(axis, ids, torch.full(ids.shape, len(long) == 1))

    def misuse(self, tensor: Tensor, reason: str) -> None:
        """Keep a stored tensor whole, and with a weight or bias its layer."""
        if (name := self.name_of(tensor)) is not None:
            self._misused.setdefault(name if (layer := self.layer_of(tensor)) is None else layer, reason)

    def slot(self, slot: Slot, length: int) -> Tensor:
        if slot not in self._slots:
            self._slots[slot] = torch.arange(self._size, self._size + length)
            self._size += length
        return self._slots[slot]

    def meet(self, tensors: list[Tensor]) -> None:
        """Called before each operation."""

    def join(self, ids: Tensor, others: Tensor | None) -> None:
        """Couple channels one to one. None stands for a tensor without a label."""
        if others is None:
            self.hold(ids, f"{_FOREIGN} in {self.place}")
        elif (differs := ids != others).any():
            self._joins.append((ids.expand_as(differs)[differs], others.expand_as(differs)[differs]))

    def pin(self, ids: Tensor, reason: str) -> None:
        """Keep channels because of where they go."""
        self._pins.append((ids, reason, self._layer_calls))

    def hold(self, ids: Tensor, reason: str) -> None:
        """The same, for a reason that a cut can bring about as well, since a single channel has no label."""
        self._pins.append((ids, reason, self._layer_calls))

    def mix(self, ids: Tensor) -> None:
        """Note that other values are computed from these channels. Outputs in training mode may change."""
        if self.exact and not self.training:
            self.pin(ids, f"its channels are mixed with others in {self.place}, so removing them needs {INEXACT}")

    def read(self, name: str, reading: Reading) -> None:
        self._layer_calls += 1
        if self.training:
            return
        if (earlier := self._readings.get(name)) is not None:
            same = earlier.values.isclose(reading.values, rtol=1e-6, atol=0)
            constant = earlier.constant & reading.constant & (earlier.ids == reading.ids)
            absorbs = earlier.absorbs and reading.absorbs
            reading = Reading(reading.ids, constant, reading.values.where(same, torch.nan), absorbs)
        self._readings[name] = reading

    def graph(self, modes: list[bool]) -> Graph:
        roots = components(self._size, self._joins)
        slots = {slot: roots[ids] for slot, ids in self._slots.items()}
        graph = Graph(
            self._size, slots, [roots[rows] for rows in self.balances], self._readings, modes, self._called, self.exact
        )
        for ids, reason, _ in sorted(self._pins, key=lambda pin: pin[1] != OUTPUT):
            graph.pin(roots[ids], reason)
        graph.pin(torch.tensor([UNKNOWN]), _FOREIGN)
        for slot, ids in slots.items():
            if slot.name in self._misused:
                graph.pin(ids, self._misused[slot.name])
        graph.pin((~graph.among(graph.ids_of("reads").values())).nonzero().flatten(), "no layer reads its channels")
        return graph


def _is_grouped_norm(module: nn.Module) -> bool:
    """Without a weight, a stored model would not tell how many groups are left."""
    return isinstance(module, nn.GroupNorm) and module.affine and module.num_groups > 1
