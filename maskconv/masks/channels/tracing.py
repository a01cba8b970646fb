"""Following channels through the operations of a model as it runs.

A tensor that has channels carries a `Label`, and `operations.py` says how each operation hands labels on. An operation
without a rule pins the channels that reach it, so what the trace leaves free is known to be safe.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskconv.masks.channels.graph import SINGLE, Graph
from maskconv.masks.channels.ledger import DeadFilters, Ledger
from maskconv.masks.channels.operations import CASTS, Operation, Unfollowed, rule_for
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.examples import evaluating, map_floats
from maskconv.utils.private import _NormBase


def trace(model: nn.Module, examples: Sequence[Any], dead_filters: DeadFilters, exact: bool = True) -> Graph:
    """Run `model` on each example in evaluation mode and, if it takes it there, in training mode. Give it a copy.

    Args:
        dead_filters: Which filters of a layer count as zero, for the `readings` of the graph.
        exact: Whether a channel must stay if others are computed from it, as under a layer norm.
    """
    ledger, runs = Ledger(model, dead_filters, exact), [(example, False) for example in examples]
    for example in examples:
        run(ledger, example, training=False)
    for example in examples:
        with suppress(Exception):  # a detector wants targets in training mode
            run(ledger, example, training=True)
            runs.append((example, True))
    return ledger.graph(runs)


def run(ledger: Ledger, example: Any, training: bool) -> None:
    """Call the ledger's model once, and apply a rule to each operation."""
    ledger.start(training)
    with evaluating(ledger.model), ExitStack() as hooks:
        for name, module in ledger.modules.items():
            module.training = training and not isinstance(module, _NormBase)  # which would refuse a batch of one
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(ledger.enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(ledger.leave, always_call=True))
        example = map_floats(torch.clone, example)
        with _Following(ledger):
            output = call(ledger.model, example)
    ledger.finish(tensors_in(output))


class _Following(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs or {})
        tensors = tensors_in((args, kwargs))
        known = [x for x in tensors if x in self.ledger.labels or x in self.ledger.names]
        self.ledger.meet(tensors)
        operation.result = func(*args, **operation.kwargs)
        if known:
            _follow(self.ledger, operation, known)
        return operation.result


def _follow(ledger: Ledger, operation: Operation, known: list[Tensor]) -> None:
    results = tensors_in(operation.result)
    if operation.name in CASTS and results and (name := ledger.name_of(operation.input)):
        ledger.names[results[0]] = name
        return
    try:
        labels = rule_for(operation)(ledger, operation)
    except (Unfollowed, TypeError, AttributeError) as error:  # or arguments in a form that the rule does not know
        labels = []
        cause = str(error) if isinstance(error, Unfollowed) else ""
        cause = cause or f"its channels cannot be followed through {operation.name}"
        for tensor in known:
            ledger.give_up(tensor, f"{cause} in {ledger.place}")
    for index, result in enumerate(results):
        ledger.labels.pop(result, None)
        if index < len(labels) and (label := labels[index]) is not None and len(label.ids) > 1:
            if (label.ids != label.ids[0]).any():
                ledger.labels[result] = label
            else:  # the last head, whose own axis has become too short to tell
                ledger.hold(label.ids, SINGLE)
