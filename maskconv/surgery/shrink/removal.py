"""Finding the channels that have no effect, with all that is coupled to them, and cutting them out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskconv.masks.channels import UNTRACED
from maskconv.masks.channels.cutting import WeightLayer, cut, live_channels
from maskconv.masks.channels.graph import UNEQUAL, Graph, Slot
from maskconv.masks.channels.tracing import trace
from maskconv.masks.channels.trial import try_removal
from maskconv.surgery.shrink.folding import fold
from maskconv.utils.calling import Model, copy_model, unwrap
from maskconv.utils.examples import Example


class Removal(NamedTuple):
    """Channels of `graph` that can go whatever happens to those of another removal."""

    graph: Graph
    ids: Tensor


def without_unread_channels(model: Model, example: Example) -> tuple[Model, dict[Slot, Tensor]]:
    """A copy without the channels that no layer reads, and which channels stay in each slot that lost some."""
    graph, removals = survey(model, [example], exact=True, constants=False)
    return with_removals(model, removals), graph.kept(graph.among(removal.ids for removal in removals))


def survey(
    model: nn.Module, examples: list[Example], exact: bool, constants: bool = True
) -> tuple[Graph, list[Removal]]:
    """The graph, with a reason for each channel that stays, and the removals. `constants` adds those that fold."""
    copy: Any = copy_model(unwrap(model))
    graph = trace(copy, examples, lambda _, layer: ~live_channels(layer, "out").cpu(), exact)

    def live(name: str, side: Any) -> Tensor:
        return live_channels(copy.get_submodule(name), side).cpu()

    written = graph.among(ids[live(name, "out")] for name, ids in graph.ids_of("writes").items())
    readers = graph.ids_of("reads")
    evaluated = graph.among(ids for name, ids in readers.items() if name in graph.readings)
    needed = []
    for name, ids in readers.items():
        if (reading := graph.readings.get(name)) is None:  # a head for training follows the rest of the model
            matters = written[ids] & ~evaluated[ids]
        else:
            matters = ~(reading.foldable & constants) & (written[ids] | exact)
        needed.append((name, ids[live(name, "in") & matters]))
    dead = try_removal(copy, graph, ~graph.among(ids for _, ids in needed))
    for name, ids in needed:
        graph.pin(ids, f"{name!r} still reads its channels, and cannot take them into its bias")
    graph.pin((~dead).nonzero().flatten(), UNEQUAL)
    ids = dead.nonzero().flatten()
    families = graph.families[ids]
    return graph, [Removal(graph, ids[families == family]) for family in families.unique()]


def with_removals(model: Model, removals: Iterable[Removal]) -> Model:
    """A copy of `model` without the channels of `removals`, which come from one survey of it."""
    model, removals = copy_model(model), list(removals)
    if removals:
        graph, inner = removals[0].graph, unwrap(model)
        dead = graph.among(removal.ids for removal in removals)
        for name, ids in graph.ids_of("reads").items():
            if (reading := graph.readings.get(name)) is not None:
                layer: Any = inner.get_submodule(name)
                fold(layer, torch.where(dead[ids] & reading.foldable, reading.values, 0))
        cut(inner, graph.kept(dead))
    return model


def dead_filters_left(model: nn.Module, graph: Graph) -> dict[str, str]:
    """For each layer of the surveyed model that keeps a filter of zeros, the reason.

    Weight decay leaves a few such filters on channels that live ones write too. Those are not worth a mention.
    """
    layers = {name: layer for name, layer in unwrap(model).named_modules() if isinstance(layer, WeightLayer)}
    dead = {name: ~live_channels(layer, "out").cpu() for name, layer in layers.items()}
    writers = graph.ids_of("writes")
    in_use = graph.among(ids[~dead[name]] for name, ids in writers.items())
    beside_live = {name: dead[name] & in_use[ids] for name, ids in writers.items()}
    idle = sum(layers[name].weight.numel() * filters.float().mean() for name, filters in beside_live.items())
    if idle < 0.01 * sum(layer.weight.numel() for layer in layers.values()):
        dead |= {name: dead[name] & ~filters for name, filters in beside_live.items()}
    written, left = graph.ids_of("writes", "carries"), {}
    for name, filters in dead.items():
        if filters.any() and (reasons := graph.reasons(written[name][filters]) if name in written else [UNTRACED]):
            left[name] = reasons[0]
    return left
