"""A frozen copy of a model with its calibration data, which poses each layer's problem and measures a change."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.passes import Passes
from maskconv.compression.patches import as_matrix, from_matrix, sample_patches
from maskconv.compression.progress import counted
from maskconv.compression.samples import explaining_batches, for_model, in_pieces, sample_count
from maskconv.compression.sites import find_sites
from maskconv.compression.solver import Problem, Select
from maskconv.masks.layers import get_masks, mask_of, set_masks
from maskconv.masks.patterns import Pattern
from maskconv.surgery.classes import has_own_forward
from maskconv.surgery.convert import convert, select_layers
from maskconv.surgery.shrink.folding import editable_layers
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import call, copy_model, kept_random_state, tensors_in, unwrap

_PAUSED_BYTES = 2e9  # of activations in the passes that wait, which limits the samples at a layer
_PROBE_SAMPLES = 64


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
    """Make and use it inside `studying`. The arguments are those of `compress`."""

    def __init__(self, model: nn.Module, inputs: list[Any], exclude: list[str], linear: bool, progress: bool) -> None:
        self.model = convert(copy_model(unwrap(model)), exclude, linear=linear, kernel="dense")
        self.model.eval()  # a model's own `train` may return nothing
        set_masks(self.model.requires_grad_(False), get_masks(self.model))
        self.inputs, self.progress = list(in_pieces(inputs)), progress
        self.probe = self.inputs[0][:_PROBE_SAMPLES] if isinstance(self.inputs[0], Tensor) else self.inputs[0]
        with explaining_batches():
            self._expected = self._outputs()
        if not len(self._expected):
            raise ValueError(
                "The model must return floating-point tensors, such as logits, or a tuple or dict of them."
            )
        if not self._expected.isfinite().all() or not self._expected.any():
            raise ValueError("The model's output is zero or not finite on these batches. Check them and the weights.")
        self.sites = find_sites(self.model, self.inputs)
        plain = {
            layer
            for layer in editable_layers(self.model)
            if not has_own_forward(type(layer)) and getattr(layer, "weight_transform", None) is None
        }
        chosen = select_layers(self.model, exclude, linear=True)
        # The layers whose weights can be fitted, in the order of their calls.
        self.layers: dict[str, Any] = {name: chosen[name] for name in self.sites if chosen.get(name) in plain}

    def problems(
        self, names: Iterable[str], label: str, pruned: nn.Module | None = None
    ) -> Iterator[tuple[str, Problem]]:
        """Each layer's problem in turn. With `pruned`, the patches are what that model delivers by then."""
        wanted = set(names)
        names = [name for name in self.layers if name in wanted]
        models = [self.model] if pruned is None else [pruned, self.model]
        # A survey leaves out the samples on which it measures, as the error is lower on those that were fitted.
        inputs = self.inputs[1:] if pruned is None and len(self.inputs) > 1 else self.inputs
        with ExitStack() as stack:
            passes = [stack.enter_context(Passes(model, map(model.get_submodule, names), inputs)) for model in models]
            for name in counted(names, label, self.progress):
                count = self._passes_that_fit(name)
                arrived = [
                    each.inputs_of(model.get_submodule(name), count) for each, model in zip(passes, models, strict=True)
                ]
                layer, site = self.layers[name], self.sites[name]
                weight = as_matrix(layer.weight, layer).to(torch.float32, copy=True)
                patches = max(2048, weight.shape[2]) * (4 if pruned is None else 8)
                pairs = _patch_pairs(layer, arrived[0], arrived[-1], patches)
                problem = Problem(weight, pairs, site.importance, site.norm is not None or layer.bias is not None)
                del arrived, pairs
                yield name, problem

    def _passes_that_fit(self, name: str) -> int:
        """Late layers have few positions and need many samples. Their activations are small enough for that."""
        later = list(self.sites.values())[list(self.sites).index(name) :]
        held = 4 * max(site.bytes for site in later) * sample_count(self.inputs[0])  # two models, with shortcuts
        return max(2, int(_PAUSED_BYTES // max(held, 1)))

    def selector(self, name: str, pattern: Pattern) -> Select:
        layer = self.layers[name]
        live = mask_of(layer)

        def select(scores: Tensor, sparsity: float) -> Tensor:
            mask = pattern.select(pattern.pool(from_matrix(scores, layer), live, layer), sparsity, layer)
            return as_matrix(mask if live is None else mask & live, layer).bool()

        return select

    def write(self, model: nn.Module, name: str, problem: Problem, weight: Tensor) -> None:
        """Give the layer `name` of `model` a solution of its problem."""
        model.load_state_dict(self._changes(name, problem, weight), strict=False)

    def error_with(self, name: str, problem: Problem, weight: Tensor) -> float:
        """The squared error of the model's output, as a share of its square, if this layer alone has `weight`."""
        changes = self._changes(name, problem, weight)
        kept = {key: self.model.state_dict()[key].clone() for key in changes}
        self.model.load_state_dict(changes, strict=False)
        try:
            return self._error()
        finally:
            self.model.load_state_dict(kept, strict=False)

    def _error(self) -> float:
        outputs = self._outputs()
        if outputs.shape != self._expected.shape:  # a detector may find other objects
            return 1.0
        return float((outputs - self._expected).square().sum() / self._expected.square().sum())

    def _changes(self, name: str, problem: Problem, weight: Tensor) -> dict[str, Tensor]:
        layer, norm = self.layers[name], self.sites[name].norm
        changes = {f"{name}.weight": from_matrix(weight, layer)}
        if layer.bias is not None:
            changes[f"{name}.bias"] = layer.bias + problem.offset(weight)
        elif norm is not None:
            changes[f"{norm}.running_mean"] = self.model.get_buffer(f"{norm}.running_mean") - problem.offset(weight)
        return {key.lstrip("."): value for key, value in changes.items()}

    def _outputs(self) -> Tensor:
        outputs = tensors_in(call(self.model, for_model(self.probe, self.model)))
        return torch.cat([x.flatten().float() for x in outputs if x.is_floating_point()] or [torch.empty(0)])


def _patch_pairs(
    layer: Any, inputs: list[Tensor | None], dense_inputs: list[Tensor | None], count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    for seed, (input, dense) in enumerate(zip(inputs, dense_inputs, strict=True)):
        if input is not None and dense is not None and input.numel():
            each = -(-count // len(inputs))
            patches = sample_patches(layer, input, each, seed)
            paired = dense is not input and dense.shape == input.shape  # a pruned detector may pick other regions
            yield patches, sample_patches(layer, dense, each, seed) if paired else patches
