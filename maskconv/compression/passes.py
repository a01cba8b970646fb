"""Many forward passes of any model, taken together from one layer to the next.

Fitting layers in order needs each layer's input after the layers before it have changed. Running the model again for
each would take time quadratic in its depth, and a traced graph would exclude many models. So each pass has a thread as
its coroutine, which a hook holds in front of the wanted layer. Only one thread runs at a time.
"""

import ctypes
import platform
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import for_model
from maskconv.utils.calling import call, tensors_in


class _Abandoned(BaseException):
    """Unwinds a pass whose rest nobody needs."""


class _Pass(threading.Thread):
    def __init__(self, model: nn.Module, input: Any) -> None:
        super().__init__(daemon=True)
        self._model, self._input = model, input
        self._orders: SimpleQueue[nn.Module | None] = SimpleQueue()
        self._answers: SimpleQueue[Tensor | BaseException | None] = SimpleQueue()
        self._wanted: nn.Module | None = None
        self._ended = False
        self.start()

    def advance(self, layer: nn.Module) -> Tensor | None:
        """Run up to `layer` and return its input, or None if the pass ends without reaching it."""
        if self._ended:
            return None
        self._orders.put(layer)
        answer = self._answers.get()
        self._ended = not isinstance(answer, Tensor)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        self._orders.put(None)
        self.join()

    def run(self) -> None:
        try:
            with suppress(_Abandoned), torch.no_grad():
                self._await_order()
                call(self._model, for_model(self._input, self._model))
            self._answers.put(None)
        except BaseException as error:  # whatever it is, the caller is waiting for an answer
            self._answers.put(error)

    def meet(self, layer: nn.Module, input: Tensor) -> None:
        if layer is self._wanted:
            self._answers.put(input)
            self._await_order()

    def _await_order(self) -> None:
        self._wanted = self._orders.get()
        if self._wanted is None:
            raise _Abandoned


class Passes(ExitStack):
    """A context in which `inputs_of` is asked for `layers` in the order in which the model calls them."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], inputs: list[Any]) -> None:
        super().__init__()
        self._model, self._inputs = model, inputs
        self._passes: list[_Pass] = []
        for layer in layers:
            self.enter_context(layer.register_forward_pre_hook(_hold, with_kwargs=True))

    def inputs_of(self, layer: nn.Module, count: int) -> list[Tensor | None]:
        """What reaches `layer` in the first `count` passes. Those that have not begun catch up."""
        for input in self._inputs[len(self._passes) : count]:
            self._passes.append(_Pass(self._model, input))
            self.callback(self._passes[-1].close)
        inputs = [each.advance(layer) for each in self._passes[:count]]
        if platform.libc_ver()[0] == "glibc":  # it keeps what threads have freed, which nearly doubles the memory
            ctypes.CDLL(None).malloc_trim(0)
        return inputs


def _hold(layer: nn.Module, args: Any, kwargs: Any) -> None:
    if isinstance(current := threading.current_thread(), _Pass):
        current.meet(layer, tensors_in((args, kwargs))[0])
