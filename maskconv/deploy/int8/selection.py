"""Which layers stay in float."""

from collections.abc import Sequence

from torch import Tensor

from maskconv.compression.progress import counted
from maskconv.deploy.int8.flow import Feed, Flow
from maskconv.deploy.int8.graph import Graph, Layer, tensors_around
from maskconv.deploy.int8.grids import choose_grid

_ALLOWED_NOISE = 0.03  # about half a point of top-1
_MOST_IN_FLOAT = 0.25  # of the multiply-accumulates


def choose_layers(graph: Graph, probe: Feed, symmetric: bool, progress: bool) -> list[Layer]:
    """Those to run in int8. While the noise is too high, the tensor that adds most for its layers' work is let go."""
    costs, shapes = _noise_of_each(graph, probe, symmetric, progress), Flow(graph, [probe]).shapes()
    macs = {layer: shapes[layer.output].numel() * layer.weight[0].numel() for layer in graph.layers}
    layers, room = graph.layers, _MOST_IN_FLOAT * sum(macs.values())

    def noise_with(layers: list[Layer]) -> float:
        return sum(costs[name] for name in tensors_around(layers, symmetric))

    while (present := noise_with(layers)) > _ALLOWED_NOISE:
        options = []
        for name in sorted(tensors_around(layers, symmetric)):
            rest = [layer for layer in layers if name not in tensors_around([layer], symmetric)]
            work, gain = sum(macs[layer] for layer in set(layers) - set(rest)), present - noise_with(rest)
            if work <= room and gain > present / 50:
                options.append((gain / max(work, 1), work, rest))
        if not options:
            break
        _, work, layers = max(options, key=lambda option: option[0])
        room -= work
    return layers


def noise(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The squared error of a graph's ends, as a share of their variance."""
    pairs = zip(found, expected, strict=True)
    return sum(float((a - b).square().mean() / b.var(correction=0).clamp(min=1e-12)) for a, b in pairs) / len(found)


def _noise_of_each(graph: Graph, probe: Feed, symmetric: bool, progress: bool) -> dict[str, float]:
    """What each tensor causes when it alone is int8."""
    flow, tensors = Flow(graph, [probe]), tensors_around(graph.layers, symmetric)
    expected, costs = flow.fork().finish(), {}
    arriving = (name for name in flow.tensors() if name in tensors)
    for _, name in zip(counted(range(len(tensors)), "Measuring activations", progress), arriving, strict=True):
        trial = flow.fork()
        trial.change(name, choose_grid(flow[name], symmetric).snap)
        costs[name] = noise(trial.finish(), expected)
    return costs
