"""Running a graph one node at a time on all samples, so that each layer can be changed before it runs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from maskconv.deploy.int8.graph import Graph, open_session
from maskconv.deploy.runtimes import session_options

Feed = dict[str, Any]
"""One batch: an array for each input of the graph."""


class Flow:
    """The tensors that are still to be read, for each batch, after the first `done` of the graph's nodes."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed]) -> None:
        self.done, self._graph = 0, graph
        self._values = {name: [feed[name] for feed in feeds] for name in graph.inputs}
        self._last_read = {name: index for index, node in enumerate(graph.nodes) for name in node.input}
        self._sessions: dict[int, Any] = {}

    def __getitem__(self, name: str) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self._values[name]]

    def change(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        self._values[name] = [_kept(function(batch).numpy()) for batch in self[name]]

    def fork(self) -> "Flow":
        other = copy.copy(self)
        other._values = dict(self._values)
        return other

    def step(self, node: NodeProto | None = None, constants: Sequence[TensorProto] = ()) -> None:
        """Run the next node, or in its place `node`, which may read further `constants`."""
        own = self._graph.nodes[self.done]
        inputs = {name: self._values[name] for name in own.input if name in self._values}
        if node is not None:
            session = self._open(node, inputs, constants)
        elif (session := self._sessions.get(self.done)) is None:
            session = self._sessions[self.done] = self._open(own, inputs, ())
        feeds = (dict(zip(inputs, each, strict=True)) for each in zip(*inputs.values(), strict=True))
        results = [list(map(_kept, session.run(None, feed))) for feed in feeds]
        self._values |= zip(filter(None, own.output), map(list, zip(*results, strict=True)), strict=True)
        for name in inputs:
            if self._last_read[name] == self.done and name not in self._graph.ends:
                del self._values[name]
        self.done += 1

    def tensors(self) -> Iterator[str]:
        """Run the graph, and name each tensor when it is there."""
        yield from self._graph.inputs
        for node in self._graph.nodes:
            self.step()
            yield from (name for name in node.output if name and not isinstance(self._values[name][0], list))

    def shapes(self) -> dict[str, torch.Size]:
        return {name: torch.Size(self._values[name][0].shape) for name in self.tensors()}

    def finish(self) -> list[Tensor]:
        """Run the rest, and return each of the graph's ends as one vector."""
        while self.done < len(self._graph.nodes):
            self.step()
        return [torch.cat([batch.flatten() for batch in self[name]]) for name in self._graph.ends]

    def _open(self, node: NodeProto, inputs: dict[str, list[Any]], constants: Sequence[TensorProto]) -> Any:
        whole = self._graph
        graph = helper.make_graph(
            [node],
            node.name or node.op_type,
            [_declared(name, batches[0]) for name, batches in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
            [*constants, *(whole.constants[name] for name in set(node.input) & whole.constants.keys())],
        )
        options = session_options()
        options.enable_cpu_mem_arena = False  # each node's would keep all that it ever gave
        model = helper.make_model(graph, opset_imports=whole.model.opset_import, ir_version=whole.model.ir_version)
        return open_session(model, options)


def _kept(value: Any) -> Any:
    """A copy in NumPy's memory. Many of the runtimes' aligned blocks would fragment glibc's heap."""
    return value.copy()


def _declared(name: str, value: np.ndarray | list[np.ndarray]) -> Any:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
