"""Trying a removal, to find the channels whose number is written into the model's code.

One run cannot tell `x.view(-1, 256)` from `x.view(-1, x.shape[1])`. So the narrower model runs with the labels of the
full one, and every channel must arrive where it did before.
"""

import torch
from torch import Tensor, nn

from maskconv.masks.channels.cutting import cut
from maskconv.masks.channels.graph import Graph, Slot
from maskconv.masks.channels.ledger import UNKNOWN, Ledger
from maskconv.masks.channels.tracing import run
from maskconv.utils.calling import copy_model


def try_removal(model: nn.Module, graph: Graph, dead: Tensor) -> Tensor:
    """The part of `dead` that `model` runs without. Where the model's code is in the way, `graph` gets a pin."""
    while (dead := graph.settle(dead)).any():
        small = copy_model(model)
        cut(small, graph.kept(dead))
        replay = _Replay(small, model, graph, dead)
        try:
            for example, training in graph.runs:
                run(replay, example, training)
        except Exception:  # a forward with its channel counts written into it fails in a way of its own
            suspects, place = replay.last_cut_use()
            graph.pin(suspects.nonzero().flatten(), f"the number of its channels is fixed by the code of {place}")
        else:
            break
    return dead


class _Misrouted(Exception):
    pass


class _Replay(Ledger):
    """Checks each finding against the graph, instead of noting it."""

    def __init__(self, small: nn.Module, full: nn.Module, graph: Graph, dead: Tensor) -> None:
        super().__init__(small, lambda *_: False, graph.exact)
        before = Ledger(full, self.dead_filters, graph.exact)
        self.depthwise, self.grouped_norms = before.depthwise, before.grouped_norms
        self._graph, self._dead, self._free = graph, dead, graph.free
        self._uses: list[tuple[Tensor, str]] = []

    def last_cut_use(self) -> tuple[Tensor, str]:
        """The families that had lost channels and were used last, and where."""
        families = self._graph.families
        for ids, place in reversed(self._uses):
            if ((suspects := self._graph.among([families[ids]])[families]) & self._dead).any():
                return suspects, place
        return self._dead, "the model"

    def meet(self, tensors: list[Tensor]) -> None:
        super().meet(tensors)
        if ids := [label.ids for x in tensors if (label := self.labels.get(x)) is not None]:
            self._uses.append((torch.cat(ids), self.place))

    def slot(self, slot: Slot, length: int) -> Tensor:
        if (ids := self._graph.slots.get(slot)) is None:  # on a path that the full model did not take
            return torch.full((length,), UNKNOWN)
        return ids[~self._dead[ids]]

    def join(self, ids: Tensor, others: Tensor | None) -> None:
        if others is not None and ((ids != others) & (ids != UNKNOWN) & (others != UNKNOWN)).any():
            raise _Misrouted

    def hold(self, ids: Tensor, reason: str) -> None:
        self._uses.append((ids, self.place))  # a last head goes on without a label, and may be what fails next

    def pin(self, ids: Tensor, reason: str) -> None:
        if self._free[ids].any():
            self._uses.append((ids, self.place))
            raise _Misrouted
