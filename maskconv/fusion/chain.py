"""Stages that follow each other, and how they run in inference.

Python is slow between two kernels, which leave nothing of it in the caches. So all that can be checked or planned is
done before the first.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from maskconv.conv.functional import per_dimension
from maskconv.fusion.stage import Stage, is_image, is_plain, looks_last
from maskconv.fusion.watch import Values
from maskconv.kernels import Geometry
from maskconv.kernels.buffers import Buffers
from maskconv.kernels.folded import Folded, Prepared
from maskconv.kernels.sparse import arranged

_REMEMBERED_SHAPES = 8


class Step(NamedTuple):
    node: Any
    convolution: Prepared
    spare: fx.Node | None  # a tensor of the output's shape that is no longer needed
    finished: list[fx.Node]  # those that are not needed after this step, even as a spare


class Chain:
    """Each node's target is a `Stage`."""

    def __init__(self, nodes: list[Any], finished: dict[fx.Node, list[fx.Node]], buffers: Buffers) -> None:
        self.nodes, self._finished, self._buffers = nodes, finished, buffers
        inside = set(nodes)
        self._inputs = list({each: None for node in nodes for each in node.args if each not in inside})
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._ends = [node for node in nodes if node in self._outputs or node.target.entry is node.target]
        self._modules = [each for node in nodes for each in (node.target.convolution, node.target.norm) if each]
        self._packed: tuple[list[Values], list[Folded], dict[object, list[Step] | None]] | None = None

    def train(self, values: dict[Any, Any]) -> None:
        again = None
        for node in self.nodes:
            output, again = node.target(again, *(values[each] for each in node.args))
            _hand_over(node, output, values)
            del output
            if list(node.users) != [node.next] or node.next.args[0] is not node:
                again = None
            for each in self._finished[node]:
                del values[each]

    def infer(self, values: dict[Any, Any]) -> bool:
        """False, with nothing changed, where the stages must run as in training."""
        inputs = [values[node] for node in self._inputs]
        if not (is_foldable(self.nodes[0].target) and all(map(is_image, inputs))) or self._needs_gradients(inputs):
            return False
        if (steps := self._plan(inputs)) is None:
            return False
        tensors: dict[Any, Any] = {node: arranged(values[node], True) for node in self._inputs}
        for node, convolution, spare, finished in steps:
            output = tensors.pop(spare, None)
            if output is None and convolution.kernel == "sparse":
                output = self._buffers.take(convolution.shape, lend=node.target.is_hidden)
            tensors[node] = convolution.run(output, *map(tensors.get, node.args))
            if tensors[node] is None:
                return False
            node.target.kernel = convolution.kernel
            for each in finished:
                del tensors[each]
        for node in self._ends:
            _hand_over(node, tensors.get(node), values)
        for node in self.nodes:
            for each in self._finished[node]:
                values.pop(each, None)
        return True

    def _needs_gradients(self, inputs: list[Tensor]) -> bool:
        parameters = (each for module in self._modules for each in module.parameters())
        return torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *parameters))

    def _plan(self, inputs: list[Tensor]) -> list[Step] | None:
        packed = self._packed
        if packed is None or not all(each.are_unchanged() for each in packed[0]):
            folded = [each for node in self.nodes if (each := _fold(node.target)) is not None]
            if len(folded) < len(self.nodes):
                return None
            packed = self._packed = [each[0] for each in folded], [each[1] for each in folded], {}
        _, convolutions, plans = packed
        key = torch.get_num_threads(), *(each.shape for each in inputs)
        if (steps := plans.get(key)) is None:
            if len(plans) >= _REMEMBERED_SHAPES:
                plans.clear()
            steps = plans[key] = self._new_plan(convolutions, inputs)
        return steps

    def _new_plan(self, convolutions: list[Folded], inputs: list[Tensor]) -> list[Step] | None:
        shapes = {node: tuple(each.shape) for node, each in zip(self._inputs, inputs, strict=True)}
        steps: list[Step] = []
        spares: dict[object, list[tuple[fx.Node, Step]]] = defaultdict(list)
        for node, folded in zip(self.nodes, convolutions, strict=True):
            prepared = folded.prepare(shapes[node.args[0]])
            if prepared is None or any(shapes[residual] != prepared.shape for residual in node.args[1:]):
                return None
            shapes[node], spare = prepared.shape, None
            if prepared.kernel == "sparse" and spares[prepared.shape] and node not in self._outputs:
                spare, earlier = spares[prepared.shape].pop()
                earlier.finished.remove(spare)
            finished = [each for each in self._finished[node] if each not in self._inputs]
            steps.append(Step(node, prepared, spare, finished))
            for each in finished:
                spares[shapes[each]].append((each, steps[-1]))
        return steps


def _hand_over(node: Any, output: Any, values: dict[Any, Any]) -> None:
    """Beside the nodes' results, `values` holds for each entry whether its input had the channels last."""
    stage = node.target
    if stage.entry is stage:
        values[stage] = looks_last(values[node.args[0]])
    values[node] = stage.arrange(output, values.get(stage.entry, False))


def is_foldable(stage: Stage) -> bool:
    norm = stage.norm
    uses_the_batch = isinstance(norm, nn.BatchNorm2d) and (norm.training or norm.running_mean is None)
    return stage.convolution is not None and not uses_the_batch


@torch.no_grad()
def _fold(stage: Stage) -> tuple[Values, Folded] | None:
    layer, norm = stage.convolution, stage.norm
    weight, mask = layer.weight, getattr(layer, "mask", None)
    numbers: list[Any] = [getattr(norm, name, None) for name in ("weight", "bias", "running_mean", "running_var")]
    vectors = [each for each in (layer.bias, *numbers) if each is not None]
    if not (is_image(weight) and all(is_plain(each) and each.shape == weight.shape[:1] for each in vectors)):
        return None
    gain, offset, mean, variance = numbers
    scale = weight.new_ones(len(weight), dtype=torch.float64)
    bias = 0 * scale if layer.bias is None else layer.bias.double()
    if norm is not None:
        scale = (variance.double() + norm.eps).rsqrt() * (1 if gain is None else gain)
        bias = (bias - mean) * scale + (0 if offset is None else offset)
    # Only a layer's constructor makes pairs. `layer.stride = 1` leaves a number.
    stride, dilation = per_dimension(layer.stride, 2, "stride"), per_dimension(layer.dilation, 2, "dilation")
    same = [spacing * (size // 2) for spacing, size in zip(dilation, weight.shape[2:], strict=True)]
    padding: Any = {"same": same, "valid": 0}[layer.padding] if isinstance(layer.padding, str) else layer.padding
    geometry = Geometry(stride, per_dimension(padding, 2, "padding"), dilation, False, (0, 0), layer.groups)
    kernel = getattr(layer, "kernel", "auto")
    folded = Folded(weight.detach(), mask, scale.float(), bias.float(), geometry, stage.bounds, kernel)
    return Values(weight, mask, vectors), folded
