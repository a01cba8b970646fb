"""A frozen copy of a model with its calibration data, which poses each layer's problem and measures a change."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from maskconv.compression.calls import Call
from maskconv.compression.outputs import Yardstick
from maskconv.compression.passes import Passes
from maskconv.compression.patches import as_matrix, from_matrix, sample_outputs, sample_patches
from maskconv.compression.progress import counted
from maskconv.compression.samples import batches_for, explaining_batches, read_inputs, run, sample_count
from maskconv.compression.sites import find_sites
from maskconv.compression.solver import Pair, Problem, Select
from maskconv.compression.tape import agree
from maskconv.conv import MaskedLayer
from maskconv.masks.channels.attention import split_attention
from maskconv.masks.layers import get_masks, listing, set_masks
from maskconv.masks.patterns import Pattern, filter_shape
from maskconv.surgery.classes import stock_class
from maskconv.surgery.convert import convert, restore, select_layers
from maskconv.surgery.shrink.folding import editable_layers
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import copy_model, kept_random_state, tensors_in, unwrap

_WAITING_BYTES = 2e9  # of activations in the passes that wait, which limits the samples at a layer
_PROBE_SAMPLES, _PROBE_ELEMENTS = 64, 2**21  # the model runs on either of these for each layer
_DRAWS = 128  # samples for the importances, each with a random direction of its own
_RERUN_SAMPLES = 256  # at least, where the model must run again for each layer
_CHUNK = 2048  # patches that are summed at once


@contextmanager
def studying(model: nn.Module) -> Iterator[None]:
    """No gradients and full precision, whatever the caller's mode. The random state is as before afterwards."""
    check_module(model)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers that have not run yet. Load its trained weights first.")
    devices = {parameter.device for parameter in model.parameters()}
    with torch.inference_mode(False), torch.no_grad(), kept_random_state(*devices), ExitStack() as stack:
        for device in devices - {torch.device("meta")}:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class Study:
    """Make and use it inside `studying`. The arguments are those of `compress`, and `heads` masks all of attention.

    Attributes:
        frozen: The frozen layers of a model that has trainable ones. They join `exclude`.
        masked: A converted copy, in whose masks every zero is pruned.
        model: The same with stock layers, which is the one that runs.
        layers: Those of its layers whose weights can be fitted, in the order of their calls.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        exclude: list[str],
        linear: bool,
        samples: int | None,
        progress: bool,
        heads: bool = False,
    ) -> None:
        self.frozen = _frozen_layers(unwrap(model), exclude, linear)
        self.exclude, self.progress = [*exclude, *self.frozen], progress
        self.masked = convert(copy_model(unwrap(model)), self.exclude, linear=linear, kernel="dense")
        # An attention's projections become layers. Those of its input can have masks only if whole heads go.
        chosen = select_layers(self.masked, self.exclude, linear=True)
        split_attention(self.masked, lambda name: f"{name}.out_proj".lstrip(".") in chosen)
        if heads:
            convert(self.masked, self.exclude, linear=linear)
        self.masked.eval()  # a model's own `train` may return nothing
        set_masks(self.masked.requires_grad_(False), get_masks(self.masked))
        self.model = as_stock(self.masked)
        self.inputs = read_inputs(batches, samples, self.model)
        self._probes = min(
            batches_for(self.inputs, _PROBE_SAMPLES),
            batches_for(self.inputs, _PROBE_ELEMENTS, lambda input: sum(map(Tensor.numel, tensors_in(input)))),
            max(1, len(self.inputs) // 2),
        )
        with explaining_batches():
            outputs = [[x.clone() for x in tensors_in(run(self.model, input))] for input in self.inputs[: self._probes]]
        self._yardstick = Yardstick(outputs)
        if not agree(outputs[0], tensors_in(run(self.model, self.inputs[0]))):
            _refuse_memory(self.model, self.masked)
        self.sites = find_sites(self.model, self.inputs[: batches_for(self.inputs, _DRAWS)], self._yardstick)
        plain = {layer for layer in editable_layers(self.model) if not isinstance(layer, MaskedLayer)}
        chosen = select_layers(self.model, self.exclude, linear=True)
        self.layers: dict[str, Any] = {
            name: chosen[name] for name, site in self.sites.items() if site.regular and chosen.get(name) in plain
        }
        for name, layer in self.layers.items():
            if isinstance(masked := self.masked.get_submodule(name), MaskedLayer) and not layer.weight.all():
                masked.set_mask(layer.weight != 0)

    def problems(
        self, names: Iterable[str], label: str, pruned: nn.Module | None = None, sums: bool = False
    ) -> Iterator[tuple[str, Problem]]:
        """Each layer's problem in turn. With `pruned`, a copy of `model`, the patches are what that delivers by then.

        With `sums`, a layer that ends a residual branch also makes up for the error of its shortcut.
        The first samples are held out: to check a fit, or else to measure the model's error.
        """
        wanted = set(names)
        models = [self.model] if pruned is None else [pruned, self.model]
        passes = [Passes(model, self.inputs) for model in models]
        self._passes = passes[-1]
        try:
            for name in counted([name for name in self.layers if name in wanted], label, self.progress, self._work):
                layer, site = self.layers[name], self.sites[name]
                weight = as_matrix(layer.weight, layer).to(torch.float32, copy=True)
                patches = max(2048, weight.shape[2]) * 4 * len(models)
                batches = range(self._batches_at(name, patches, len(models)))
                if pruned is None and len(batches) > self._probes:
                    batches = batches[self._probes :]
                # Rows that the pruned model picks are not the dense one's, so it is compared with itself there.
                copies: list[Any] = [model.get_submodule(name) for model in models]
                sources = [(each, own.weight) for each, own in zip(passes, copies, strict=True)]
                unseen: list[Pair] = []
                sources = sources[: 2 - site.picked]
                pairs = self._pairs(sources, batches, patches, None if pruned is None else unseen, sums)
                centred, changed = self._is_centred(name), pruned is not None
                yield name, Problem(weight, _in_chunks(pairs), site.importance, centred, unseen, changed)
        finally:
            del self._passes

    def _work(self, name: str) -> float:
        """Roughly, in multiply-accumulates: the passes through the layer, its covariance and its solution."""
        outputs, inputs, taps = filter_shape(self.layers[name])
        site, entries = self.sites[name], inputs * taps
        patches = min(site.positions * len(self.inputs), 8 * max(2048, entries))
        return 3 * site.macs * len(self.inputs) + entries**2 * (patches + 30 * outputs) + 1e9

    def _batches_at(self, name: str, patches: int, models: int) -> int:
        """Late layers have few positions and need many samples. Their activations are small enough for that."""
        held, names = self._passes.tape(0).held, list(self.layers)
        if id(self.layers[name].weight) not in held:
            enough = math.ceil(patches / max(self.sites[name].positions, 1))
            return min(len(self.inputs), max(enough, batches_for(self.inputs, _RERUN_SAMPLES)))
        most = max(held.get(id(self.layers[later].weight), 0) for later in names[names.index(name) :])
        room = _WAITING_BYTES / (models * most) * _bytes(self.inputs[0])
        fitting = sum(total <= room for total in itertools.accumulate(map(_bytes, self.inputs)))
        return max(fitting, batches_for(self.inputs, 2))  # one sample is held out

    def _pairs(
        self, sources: list[tuple[Passes, Tensor]], batches: range, patches: int, unseen: list[Pair] | None, sums: bool
    ) -> Iterator[Pair]:
        """About so many patches from all calls in `batches`. Those of the first samples go to `unseen` instead."""
        samples = sum(sample_count(self.inputs[batch]) for batch in batches)
        waiting = held_out = 0 if unseen is None else min(64, max(1, samples // 16))
        for batch in batches:
            arrived = [passes.calls(batch, weight) for passes, weight in sources]
            size = sample_count(self.inputs[batch])
            held, waiting = min(size, waiting), max(0, waiting - size)
            alike = [[call.input.shape for call in calls] for calls in (arrived[0], arrived[-1])]
            lack = _shortcut_error(sources, batch) if sums else None
            values = sum(call.input.numel() for call in arrived[0])
            for seed, calls in enumerate(zip(*arrived[: 1 + (alike[0] == alike[1])], strict=True), start=1000 * batch):
                share = calls[0].input.numel() / max(values, 1)
                if held and share and unseen is not None:
                    count = math.ceil(_CHUNK * share * held / held_out)
                    unseen.append(_sample(calls, lack, count, seed, (0, held / size)))
                if held < size and share:
                    count = math.ceil(patches * share * (size - held) / (samples - held_out))
                    yield _sample(calls, lack, count, seed, (held / size, 1))

    def _is_centred(self, name: str) -> bool:
        return self.layers[name].bias is not None or self.sites[name].mean is not None

    def live(self, name: str) -> Tensor:
        """Which of a layer's weights may stay. A zero counts as pruned, as it is in a restored or exported model."""
        return self.layers[name].weight != 0

    def selector(self, name: str, pattern: Pattern) -> Select:
        layer, live = self.layers[name], None if (kept := self.live(name)).all() else kept

        def select(scores: Tensor, sparsity: float) -> Tensor:
            mask = pattern.select(pattern.pool(from_matrix(scores, layer), live, layer), sparsity, layer)
            return as_matrix(mask if live is None else mask & live, layer).bool()

        return select

    def offset(self, name: str, problem: Problem, weight: Tensor) -> Tensor:
        """What can be added to each filter's output to make up for the mean error of `weight`."""
        return problem.offset(weight) * self._is_centred(name)

    def write(self, model: nn.Module, name: str, weight: Tensor, offset: Tensor) -> None:
        """Give the layer `name` of `model`, or of a copy of it, a solution of its problem."""
        for tensor, value in self._changes(model, name, weight, offset):
            tensor.copy_(value)

    def error_with(self, name: str, problem: Problem, weight: Tensor) -> float:
        """The squared error of the model's output, as a share of its variance, if this layer alone has `weight`.

        Ask while `problems` waits at the layer.
        """
        with ExitStack() as undo:
            for tensor, value in self._changes(self.model, name, weight, self.offset(name, problem, weight)):
                undo.callback(tensor.copy_, tensor.clone())
                tensor.copy_(value)
            changed = self.layers[name].weight
            return self._yardstick.error([self._passes.outputs(batch, changed) for batch in range(self._probes)])

    def _changes(self, model: nn.Module, name: str, weight: Tensor, offset: Tensor) -> list[tuple[Tensor, Tensor]]:
        layer: Any = model.get_submodule(name)
        changes = [(layer.weight, from_matrix(weight, layer))]
        if layer.bias is not None:
            changes.append((layer.bias, layer.bias + offset))
        elif (mean := self.sites[name].mean) is not None:
            changes.append((model.get_buffer(mean), model.get_buffer(mean) - offset))
        return changes


