"""What pruning costs in each layer alone."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from maskconv.compression.study import Study, studying
from maskconv.masks.make import Method, PatternChoice
from maskconv.masks.patterns import CoupledChannels, NOfM, find_pattern
from maskconv.utils.arguments import as_patterns, check_share
from maskconv.utils.files import StrPath, atomic_path
from maskconv.utils.text import table

_ROUNDS = 4  # of the solver, from one sparsity to the next


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """By layer and sparsity, the squared error of the model's output as a share of its variance. Prints as a table."""

    errors: dict[str, dict[float, float]]

    @property
    def sparsities(self) -> list[float]:
        return list(next(iter(self.errors.values()), ()))

    def __repr__(self) -> str:
        header = ["layer", *(f"at {100 * level:g}%" for level in self.sparsities)]
        rows = [[name, *(f"{error:.3%}" for error in errors.values())] for name, errors in self.errors.items()]
        lines = table([header, *rows], "<" + ">" * len(self.sparsities))
        return f"Squared error of the output, with one layer pruned and fitted\n{lines}"

    def plot(self, path: StrPath) -> None:
        """Draw a line for each sparsity across the layers, in the format that the suffix of `path` names."""
        from matplotlib.figure import Figure

        figure = Figure((max(6, 2 + 0.16 * len(self.errors)), 5), layout="constrained")
        axes = figure.subplots()
        for level in self.sparsities:
            axes.semilogy([errors[level] for errors in self.errors.values()], ".-", label=f"{100 * level:g}%")
        axes.set_xticks(range(len(self.errors)), list(self.errors), rotation=90, fontsize=8, parse_math=False)
        axes.set_ylabel("squared error of the output, relative")
        axes.grid(alpha=0.3)
        figure.legend(title="sparsity", loc="outside right upper")
        with atomic_path(path) as partial:
            figure.savefig(partial)


def sensitivity(
    model: nn.Module,
    batches: Iterable[Any],
    sparsities: Iterable[float] = (0.5, 0.7, 0.8, 0.9, 0.95),
    *,
    pattern: PatternChoice = "unstructured",
    exclude: str | Iterable[str] = (),
    linear: bool = False,
    samples: int | None = None,
    progress: bool = True,
) -> Sensitivity:
    """Prune and fit each layer alone at each of `sparsities`, and run the model. It is not changed.

    The other arguments are those of `compress`.
    """
    levels = sorted({check_share("A sparsity", sparsity) for sparsity in sparsities})
    if not levels:
        raise ValueError("sparsities is empty. Give at least one, such as [0.5, 0.9].")
    if isinstance(find_pattern(pattern), NOfM | CoupledChannels):
        raise ValueError(f"pattern={pattern!r} gives a single layer no choice of sparsity. Try 'block' or 'filter'.")
    exclude = as_patterns(exclude)
    ramp = [
        low + (high - low) * min(1, step / (_ROUNDS - 1))
        for low, high in zip([0, *levels], levels, strict=False)
        for step in range(1, _ROUNDS + 1)
    ]
    errors: dict[str, dict[float, float]] = {}
    with studying(model):
        study = Study(model, batches, exclude, linear, samples, progress)
        method = Method(study.masked, 0, pattern=pattern, exclude=study.exclude)
        for name, problem in study.problems(method.layers, "Measuring layers"):
            reached = itertools.islice(
                problem.path(study.selector(name, method.pattern), ramp, relaxation=1), _ROUNDS - 1, None, _ROUNDS
            )
            errors[name] = {
                level: study.error_with(name, problem, weight)
                for level, (weight, _) in zip(levels, reached, strict=True)
            }
    return Sensitivity(errors)
