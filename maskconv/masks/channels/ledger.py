"""What is known about a model's channels while it runs. `tracing.py` runs it, and `operations.py` has the rules."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from maskconv.masks.channels.cutting import WeightLayer, is_depthwise
from maskconv.masks.channels.graph import INEXACT, OUTPUT, Graph, Reading, Slot, components
from maskconv.masks.patterns import filter_shape
from maskconv.utils.calling import tensors_in
from maskconv.utils.private import _NormBase

UNKNOWN = 0
"""The number of all channels that no layer writes."""
_FOREIGN = "its channels meet the model's input or another tensor that cannot be cut"
DeadFilters = Callable[[str, WeightLayer], Tensor | bool]


class Label(NamedTuple):
    """The channels of a tensor."""

    axis: int  # counted from the end, as broadcasting does
    ids: Tensor
    constant: Tensor  # whether a channel comes from dead filters alone, and is the same at every position

    def varying(self, varies: bool = True) -> "Label":
        return self._replace(constant=self.constant & (not varies))

    def take(self, positions: Tensor, axis: int) -> "Label":
        return Label(axis, self.ids[positions], self.constant[positions])


class Ledger:
    """Holds the labels, and notes what the rules find out."""

    def __init__(self, model: nn.Module, dead_filters: DeadFilters, exact: bool) -> None:
        self.model, self.dead_filters, self.exact = model, dead_filters, exact
        self.modules = dict(model.named_modules())
        self.depthwise = {name for name, module in self.modules.items() if is_depthwise(module)}
        self.grouped_norms = {name for name, module in self.modules.items() if _is_grouped_norm(module)}
        self.balances: list[Tensor] = []
        self.training = False
        self.labels, self.names = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        # Only what a state_dict stores, and under one module, can be cut and loaded again.
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
        held = [
            (f"{prefix}.{name}".lstrip("."), tensor)
            for prefix, module in self.modules.items()
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        ]
        holders = Counter(id(tensor) for _, tensor in held)
        self.names.update((tensor, name) for name, tensor in held if id(tensor) in stored and holders[id(tensor)] == 1)
        self._size, self._layer_calls, self._first_pin = UNKNOWN + 1, 0, 0
        self._slots: dict[Slot, Tensor] = {}
        self._joins: list[tuple[Tensor, Tensor]] = []
        self._pins: list[tuple[Tensor, str, int]] = []
        self._misused: dict[str, str] = {}
        self._readings: dict[str, Reading] = {}
        self._mixtures = WeakTensorKeyDictionary()
        self._stack = [""]  # the modules that are running
        self._at_hand: dict[str, dict[int, Tensor]] = {}  # for each module that ran, the channels that its code held
        self._used = set[str]()  # the modules whose own tensors were met

    def start(self, training: bool) -> None:
        self.training, self._stack, self._first_pin = training, [""], len(self._pins)

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stack.append(name)
        self._note(tensors_in((args, kwargs)), self._stack[-2:])

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._note(tensors_in(output), self._stack[-2:])
        self._stack.pop()

    def _note(self, tensors: list[Tensor], modules: list[str]) -> None:
        found = {id(label.ids): label.ids for x in tensors if (label := self.labels.get(x)) is not None}
        for name in modules:
            self._at_hand.setdefault(name, {}).update(found)

    def finish(self, outputs: list[Tensor]) -> None:
        self.meet(outputs)
        # What stops the trace behind the last layer is the decoding of the outputs.
        self._pins[self._first_pin :] = [
            (ids, OUTPUT if calls == self._layer_calls else why, calls)
            for ids, why, calls in self._pins[self._first_pin :]
        ]
        for tensor in outputs:
            self.give_up(tensor, OUTPUT)

    def give_up(self, tensor: Tensor, reason: str) -> None:
        if (label := self.label(tensor)) is not None:
            self.pin(label.ids, reason)
        self.misuse(tensor, reason)

    @property
    def running(self) -> str:
        """The name of the innermost module that is running."""
        return self._stack[-1]

    @property
    def place(self) -> str:
        return repr(self.running) if self.running else "the model's forward"

    def name_of(self, tensor: Any) -> str | None:
        """The key of a parameter or buffer that can be cut."""
        return self.names.get(tensor) if isinstance(tensor, Tensor) else None

    def layer_of(self, tensor: Any) -> str | None:
        """The name of the layer whose weight or bias this is."""
        owner, _, attribute = (self.name_of(tensor) or "").rpartition(".")
        return owner if attribute in ("weight", "bias") and isinstance(self.modules[owner], WeightLayer) else None

    def is_own_weight(self, tensor: Tensor) -> bool:
        """Whether the layer that is running has a stored weight of this shape, and this one has its filters."""
        stored = getattr(self.modules[self.running], "weight", None)
        if self.layer_of(stored) != self.running or stored is None or stored.shape != tensor.shape:
            return False
        return tensor in self.labels or len(tensor) == 1

    def written_by(self, name: str) -> Tensor:
        slot = Slot(name, "carries" if name in self.depthwise else "writes")
        return self.slot(slot, filter_shape(self.modules[name])[0])

    def label(self, tensor: Tensor, axis: int | None = None) -> Label | None:
        """A stored tensor has channels on `axis`, or else on its only axis that is longer than 1."""
        if tensor in self.labels or (name := self.name_of(tensor)) is None:
            return self.labels.get(tensor)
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
        self._note(tensors, [self.running])
        for tensor in tensors:
            if (name := self.names.get(tensor)) is not None:
                self._used.add(name.rpartition(".")[0])
            if (mixture := self._mixtures.get(tensor)) is not None:
                self.pin(*mixture)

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

    def mix(self, ids: Tensor, into: Any) -> None:
        """Keep channels from which the tensors `into` are computed, once those are used.

        Outputs in training mode may change.
        """
        if self.exact and not self.training:
            reason = f"its channels are mixed with others in {self.place}, so removing them needs {INEXACT}"
            self._mixtures.update((tensor, (ids, reason)) for tensor in tensors_in(into))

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

    def graph(self, runs: list[tuple[Any, bool]]) -> Graph:
        roots = components(self._size, self._joins)
        slots = {slot: roots[ids] for slot, ids in self._slots.items()}
        graph = Graph(self._size, slots, [roots[rows] for rows in self.balances], self._readings, runs, self.exact)
        for ids, reason, _ in sorted(self._pins, key=lambda pin: pin[1] != OUTPUT):
            graph.pin(roots[ids], reason)
        graph.pin(torch.tensor([UNKNOWN]), _FOREIGN)
        for slot, ids in slots.items():
            if slot.name in self._misused:
                graph.pin(ids, self._misused[slot.name])
        for caller, name in self._unreached().items():
            reason = (
                f"its channels may reach {name!r}, which never ran. "
                "Add an input that reaches it to other_inputs, or delete it from the model"
            )
            for ids in self._at_hand[caller].values():
                graph.pin(roots[ids], reason)
        graph.pin((~graph.among(graph.ids_of("reads").values())).nonzero().flatten(), "no layer reads its channels")
        return graph

    def _unreached(self) -> dict[str, str]:
        """The modules that ran, but left out a layer below them, with that layer. Another input may take that path."""
        found: dict[str, str] = {}
        for name, module in self.modules.items():
            has_channels = isinstance(module, _NormBase) or any(True for _ in module.parameters(recurse=False))
            if has_channels and name not in self._used and name not in self._at_hand:
                caller = name
                while caller not in self._at_hand:
                    caller = caller.rpartition(".")[0]
                found.setdefault(caller, name)
        return found


def _is_grouped_norm(module: nn.Module) -> bool:
    """Without a weight, a stored model would not tell how many groups are left."""
    return isinstance(module, nn.GroupNorm) and module.affine and module.num_groups > 1
