"""One forward pass written down as its torch calls, so that it can run on other inputs and stop between two layers.

Whatever the model's Python learns from a tensor, such as a shape or a truth value, is written down too. A replay that
gets another answer gives up, as the model might have taken another way. So a replay is exact or absent.
"""

import copy
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskconv.compression.calls import Intercepted, Operation
from maskconv.compression.samples import for_model, run
from maskconv.utils.calling import call, kept_random_state, tensors_in
from maskconv.utils.private import tree_flatten, tree_leaves, tree_unflatten, write_count

_COMPARABLE = type(None), int, float, str, torch.Size, torch.dtype, torch.device, torch.layout
_SUMS = torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__


class _Number(int):
    """Stands for a tensor that the pass is given or computes."""


class _Constant:
    """A tensor from elsewhere. If it is gone or changed after the pass, it was part of it, as TorchScript's are."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._writes = weakref.ref(tensor), _writes(tensor)

    def holds(self) -> bool:
        return (tensor := self.tensor()) is not None and _writes(tensor) == self._writes


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


@dataclass
class _Step:
    function: Any
    arguments: list[Any]
    structure: Any
    results: list[Any]
    last_uses: list[int] = field(default_factory=list)

    def can_be_replayed(self) -> bool:
        bounds = [(each.start, each.stop, each.step) for each in self.arguments if isinstance(each, slice)]
        return (
            all(each.holds() for each in self.arguments if isinstance(each, _Constant))
            and all(isinstance(each, _COMPARABLE) for each in self.results)
            and not tensors_in(bounds)
        )


class Tape:
    """The steps of `model` on inputs of the form of `input`, as far as they can be replayed.

    Attributes:
        turns: The step of each weight that is used once, by its `id`.
        held: The bytes that a replay holds in front of each of those.
        outputs: The numbers of the model's tensors, or None if the steps end before them.
    """

    def __init__(self, model: nn.Module, input: Any) -> None:
        self.steps: list[_Step] = []
        self._numbers, self._bytes = WeakIdKeyDictionary(), list[int]()
        self._turns: dict[int, list[int]] = defaultdict(list)
        with kept_random_state(*{parameter.device for parameter in model.parameters()}):
            outputs, values = self._record(model, input)
            # A second pass shows whether the model draws random numbers, and drops what the first left on the modules.
            repeats = agree(values, tensors_in(run(model, input)))
        length = next((i for i, step in enumerate(self.steps) if not step.can_be_replayed()), len(self.steps))
        self.outputs = outputs if repeats and length == len(self.steps) and None not in outputs else None
        del self.steps[length * repeats :]
        self._readers: dict[int, list[_Step]] = defaultdict(list)
        for step in self.steps:
            step.arguments = [each.tensor() if isinstance(each, _Constant) else each for each in step.arguments]
            for number in (each for each in step.arguments if isinstance(each, _Number)):
                self._readers[number].append(step)
        self.turns = {key: turn for key, (turn, *more) in self._turns.items() if not more and turn < len(self.steps)}
        held = self._plan_memory(len(tensors_in(input)))
        self.held = {key: held[turn] for key, turn in self.turns.items()}

    def shortcut(self, weight: Tensor) -> tuple[int, Tensor] | None:
        """The number of the tensor that the output of the call with `weight` is added to, and that output's factors.

        None unless the sum alone reads the output, directly or through a batch norm.
        """
        step, factors = self.steps[self.turns[id(weight)]], weight.new_ones(1)
        reader = self._only_reader(step)
        if reader is not None and reader.function is F.batch_norm:
            (_, _, variance), norm = tree_unflatten(reader.arguments, reader.structure)
            if norm["training"] or any(isinstance(x, _Number) for x in reader.arguments[1:]):
                return None
            factors = (variance + norm["eps"]).rsqrt() * (1 if norm["weight"] is None else norm["weight"])
            step, reader = reader, self._only_reader(reader)
        if reader is None or reader.function not in _SUMS or list(map(type, reader.arguments)) != [_Number] * 2:
            return None
        return reader.arguments[reader.arguments[0] == step.results[0]], factors

    def _only_reader(self, writer: _Step) -> _Step | None:
        """Steps that give no tensor, as they only ask for a shape, do not count."""
        readers = [step for step in self._readers[writer.results[0]] if _Number in map(type, step.results)]
        return readers[0] if len(readers) == 1 and writer.results[0] not in (self.outputs or ()) else None

    def _record(self, model: nn.Module, input: Any) -> tuple[list[Any], list[Tensor]]:
        input = for_model(input, model)
        for tensor in tensors_in(input):
            self._number(tensor)
        with Intercepted(self._write):
            outputs = tensors_in(call(model, input))
        return [self._numbers.get(output) for output in outputs], [output.clone() for output in outputs]

    def _write(self, operation: Operation) -> Any:
        leaves, structure = tree_flatten((operation.args, operation.kwargs))
        arguments = [self._numbers.get(x, _Constant(x)) if isinstance(x, Tensor) else x for x in leaves]
        if (weight := operation.weight) is not None:
            self._turns[id(weight)].append(len(self.steps))
        result = operation.run()
        results = [self._number(x) if isinstance(x, Tensor) else x for x in tree_leaves(result)]
        self.steps.append(_Step(operation.function, arguments, structure, results))
        return result

    def _number(self, tensor: Tensor) -> _Number:
        self._numbers[tensor] = number = _Number(len(self._bytes))
        self._bytes.append(tensor.numel() * tensor.element_size())
        return number

    def _plan_memory(self, inputs: int) -> list[int]:
        """Let each tensor go after its last use, and return the bytes in front of each step."""
        last = {x: step for step in self.steps for x in (*step.arguments, *step.results) if isinstance(x, _Number)}
        for number in last.keys() - set(self.outputs or ()):
            last[number].last_uses.append(number)
        held = [sum(self._bytes[:inputs])]
        for step in self.steps:
            made = sum(self._bytes[x] for x in step.results if isinstance(x, _Number))
            held.append(held[-1] + made - sum(self._bytes[x] for x in step.last_uses))
        return held


class Replay:
    """A tape on one input, which it may change. It only goes forward, and sees what was written into the weights."""

    def __init__(self, tape: Tape, input: Any) -> None:
        self.tape, self._done = tape, 0
        self._values: dict[int, Tensor] = dict(enumerate(tensors_in(input)))

    def up_to(self, weight: Tensor) -> Operation | None:
        """Stop in front of the only call with `weight`, and return it. None if the replay cannot."""
        turn = self.tape.turns.get(id(weight))
        return self._operation() if turn is not None and self._reach(turn) else None

    def shortcut(self, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """`Tape.shortcut` with the tensor in place of its number, if that exists in front of the call with `weight`."""
        found = None if self.up_to(weight) is None else self.tape.shortcut(weight)
        return (self._values[found[0]], found[1]) if found is not None and found[0] in self._values else None

    def outputs(self) -> list[Tensor] | None:
        """The model's tensors, by a copy that runs to the end. None if the replay cannot."""
        if self.tape.outputs is None:
            return None
        rest = copy.copy(self)
        rest._values = copy.deepcopy(self._values)  # which keeps views on one storage
        return [rest._values[number] for number in self.tape.outputs] if rest._reach(len(self.tape.steps)) else None

    def _reach(self, turn: int) -> bool:
        with torch.no_grad():  # a step may switch gradients on
            while self._done < turn:
                if not self._take_step():
                    self._done, self._values = len(self.tape.steps) + 1, {}
                self._done += 1
        return self._done == turn

    def _take_step(self) -> bool:
        step = self.tape.steps[self._done]
        try:
            results = tree_leaves(self._operation().run())
        except Exception:  # as without the model's own autocast. A true error comes again when the model runs.
            return False
        if len(results) != len(step.results):
            return False
        for expected, found in zip(step.results, results, strict=True):
            if isinstance(expected, _Number):
                self._values[expected] = found
            elif expected != found:
                return False
        for number in step.last_uses:
            del self._values[number]
        return True

    def _operation(self) -> Operation:
        step = self.tape.steps[self._done]
        leaves = [self._values[x] if isinstance(x, _Number) else x for x in step.arguments]
        return Operation(step.function, *tree_unflatten(leaves, step.structure))


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Up to the rounding by which two runs on a GPU differ."""
    return [x.shape for x in first] == [x.shape for x in second] and all(
        (x.float() - y.float()).norm() <= 1e-3 * x.float().norm() for x, y in zip(first, second, strict=True)
    )
