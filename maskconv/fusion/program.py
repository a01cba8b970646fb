"""A captured graph, with its stages and chains found, ready to run."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from maskconv.fusion import layers
from maskconv.fusion.capture import Capture, is_switch
from maskconv.fusion.chain import Chain, is_foldable
from maskconv.fusion.stage import Stage
from maskconv.kernels.buffers import Buffers
from maskconv.utils.private import tree_unflatten


class Program:
    """`module`'s forward pass, for arguments like these and for as long as `attributes` are unchanged."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], buffers: Buffers) -> None:
        capture = Capture()
        self._nesting = capture.run(module, args, kwargs)
        self.attributes, self.reasons, graph = capture.attributes, capture.reasons, capture.graph
        for node in graph.nodes:
            if isinstance(node.target, nn.Module) and layers.is_known(node):
                self.attributes.watch(node.target)
        for node in list(graph.nodes):
            if node.users and (layers.is_convolution(node) or layers.is_norm(node)):
                _make_stage(node)
        _choose_layouts(graph)

        self.stages = [node.target for node in graph.nodes if _is_stage(node)]
        self._inputs = graph.find_nodes(op="placeholder")
        *nodes, self._output = (node for node in graph.nodes if node.op != "placeholder")
        last = {used: node for node in (*nodes, self._output) for used in node.all_input_nodes}
        self._finished = {node: [used for used in node.all_input_nodes if last[used] is node] for node in nodes}
        self._steps: list[Any] = []
        for kind, group in itertools.groupby(nodes, lambda node: is_foldable(node.target) if _is_stage(node) else None):
            members = list(group)
            self._steps += members if kind is None else [Chain(members, self._finished, buffers)]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], unfollowed: Callable[..., Any]) -> Any:
        """`unfollowed(module, ...)` runs the modules of `reasons`."""
        inputs = [value for value in (*args, *kwargs.values()) if not is_switch(value)]
        values = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            if not isinstance(step, Chain):
                values[step] = self._run(step, *fx.map_arg((step.args, step.kwargs), values.__getitem__), unfollowed)
                for used in self._finished[step]:
                    del values[used]
            elif not step.infer(values):
                step.train(values)
        return tree_unflatten(fx.map_arg(self._output.args[0], values.__getitem__), self._nesting)

    def _run(self, node: Any, args: Any, kwargs: Any, unfollowed: Callable[..., Any]) -> Any:
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        if node.target in self.reasons:
            return unfollowed(node.target, *args, **kwargs)
        return node.target(*args, **kwargs)


def _is_stage(node: fx.Node) -> bool:
    return isinstance(node.target, Stage)


def _make_stage(first: Any) -> None:
    """Put one node in place of `first` and what it can absorb.

    Only nodes that follow each other directly are joined, so nothing is moved past an operation in place.
    """
    nodes, stage, inputs = [first], Stage(), [first.args[0]]

    def following() -> Any:
        last = nodes[-1]
        return last.next if list(last.users) == [last.next] else None

    if layers.is_convolution(first):
        stage.convolution = first.target
        if (node := following()) and layers.is_norm(node):
            nodes.append(node)
    if layers.is_norm(nodes[-1]):
        stage.norm = nodes[-1].target
    if (node := following()) and layers.is_sum(node):
        (other,) = (each for each in node.args if each is not nodes[-1])
        # A stage does not write to its residual, so nobody else may hold one that the sum would have changed.
        is_changed = node.target in layers.IN_PLACE_SUMS and node.args[0] is other
        if not is_changed or (_is_stage(other) and len(other.users) == 1):
            stage.adds = True
            inputs.append(other)
            nodes.append(node)
    if (node := following()) and (bounds := layers.bounds_of(node)):
        stage.bounds = bounds
        nodes.append(node)

    with first.graph.inserting_after(nodes[-1]):
        nodes[-1].replace_all_uses_with(first.graph.call_function(stage, tuple(inputs), name="stage"))
    for node in reversed(nodes):
        first.graph.erase_node(node)


def _choose_layouts(graph: fx.Graph) -> None:
    """A stage's output keeps its channels last if nothing that it reaches could tell."""
    hidden: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        hidden[node] = all(
            _is_stage(user) or layers.ends_layout(user) or (layers.passes_layout(user) and hidden[user])
            for user in node.users
        )
    # A hidden tensor's layout says nothing of the one that the unfused model gives it, so note what decides that.
    deciders: dict[fx.Node, tuple[Stage | None, nn.Module | None]] = {}
    for node in graph.nodes:
        if isinstance(stage := node.target, Stage):
            stage.entry, layer = deciders.get(node.args[0], (stage, None))
            stage.is_hidden, stage.last_layer = hidden[node], stage.convolution or layer
            if stage.is_hidden:
                deciders[node] = stage.entry, stage.last_layer
        elif hidden[node] and any(each in deciders for each in node.all_input_nodes):
            entries, sources = zip(*(deciders.get(each, (None, None)) for each in node.all_input_nodes), strict=True)
            is_kept = len(set(entries)) == 1 and not layers.enlarges(node)
            deciders[node] = entries[0] if is_kept else None, sources[0] if all(sources) else None
