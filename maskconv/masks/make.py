"""Choosing masks from a score, a budget and a pattern."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.conv.mask import apply_mask, as_mask
from maskconv.masks import budgets, scores
from maskconv.masks.budgets import BUDGETS, Budget
from maskconv.masks.channels import Channels
from maskconv.masks.layers import Masks, listing, mask_of, target_layers, weight_of
from maskconv.masks.patterns import CoupledChannels, NOfM, Pattern, Tiles, find_pattern
from maskconv.masks.probe import Batches, Loss, Probe, cross_entropy, measuring, split_batch
from maskconv.masks.scores import SCORES, Needs, Score
from maskconv.utils.arguments import check_count, check_share, look_up
from maskconv.utils.distributed import shared_generator, sum_over_ranks
from maskconv.utils.transfer import read_together

BudgetChoice = str | Mapping[str, float] | Budget
PatternChoice = str | Pattern | Callable[[Tensor, float], Tensor]
Ramp = Callable[[float], float]
"""Turns a final sparsity into the one for now."""
Signals = dict[str, dict[str, Tensor]]


class MaskWarning(UserWarning):
    """The masks are valid, but not all that was asked for."""


def make_masks(
    model: nn.Module,
    sparsity: float,
    score: str | Score | None = None,
    budget: BudgetChoice = "global",
    pattern: PatternChoice = "unstructured",
    *,
    exclude: str | Iterable[str] = (),
    batches: Batches | None = None,
    loss: Loss | None = None,
    example_input: Any = None,
    generator: torch.Generator | None = None,
    iterations: int | None = None,
) -> Masks:
    """Bool masks by layer name for the masked layers of `model`, or for its convolutions if it was never converted.

    The model is not changed. Weights that are pruned already rank last. Layers that the pattern does not fit get
    no mask, and a `MaskWarning` lists them with the true sparsity.

    Args:
        sparsity: The share of the weights to remove; with `pattern="channel"`, of each group's channels.
        score: A name in `SCORES`, or `score(weight, ...)`. The highest scores stay. By default "magnitude", or
            "noise_taylor" with `pattern="channel"`.
        budget: A name in `BUDGETS`, `budget(scores, sparsity)`, or a mapping from layer names or globs to
            sparsities, under which the other layers get `sparsity`.
        pattern: A name in `PATTERNS`, "N:M", a block size such as "8x1", a `CoupledChannels` with settings,
            or `pattern(scores, sparsity)`.
        exclude: Names or glob patterns of layers, or of the blocks that hold them, to leave out.
        batches: (input, target) pairs for the scores that need data. All of them are used.
        loss: `loss(output, target)`, by default cross-entropy, for GraSP of the logits over 200.
        example_input: A batch, or a tuple of the model's arguments, for methods that run it without data. By default
            the first of `batches`, or else an image of the first of 32, 64, 224 and 28 pixels that the model takes.
        generator: A CPU generator that seeds random scores, by default the global one.
        iterations: Reach the sparsity in so many rounds, scoring anew in each. By default 100 for SynFlow, else 1.
    """
    options = exclude, batches, loss, example_input, generator, iterations
    return Method(model, sparsity, score, budget, pattern, *options).masks()


def resolve(sparsity: float, score: Any, budget: Any, pattern: Any) -> tuple[float, Score, Budget, Pattern]:
    """Look the choices up and refuse those that contradict each other. Under a table, the budget is uniform."""
    sparsity = check_share("sparsity", sparsity)
    found = find_pattern(pattern)
    if score is None:
        score = "noise_taylor" if isinstance(found, CoupledChannels) else "magnitude"
    score = look_up("score", score, SCORES)
    scores.requests_of(score)
    if isinstance(budget, Mapping):
        for key, share in budget.items():
            check_share(f"budget[{key!r}]", share, whole=True)
        function: Budget = budgets.uniform
    else:
        function = look_up("budget", budget, BUDGETS, ", a mapping from layer patterns to sparsities")
    if isinstance(found, NOfM | CoupledChannels) and function is budgets.global_ranking:
        function = budgets.uniform  # these patterns fix each layer's share, and "global" is only the default
    if isinstance(found, NOfM):
        if isinstance(budget, Mapping) or function is not budgets.uniform:
            raise ValueError(
                f"pattern={pattern!r} fixes the sparsity of every layer, so it takes no budget. "
                "Leave the budget at its default, and keep layers dense with exclude."
            )
        if abs(sparsity - found.sparsity) > 0.005:
            raise ValueError(
                f"pattern={pattern!r} removes {found.m - found.n} of every {found.m} weights, which contradicts "
                f"sparsity={sparsity}. Give sparsity={found.sparsity:.4g}."
            )
        sparsity = found.sparsity
    if isinstance(found, CoupledChannels) and function is budgets.erk:
        raise ValueError("budget='erk' counts weights, but pattern='channel' counts channels. Use a table instead.")
    return sparsity, score, function, found


def geometric(progress: float) -> Ramp:
    """The ramp on which equal steps of `progress`, from 0 to 1, remove equal shares of what is left."""
    return lambda sparsity: sparsity if progress == 1 else 1 - (1 - sparsity) ** progress


class Method:
    """The arguments of `make_masks`, checked and bound to a model, so that a schedule can ask for masks repeatedly."""

    on_every_rank = False  # a default score must not wait for ranks that may never make the call

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        score: str | Score | None = None,
        budget: BudgetChoice = "global",
        pattern: PatternChoice = "unstructured",
        exclude: str | Iterable[str] = (),
        batches: Batches | None = None,
        loss: Loss | None = None,
        example_input: Any = None,
        generator: torch.Generator | None = None,
        iterations: int | None = None,
    ) -> None:
        self.sparsity, self.score, self.budget, self.pattern = resolve(sparsity, score, budget, pattern)
        self.model, self.example_input = model, example_input
        self.needs: Needs = getattr(self.score, "needs", Needs())
        self.loss = partial(cross_entropy, temperature=self.needs.temperature) if loss is None else loss
        self.requests = scores.requests_of(self.score)
        self.from_data = [request for request in self.requests if request in scores.FROM_DATA]
        self.iterations = check_count("iterations", self.needs.iterations if iterations is None else iterations)
        if self.from_data and batches is None:
            raise ValueError(f"score={score!r} needs data. Pass batches, a few (input, target) pairs.")
        self.batches = list(batches) if self.from_data and isinstance(batches, Iterator) else batches
        self.covered = target_layers(model, exclude)
        self.table = budgets.read_table(budget, model, self.covered) if isinstance(budget, Mapping) else {}
        self.channels: Channels | None = None
        self._fit(pattern)
        self.generator = shared_generator(generator, self.device) if "generator" in self.requests else None
        self._reported = False

    @property
    def device(self) -> torch.device:
        return weight_of(next(iter(self.covered.values()))).device

    def _fit(self, pattern: Any) -> None:
        if isinstance(self.pattern, CoupledChannels):
            with measuring(self.device):
                probe = Probe(self.model, self.covered)
                probe.model.eval()
                self.channels = Channels(probe, self._example(), self.pattern)
            self.misfits = self.channels.misfits
            fitting = {member.name for group in self.channels.groups for member in group.members}
        else:
            self.misfits = {name: why for name, layer in self.covered.items() if (why := self.pattern.misfit(layer))}
            fitting = self.covered.keys() - self.misfits.keys()
        self.layers = {name: layer for name, layer in self.covered.items() if name in fitting}
        if not self.layers:
            reasons = list_reasons(self.misfits) or "\n  All channels are the model's inputs or outputs."
            raise ValueError(f"pattern={pattern!r} fits no layer of this model. Choose another one.{reasons}")

    def _example(self) -> Any:
        if self.example_input is None and self.batches is not None:
            self.example_input = next((split_batch(batch)[0] for batch in self.batches), None)
        return self.example_input

    def masks(self, ramp: Ramp = float) -> Masks:
        """Masks for the model as it is now, at the sparsities that `ramp` makes of the final ones."""
        live = {name: mask for name, layer in self.layers.items() if (mask := mask_of(layer)) is not None}
        weights = {name: weight_of(layer).detach() for name, layer in self.layers.items()}
        flags = {name: any_live(lambda x: ~x.isfinite(), weight, live.get(name)) for name, weight in weights.items()}
        refuse(flags, "Layer {!r} has NaN or infinite weights. Load an earlier checkpoint.")
        with measuring(self.device):
            measure = self._prepare_measurements()
        for done in range(1, self.iterations + 1):
            with measuring(self.device):
                signals = measure(live)
            if done == 1:
                _warn_of_silent_layers(signals)
            values = {}
            for name in self.layers:
                values[name], flags[name] = self._score(name, live.get(name), signals)
            refuse(flags, "The score of layer {!r} holds NaN. Check the score, and the batches and the loss.")
            del signals
            masks = self._select(values, ramp, geometric(done / self.iterations))
            live = {name: mask & live[name] if name in live else mask for name, mask in masks.items()}
        if self.misfits and not self._reported and ramp(self.sparsity) == self.sparsity:
            self._reported = True
            message = f"The pattern does not fit everywhere, so the true sparsity is {self.true_sparsity(masks):.2%}."
            warnings.warn(f"{message} Left whole:{list_reasons(self.misfits)}", MaskWarning, stacklevel=3)
        return masks

    def true_sparsity(self, masks: Masks) -> float:
        """The pruned share of the weights of all covered layers, once they have `masks`."""
        in_force = [masks.get(name, mask_of(layer)) for name, layer in self.covered.items()]
        pruned = sum(mask.numel() - int(mask.count_nonzero()) for mask in in_force if mask is not None)
        return pruned / sum(weight_of(layer).numel() for layer in self.covered.values())

    def _prepare_measurements(self) -> Callable[[Masks], Signals]:
        """A function from the live weights to the derivatives that the score asks for, by kind and layer."""
        for_data = Probe(self.model, self.layers) if self.from_data else None
        for_flow = Probe(self.model, self.layers) if "flow" in self.requests else None
        if for_flow is not None:
            for_flow.linearise()
            example = for_flow.example(self._example())
        for_noise = Probe(self.model, self.layers) if "noise_gradient" in self.requests else None
        if for_noise is not None:
            for_noise.model.eval()
            template = for_noise.example(self._example())

        def measure(live: Masks) -> Signals:
            signals: Signals = {}
            if for_data is not None:
                for_data.narrow(live)
                signals |= for_data.derivatives(self.from_data, self.batches or (), self.loss)
            if for_flow is not None:
                for_flow.narrow(live)
                signals["flow"] = for_flow.flow(example)
            if for_noise is not None:
                for_noise.narrow(live)
                signals["noise_gradient"] = for_noise.noise_gradient(template)
                if self.on_every_rank:  # their rounding and their integer inputs can differ
                    sum_over_ranks(signals["noise_gradient"].values())
            return signals

        return measure

    def _score(self, name: str, live: Tensor | None, signals: Signals) -> tuple[Tensor, Tensor]:
        """The layer's pooled scores, and whether a live weight's is NaN."""
        layer = self.layers[name]
        stored = weight_of(layer).detach()
        weight = apply_mask(stored.to(torch.promote_types(stored.dtype, torch.float32), copy=self.needs.copy), live)
        available = {kind: values[name] for kind, values in signals.items()}
        weight = weight.to(available["flow"].device) if "flow" in available else weight
        offered = {"generator": self.generator, "layer": layer, "name": name, **available}
        score = partial(self.score, **{request: offered[request] for request in self.requests})
        values = score(weight)
        if not isinstance(values, Tensor) or values.shape != weight.shape or values.is_complex():
            found = f"{values.dtype} of shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise ValueError(f"The score of layer {name!r} must be real with shape {tuple(weight.shape)}, not {found}.")
        # In two steps, as MPS gives wrong values where one `to` both moves and converts.
        values = values.detach().to(weight.device).to(torch.float64 if values.dtype.itemsize == 8 else torch.float32)
        live = None if live is None else live.to(values.device)
        has_nan = any_live(torch.isnan, values, live)
        if self.needs.whole_units and isinstance(self.pattern, Tiles):
            values = self.pattern.spread(score(self.pattern.gather(values, layer)).to(values.device), layer)
        return self.pattern.pool(values, live, layer), has_nan

    def _select(self, values: dict[str, Tensor], outer: Ramp, inner: Ramp) -> Masks:
        answer = self.budget(values, inner(outer(self.sparsity)))
        if not isinstance(answer, Mapping) or answer.keys() != values.keys():
            raise ValueError(f"A budget must return a sparsity for each of the layers {listing(values)}, by name.")
        shares = {name: check_share(f"budget[{name!r}]", share, whole=True) for name, share in answer.items()}
        shares |= {name: inner(outer(share)) for name, share in self.table.items()}
        if self.channels is not None:
            return self.channels.select(self.layers, values, shares)
        masks = {}
        for name, layer in self.layers.items():
            weight = weight_of(layer)
            mask = as_mask(self.pattern.select(values.pop(name), shares[name], layer), weight.shape, f"layer {name!r}")
            masks[name] = mask.to(weight.device).expand(weight.shape).contiguous()
        return masks


def list_reasons(reasons: Mapping[str, str]) -> str:
    """A line for each reason, with all the layers that it holds for."""
    layers = defaultdict(list)
    for name, reason in reasons.items():
        layers[reason].append(repr(name))
    return "".join(f"\n  {', '.join(names)}: {reason}" for reason, names in layers.items())


def any_live(is_bad: Callable[[Tensor], Tensor], values: Tensor, live: Tensor | None) -> Tensor:
    """Whether `is_bad`, which passes all finite numbers, holds for a live value. It never waits for a device."""
    if values.is_cpu and (finite := values.sum().isfinite()):  # the quick test: a sum is finite only if every term is
        return ~finite
    return is_bad(apply_mask(values, live)).any()


def refuse(flags: Mapping[str, Tensor], message: str) -> None:
    """Raise `message` with the name of the first layer whose flag is true, after one wait for all of them."""
    for name in compress(flags, read_together(flags.values())):
        raise ValueError(message.format(name))


def _warn_of_silent_layers(signals: Signals) -> None:
    for kind, by_layer in signals.items():
        if kind == "noise_gradient":  # its score falls back on magnitudes
            continue
        flags = read_together(values.any() for values in by_layer.values())
        if silent := [name for name, flag in zip(by_layer, flags, strict=True) if not flag]:
            warnings.warn(
                f"The {kind} is zero throughout {listing(silent)}, so the score cannot rank their weights. They are "
                "unused, or behind a zeroed norm or a saturated gate. Exclude them, or choose another score.",
                MaskWarning,
                stacklevel=4,
            )
