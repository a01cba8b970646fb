"""Many forward passes of any model, taken together from one layer to the next.

Fitting layers in order needs each layer's input after the layers before it have changed. So each batch has a replay
that waits in front of the layer. Where that cannot deliver, the model runs again, which is right but slower.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from maskconv.compression.calls import Call, Intercepted, Operation
from maskconv.compression.samples import for_model, run
from maskconv.compression.tape import Replay, Tape
from maskconv.utils.calling import tensors_in
from maskconv.utils.private import tree_flatten


class Passes:
    """Ask for weights in the order of their calls. Between two requests, the model's tensors may change in place."""

    def __init__(self, model: nn.Module, inputs: list[Any]) -> None:
        self._model, self._inputs = model, inputs
        self._tapes: dict[Hashable, Tape] = {}
        self._replays: dict[int, Replay] = {}

    def tape(self, batch: int) -> Tape:
        if (form := _form(self._inputs[batch])) not in self._tapes:
            self._tapes[form] = Tape(self._model, self._inputs[batch])
        return self._tapes[form]

    def calls(self, batch: int, weight: Tensor) -> list[Call]:
        """Every call with `weight` in the pass of one batch."""
        if (waiting := self._replay(batch).up_to(weight)) is not None:
            return [waiting.as_call()]
        calls = []

        def collect(operation: Operation) -> Any:
            if operation.weight is weight:
                found = operation.as_call()
                calls.append(found._replace(input=found.input.clone()))
            return operation.run()

        run(self._model, self._inputs[batch], Intercepted(collect))
        return calls

    def shortcut(self, batch: int, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """What the output of the only call with `weight` is added to, and the factors of its channels in that sum."""
        return self._replay(batch).shortcut(weight)

    def outputs(self, batch: int, changed: Tensor) -> list[Tensor]:
        """The model's tensors, where nothing before the call with the weight `changed` has changed."""
        replay = self._replay(batch)
        outputs = None if replay.up_to(changed) is None else replay.outputs()
        return tensors_in(run(self._model, self._inputs[batch])) if outputs is None else outputs

    def _replay(self, batch: int) -> Replay:
        if batch not in self._replays:
            self._replays[batch] = Replay(self.tape(batch), for_model(self._inputs[batch], self._model))
        return self._replays[batch]


def _form(input: Any) -> Hashable:
    """Equal for inputs that differ only in the values of their tensors."""
    leaves, structure = tree_flatten(dict(input) if isinstance(input, Mapping) else input)
    forms = ((x.shape, x.dtype, x.is_contiguous()) if isinstance(x, Tensor) else id(x) for x in leaves)
    return str(structure), *forms