def as_stock(model: nn.Module) -> nn.Module:
    """A copy in which the masked layers that compute nothing of their own are stock layers."""
    model = copy_model(model)
    for layer in model.modules():
        plain = isinstance(layer, MaskedLayer) and layer.weight_transform is None and layer.own_conv is None
        if plain and stock_class(type(layer)) is not None and not list(layer.children()):
            restore(layer)
    return model


def _frozen_layers(model: nn.Module, exclude: list[str], linear: bool) -> list[str]:
    """Among trainable layers, a frozen one holds constants, as a box decoder or a Fourier front end does."""

    def trains(layer: nn.Module) -> bool:
        return any(parameter.requires_grad for parameter in layer.parameters())

    if not any(map(trains, select_layers(model, exclude, linear=linear).values())):
        return []
    return [name for name, layer in select_layers(model, exclude, linear=True).items() if not trains(layer)]


def _refuse_memory(model: nn.Module, unused: nn.Module) -> NoReturn:
    """A model that remembers its last call cannot be compared with itself. `unused` is a copy that never ran."""

    def state(model: nn.Module) -> dict[str, list[Tensor]]:
        return {
            f"{prefix}.{name}".lstrip("."): tensors_in(value)
            for prefix, module in model.named_modules()
            for name, value in (vars(module) | module._buffers).items()
            if name not in ("_parameters", "_buffers", "_modules")
        }

    before = state(unused)
    names = [name for name, tensors in state(model).items() if not agree(tensors, before.get(name, []))]
    kept = f"keeps state in {listing(names)}" if names else "has a counter or a random generator of its own"
    raise ValueError(
        f"The model gives another output when it gets the same batch again: it {kept}. "
        "Wrap it in a module whose forward resets that, and then takes a whole sequence."
    )


