"""Whether a narrower model computes what the full one does.

A detector decodes and sorts boxes, and a segmenter may take an argmax. Rounding can tip such choices. So the heads are
compared before that, and the narrower model goes on from the full one's values.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.channels.graph import Graph
from maskconv.utils.calling import copy_model, unwrap
from maskconv.utils.examples import Example, map_floats, outputs_on, relative_difference
from maskconv.utils.private import tree_map_only


def other_sizes(model: nn.Module, example: Example) -> list[Example]:
    """Noise like `example`, larger and smaller if the model takes that, and else at the same size.

    Twice and half the size change the deepest feature maps too. Each is odd in place of even if it can be.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(like: Example) -> Example:
        return map_floats(lambda tensor: torch.randn(tensor.shape, generator=generator).to(tensor), like)

    def resized(factor: float, axes: tuple[int, ...], flip: bool, tensor: Tensor) -> Tensor:
        for axis in axes if tensor.dim() > 2 else ():
            length = tensor.shape[axis]
            indices = torch.arange(math.ceil(factor * length) + (flip and length % 2 == 0), device=tensor.device)
            tensor = tensor.index_select(axis, indices % length)
        return tensor

    same, model, found = noise(example), copy_model(model), []
    for factor in (2, 0.5):
        for axes, flip in product([(-2, -1), (-1,), (-2,)], [True, False]):  # images, signals and tokens
            with suppress(Exception):  # models refuse a size in every conceivable way
                other = noise(tree_map_only(Tensor, partial(resized, factor, axes, flip), same))
                if not any(output.isnan().any() for output in outputs_on(model, [other])):
                    found.append(other)
                    break
    return found or [same]


class Reference:
    """What a model and its heads give for some examples. A head is a layer whose channels no other layer reads."""

    def __init__(self, model: nn.Module, graph: Graph, examples: list[Example]) -> None:
        read = graph.among(graph.ids_of("reads").values())
        self._heads = [name for name, ids in graph.ids_of("writes").items() if not read[ids].any()]
        self._examples = examples
        self._given: dict[str, list[Tensor]] = defaultdict(list)
        self._outputs = self._run(model, lambda name, output: self._given[name].append(output.clone()))

    def is_met_by(self, model: nn.Module) -> bool:
        calls = {name: iter(outputs) for name, outputs in self._given.items()}

        def compare(name: str, output: Tensor) -> Tensor:
            if not _agree(output, expected := next(calls[name])):
                raise ArithmeticError
            return expected.clone()

        try:
            return all(_agree(*pair) for pair in zip(self._run(model, compare), self._outputs, strict=True))
        except Exception:  # besides, the model's own code may fail in any way
            return False

    def _run(self, model: nn.Module, at_head: Callable[[str, Tensor], Tensor | None]) -> list[Tensor]:
        def hook(name: str, module: nn.Module, args: Any, output: Any) -> Tensor | None:
            return at_head(name, output) if isinstance(output, Tensor) else None

        with ExitStack() as hooks:
            for name in self._heads:
                hooks.enter_context(unwrap(model).get_submodule(name).register_forward_hook(partial(hook, name)))
            return outputs_on(model, self._examples)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Within what another order of summation may change, as a share of the largest value."""
    tolerances = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
    dtype = expected.real.dtype
    # cuDNN rounds float32 products to ten bits by default.
    tolerance = tolerances.get(torch.float16 if expected.is_cuda and dtype == torch.float32 else dtype, 0.0)
    return relative_difference([found], [expected]) <= tolerance
