"""What the user wants less of, as a price for each layer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from maskconv.compression.samples import for_model
from maskconv.compression.study import Study
from maskconv.masks.layers import weight_of
from maskconv.masks.make import Method
from maskconv.surgery.summary import summary


class Left(NamedTuple):
    """The shares that stay of a layer's weights, or of its input and output channels. Depthwise ones lose outputs."""

    weights: float = 1.0
    inputs: float = 1.0
    outputs: float = 1.0


class OutOfReach(ValueError):
    """`most` is the largest share that can be saved."""

    most: float


@dataclass(frozen=True)
class Goal:
    """Remove `share` of `total`, where a layer costs `price(name, left)`. `wording` is the user's argument."""

    wording: str
    share: float
    total: float
    price: Callable[[str, Left], float]
    linear: bool = True  # whether a price falls in a straight line with the sparsity

    def check(self, most: float) -> None:
        """Refuse the goal if the `most` that can be saved is too little."""
        if most < self.share * self.total:
            hint = "" if self.linear else ' Scattered zeros save time on a CPU only; pattern="channel" does anywhere.'
            error = OutOfReach(
                f"{self.wording} needs a saving of {self.share:.1%}, and these layers and this pattern allow at most "
                f"{max(most, 0) / self.total:.1%}. Ask for less, or exclude fewer layers.{hint}"
            )
            error.most = most / self.total
            raise error


def in_proportion(wording: str, share: float, total: float, costs: Mapping[str, float]) -> Goal:
    """Each layer's price goes with the weights that it keeps, from its cost when whole."""
    return Goal(wording, share, total, lambda name, left: costs.get(name, 0) * math.prod(left))


def fewer_weights(method: Method, sparsity: float) -> Goal:
    sizes = {name: weight_of(layer).numel() for name, layer in method.covered.items()}
    return in_proportion(f"sparsity={sparsity}", sparsity, sum(sizes.values()), sizes)


def fewer_macs(study: Study, macs: float) -> Goal:
    """`summary` knows the layers that compute in their own way, and the sites those that a parent only reads."""
    rows = summary(study.model, for_model(study.inputs[0], study.model)).layers
    counts = {name: row.macs or (study.sites[name].macs if name in study.sites else 0) for name, row in rows.items()}
    return in_proportion(f"macs={macs}", macs, sum(counts.values()), counts)