def _bytes(input: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(input))


def _shortcut_error(sources: list[tuple[Passes, Tensor]], batch: int) -> tuple[Tensor, Tensor] | None:
    """What the pruned model's shortcut lacks, and the factors that turn this into each filter's output."""
    found = [shortcut for passes, weight in sources if (shortcut := passes.shortcut(batch, weight)) is not None]
    if len(found) != 2 or found[0][0].shape != found[1][0].shape:
        return None
    (pruned, _), (dense, factors) = found
    # A filter that its norm all but silences would need huge weights.
    squares = factors.float().square()
    return dense - pruned, (factors / (squares + 0.01 * squares.mean())).nan_to_num()


def _sample(
    calls: tuple[Call, ...], lack: tuple[Tensor, Tensor] | None, count: int, seed: int, part: tuple[float, float]
) -> Pair:
    found = [sample_patches(call, count, seed, part) for call in calls]
    if lack is None or (gain := sample_outputs(calls[0], lack[0], count, seed, part)) is None:
        return found[0], found[-1]
    return found[0], found[-1], gain * lack[1].expand(len(gain) * gain.shape[2]).reshape(len(gain), 1, -1)


def _in_chunks(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Small batches give few patches each, and a product of those would wait for the memory."""
    pending = iter(pairs)
    while True:
        chunk, count = [], 0
        for pair in pending:
            chunk.append(pair)
            if (count := count + pair[0].shape[1]) >= _CHUNK:
                break
        if not count:
            return
        yield tuple(torch.cat(parts, 1) for parts in zip(*chunk, strict=False))
