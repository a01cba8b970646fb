"""The steps from a float file to an int8 one."""

import sys
from collections.abc import Mapping
from pathlib import Path

import onnx
from torch import Tensor

from maskconv.deploy.int8.balancing import balanced
from maskconv.deploy.int8.checking import check_integers, check_outputs
from maskconv.deploy.int8.flow import Feed, Flow
from maskconv.deploy.int8.graph import Graph, folded
from maskconv.deploy.int8.rounding_pass import round_in_order
from maskconv.deploy.int8.selection import choose_layers

# Values of the largest activation. About eight tensors of that size are held for all samples at once.
_IN_ALL, _IN_A_BATCH = 2**26, 2**22
_MOST_SAMPLES = 1024


def quantise(
    source: Path, inputs: Mapping[str, Tensor], path: Path, *, use_all: bool, symmetric: bool, progress: bool
) -> None:
    """`inputs` holds the samples of each of the file's inputs. The last few choose nothing, and check the result."""

    def feed(start: int, end: int) -> Feed:
        return {name: tensor[start:end].contiguous().numpy() for name, tensor in inputs.items()}

    graph, count = Graph(folded(source)), len(next(iter(inputs.values())))
    if not graph.layers:
        raise ValueError("The model has no convolution or linear layer that can run in int8. Export it in float.")
    largest = max(shape.numel() for shape in Flow(graph, [feed(0, 1)]).shapes().values())
    batch = min(max(_IN_A_BATCH // largest, 4), 64)
    unseen = min(max(count // 8, 1), 2 * batch, 64)
    used = count - unseen if use_all else min(count - unseen, max(_IN_ALL // largest, 16), _MOST_SAMPLES)
    feeds = [feed(start, min(start + batch, used)) for start in range(0, used, batch)]

    graph = balanced(graph, feeds)
    layers = choose_layers(graph, feed(0, min(max(batch // 2, 8), used)), symmetric, progress)
    model = round_in_order(graph, layers, feeds, symmetric, progress)
    error = check_outputs(model, graph, feed(count - unseen, count))
    if not symmetric:
        check_integers(model, layers)
    onnx.save(model, path, format="protobuf")
    if progress:
        print(
            f"{len(layers)} of {len(graph.layers)} layers are int8, from {used:,} samples. On {unseen} others, the "
            f"outputs are off by {error:.1%} of their standard deviation.",
            file=sys.stderr,
        )
