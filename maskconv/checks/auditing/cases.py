"""The configurations that the audit tries."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from maskconv.checks.problem import GRADIENTS, Problem
from maskconv.conv.adapter import as_written

Sizes = tuple[int, ...]
_RANDOM_CASES = 40
_HISTORIES = {
    "before": "after a call with other values in the same tensors",
    "between": "with another call between forward and backward",
}
_CONDITIONS = {
    "mask": "a mask",
    "bias": "a bias",
    "stride": "a stride",
    "dilation": "dilation",
    "groups": "groups",
    "padding_mode": "a padding_mode",
    "dtype": "float64",
    "channels_last": "channels_last",
    "density": "some sparsities",
    "kernel_size": "some kernel sizes",
    "size": "some input sizes",
    "batch": "some batch sizes",
    "in_channels": "some numbers of channels",
    "out_channels": "some numbers of channels",
}


@dataclass(frozen=True)
class Case:
    """Channels are counted for one group. `density` is the share of weights that the mask keeps."""

    size: Sizes
    kernel_size: Sizes
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    batch: int = 3
    in_channels: int = 2
    out_channels: int = 2
    groups: int = 1
    bias: bool = False
    mask: bool = False
    density: float = 0.6
    padding_mode: str = "zeros"
    channels_last: bool = False
    other_call: str | None = None
    needs: tuple[str, ...] = tuple(GRADIENTS)
    dtype: torch.dtype = torch.float32

    @classmethod
    def plain(cls, dims: int) -> "Case":
        return cls((7,) * dims, (3,) * dims, (1,) * dims, (0,) * dims, (1,) * dims)

    @property
    def features(self) -> frozenset[str]:
        """The fields in which this case departs from the plain one."""
        plain = Case.plain(len(self.size))
        return frozenset(item.name for item in fields(self) if getattr(self, item.name) != getattr(plain, item.name))

    @property
    def shapes(self) -> tuple[Sizes, Sizes]:
        """Of the input and the weight."""
        input = (self.batch, self.in_channels * self.groups, *self.size)
        return input, (self.out_channels * self.groups, self.in_channels, *self.kernel_size)

    @property
    def output_size(self) -> Sizes:
        if self.padding == "same":
            return self.size
        padding = (0,) * len(self.size) if isinstance(self.padding, str) else self.padding
        geometry = zip(self.size, self.kernel_size, self.stride, padding, self.dilation, strict=True)
        return tuple((size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in geometry)

    @property
    def is_valid(self) -> bool:
        if self.padding == "same" and max(self.stride) > 1:
            return False
        if self.padding_mode != "zeros" and (isinstance(self.padding, str) or max(self.padding) >= min(self.size)):
            return False
        return min(self.output_size) > 0 and (self.bias or self.needs != ("bias",))

    def without(self, *names: str) -> "Case":
        plain = Case.plain(len(self.size))
        return replace(self, **{name: getattr(plain, name) for name in names})

    def argument(self, name: str) -> Any:
        return as_written(getattr(self, name))

    def draw(self, seed: int) -> Problem:
        """Random values that float32 holds exactly, as float64."""
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()

        input, weight = (normal(*shape) for shape in self.shapes)
        bias, gradient = normal(len(weight)), normal(self.batch, len(weight), *self.output_size)
        ranks = torch.randperm(weight.numel(), generator=generator, device="cpu").view(weight.shape)
        mask = ranks < max(1, min(weight.numel() - 1, round(self.density * weight.numel())))
        geometry = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        return Problem(input, weight, bias if self.bias else None, mask if self.mask else None, gradient, *geometry)

    def conditions(self, *, beside: "Case") -> list[str]:
        """The features that `beside` lacks, in words that follow "with"."""
        words = _CONDITIONS | {
            "padding": f"padding={self.padding!r}" if isinstance(self.padding, str) else "padding",
            "needs": f"a gradient for {' and '.join(self.needs)} alone",
            "other_call": "an earlier call" if self.other_call == "before" else "a second call before backward",
        }
        features = self.features - beside.features
        return list(dict.fromkeys(word for name, word in words.items() if name in features))

    def __str__(self) -> str:
        features = self.features
        parts = [f"input {self.shapes[0]}", f"weight {self.shapes[1]}"]
        parts += [name for name in ("bias", "mask", "channels_last") if name in features]
        settings = ("stride", "padding", "dilation", "groups", "padding_mode")
        parts += [f"{name}={self.argument(name)!r}" for name in settings if name in features]
        if "dtype" in features:
            parts.append(str(self.dtype).removeprefix("torch."))
        if "needs" in features:
            parts.append(f"a gradient for {' and '.join(self.needs)} only")
        if self.other_call is not None:
            parts.append(_HISTORIES[self.other_call])
        return ", ".join(parts)


def single_cases(dims: int) -> Iterator[Case]:
    """The plain case, and then one departure from it at a time."""
    plain = Case.plain(dims)
    yield plain
    changes: list[dict[str, Any]] = [
        {"bias": True},
        {"mask": True},
        {"dtype": torch.float64},
        {"padding": (1,) * dims},
        {"stride": (2,) * dims},
        {"stride": (3,) * dims},  # leaves the input's last row unread
        {"dilation": (2,) * dims},
        {"groups": 2},
        {"batch": 1},
        {"out_channels": 3},
        {"size": (6, 9, 5)[:dims]},
        {"kernel_size": (1,) * dims},
        {"kernel_size": (2, 3, 1)[:dims]},
        {"padding": (2, 1, 0)[:dims]},
        {"stride": (2, 1, 3)[:dims]},
        {"dilation": (2, 1, 3)[:dims]},
        {"padding": "same"},
        {"padding": "valid"},
        {"channels_last": True},
        *({"padding": (1,) * dims, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
        *({"other_call": history, "mask": True} for history in _HISTORIES),
    ]
    yield from (replace(plain, **change) for change in changes)


def mixed_cases(dims: int, seed: int) -> Iterator[Case]:
    """Each subset of gradients, the layers of real networks, and random combinations."""
    full = replace(Case.plain(dims), bias=True, mask=True)
    subsets = [subset for length in (1, 2, 3) for subset in combinations(GRADIENTS, length)]
    ones, twos = (1,) * dims, (2,) * dims
    wide = replace(full, in_channels=16, out_channels=24, size=(8,) * dims, density=0.1)
    for case in (
        *(replace(full, needs=subset) for subset in subsets),
        replace(full, in_channels=1, out_channels=1, groups=4, padding=ones),
        replace(full, in_channels=1, groups=3, stride=twos),
        replace(full, kernel_size=(4,) * dims, padding="same"),
        replace(wide, padding=ones),
        replace(wide, kernel_size=ones, stride=twos, batch=17),
    ):
        yield from (case, replace(case, dtype=torch.float64))
    choose = random.Random(seed)

    def sizes(low: int, high: int) -> Sizes:
        return tuple(choose.randint(low, high) for _ in range(dims))

    made = 0
    while made < _RANDOM_CASES:
        case = Case(
            size=sizes(3, 10),
            kernel_size=sizes(1, 4),
            stride=sizes(1, 3),
            padding=sizes(0, 2),
            dilation=sizes(1, 2),
            batch=choose.randint(1, 4),
            in_channels=choose.randint(1, 3),
            out_channels=choose.randint(1, 3),
            groups=choose.choice((1, 1, 2, 3)),
            bias=choose.random() < 0.7,
            mask=choose.random() < 0.7,
            density=choose.choice((0.1, 0.6, 0.9)),
            needs=choose.choice(subsets) if choose.random() < 0.3 else tuple(GRADIENTS),
            dtype=(torch.float32, torch.float64)[made % 2],
        )
        if case.is_valid:
            made += 1
            yield case


def simpler_cases(case: Case) -> Iterator[Case]:
    """`case` with one departure from the plain case taken back."""
    return (case.without(item.name) for item in fields(case) if item.name in case.features)


def smaller_cases(case: Case) -> Iterator[Case]:
    """`case` with one size reduced, the boldest step first."""
    for name in ("batch", "in_channels", "out_channels"):
        yield from (replace(case, **{name: value}) for value in range(1, min(getattr(case, name), 4)))  # type: ignore[arg-type]
    for name in ("kernel_size", "size"):
        sizes = getattr(case, name)
        for limit in range(1, max(sizes)):
            yield replace(case, **{name: tuple(min(size, limit) for size in sizes)})  # type: ignore[arg-type]
