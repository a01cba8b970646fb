"""What each layer of a file costs, by its runtime's own profile."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskconv.compression.goals import Left
from maskconv.deploy.profiles import profile

_NODE = re.compile(r"[^/]*/[A-Za-z]+(_\d+)?")  # as `save_onnx` names it; a runtime adds to the end
_PRODUCT = re.compile("conv|gemm|matmul|fullyconnected", re.IGNORECASE)


@dataclass
class Price:
    """Seconds for a layer's own product, and for what follows it up to the next layer, such as its activation."""

    product: float = 0.0
    following: float = 0.0

    def of(self, left: Left) -> float:
        return left.outputs * (left.inputs * self.product + self.following)


def layer_prices(path: Path, runtime: str, input: Any, layers: Collection[str]) -> dict[str, Price]:
    """The price of each of `layers` in a file of `export_onnx`. What runs before all of them has the name ""."""
    import onnx

    # A runtime merges nodes and names the result after any of them, so each node stands for the layer before it.
    owners, owner = {}, ""
    for node in onnx.load(path).graph.node:
        if (module := node.name.partition("/")[0]) in layers and _PRODUCT.search(node.op_type):
            owner = module
        owners[node.name] = owner
    prices: dict[str, Price] = defaultdict(Price)
    owner = ""
    for step in profile(path, runtime, input):
        node = _NODE.match(step.name)
        owner = owners.get(node[0], owner) if node else owner
        # Attention's products have no weights, and come after their layer's own.
        if _PRODUCT.search(step.kind) and (step.name.startswith(f"{owner}/") or not prices[owner].product):
            prices[owner].product += step.seconds
        else:
            prices[owner].following += step.seconds
    return prices
