"""Measuring a model through a copy, so that its weights, statistics, gradients and mode cannot change."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.conv.function import effective_weight
from maskconv.masks.layers import Layers, mask_of, weight_of
from maskconv.utils.calling import call, copy_model, kept_random_state, tensors_in, unwrap
from maskconv.utils.distributed import sum_over_ranks
from maskconv.utils.examples import map_floats
from maskconv.utils.private import _BatchNorm, _ConvNd, tree_map_only
from maskconv.utils.transfer import copy_like

Batches = Iterable[Sequence[Any]]
Loss = Callable[[Any, Any], Tensor]
_GUESSED_SIZES = (32, 64, 224, 28)
_NOISE_SAMPLES = 16
_NOISE_ELEMENTS = 2**22  # limits the memory: inputs above 295 pixels get fewer samples


@contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    """Turn autograd on whatever the caller's mode, and give back the random numbers that dropout or a loader draw."""
    with torch.inference_mode(False), torch.enable_grad(), kept_random_state(device):
        yield


def cross_entropy(output: Any, target: Any, temperature: float = 1.0) -> Tensor:
    """The default loss. The factor keeps the gradient's size at any temperature, and changes no ranking."""
    if not isinstance(output, Tensor):
        raise TypeError(f"The model returns {type(output).__name__}, not logits. Pass loss(output, target).")
    return temperature * F.cross_entropy(output / temperature, target)


class Probe:
    """A copy of a model with its masks written into its weights. Make and use it inside `measuring`."""

    def __init__(self, model: nn.Module, layers: Layers) -> None:
        for name, layer in layers.items():
            if "weight" not in layer._parameters:
                raise ValueError(f"Layer {name!r} computes its weight from others. Remove that hook, or exclude it.")
        copies: dict[int, Any] = {}
        self.model = copy_model(unwrap(model), copies)
        self.layers: Layers = {name: copies[id(layer)] for name, layer in layers.items()}
        self.model.requires_grad_(False)
        self.live = {name: mask for name, layer in self.layers.items() if (mask := mask_of(layer)) is not None}
        masked = [module for module in self.model.modules() if isinstance(module, MaskedLayer)]
        for layer in {id(layer.weight): layer for layer in masked}.values():
            layer.weight.copy_(effective_weight(layer.weight, layer.mask, layer.weight_transform))
        for layer in masked:
            layer.set_mask(None)
            layer.gradient_rule = layer.weight_transform = layer.own_conv = None
        for weight in self.weights:
            weight.requires_grad_()

    @property
    def weights(self) -> list[Tensor]:
        return [weight_of(layer) for layer in self.layers.values()]

    def narrow(self, masks: Mapping[str, Tensor]) -> None:
        """Prune the copy further."""
        for name, mask in masks.items():
            weight = weight_of(self.layers[name]).detach()
            self.live[name] = mask.to(weight.device)
            weight.masked_fill_(~self.live[name], 0)

    def example(self, given: Any) -> Any:
        """The model's input, on its device and in its dtype. If none is `given`, an image that it accepts."""
        like = self.weights[0]
        if given is not None:
            return copy_like(given, like)
        failure = None
        first = next((module for module in self.model.modules() if isinstance(module, _ConvNd | nn.Linear)), None)
        if isinstance(first, _ConvNd):
            sizes = _GUESSED_SIZES if len(first.kernel_size) < 3 else _GUESSED_SIZES[:1]
            shapes = [(1, first.in_channels, *[size] * len(first.kernel_size)) for size in sizes]
        else:
            shapes = [] if first is None else [(1, first.in_features)]
        for shape in shapes:
            try:
                with torch.no_grad():
                    self.model(like.new_ones(shape))
            except Exception as error:  # models refuse a size in every conceivable way
                failure = error
            else:
                return like.new_ones(shape)
        raise ValueError(
            f"This method has to run the model, which took none of the input shapes {shapes}. Pass example_input."
        ) from failure

    def linearise(self) -> None:
        """Prepare for `flow`. Products along deep paths overflow float32, and ReLU6 would cut them off."""
        device = self.weights[0].device
        self.model.eval().to("cpu" if device.type == "mps" else device).double()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.is_floating_point():
                tensor.detach().abs_()
        for module in self.model.modules():
            if isinstance(module, nn.ReLU6):
                module.max_val = torch.finfo(torch.float64).max

    def flow(self, example: Any) -> dict[str, Tensor]:
        """The gradient of the summed output for one input of ones."""

        def run(samples: slice) -> Any:
            return call(self.model, map_floats(torch.ones_like, tree_map_only(Tensor, lambda x: x[samples], example)))

        try:
            output = run(slice(1))
        except Exception:  # the batch size is written into the model, or an input has no batch axis
            output = run(slice(None))
        outputs = [output for output in tensors_in(output) if output.is_floating_point()]
        if not outputs:
            raise ValueError(
                "SynFlow needs an output of real numbers, and this model returns none. Choose another score."
            )
        total = torch.stack([output.sum() for output in outputs]).sum()
        return dict(zip(self.layers, self._gradients(total), strict=True))

    def noise_gradient(self, example: Any) -> dict[str, Tensor]:
        """The gradient of a random projection of the output, for seeded noise in the shape of `example`.

        Batch norms take the noise's own statistics, which puts each channel in the range that it has on real data.
        """
        sizes = [x[:1].numel() for x in tensors_in(example) if x.is_floating_point()]
        samples = min(_NOISE_SAMPLES, max(2, _NOISE_ELEMENTS // max([self._first_input_size(example), *sizes])))
        for module in self.model.eval().modules():
            if isinstance(module, _BatchNorm):
                module.training, module.momentum = bool(sizes), 0.0  # repeated integers may have no variance
        try:
            value = self._project_noise(example, samples)
        except Exception:  # the batch size is written into the model, or an input has no batch axis
            self.model.eval()
            value = self._project_noise(example, None)
        # Noise can overflow half precision or leave a function's domain. Such a layer counts as having no gradient.
        gradients = [_widened(gradient).where(gradient.isfinite().all(), 0) for gradient in self._gradients(value)]
        return dict(zip(self.layers, gradients, strict=True))

    def _first_input_size(self, example: Any) -> int:
        """The elements of one sample at the first convolution. A detector enlarges its images before that."""
        size = 1

        def stop(layer: Any, args: Any) -> None:
            nonlocal size
            size = args[0].shape[-len(layer.kernel_size) - 1 :].numel()
            raise StopIteration

        with ExitStack() as hooks, suppress(Exception), torch.no_grad():
            for module in self.model.modules():
                if isinstance(module, _ConvNd):
                    hooks.enter_context(module.register_forward_pre_hook(stop))
            call(self.model, map_floats(torch.clone, example))
        return size

    def _project_noise(self, example: Any, samples: int | None) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def draw(x: Tensor) -> Tensor:
            x = x.clone() if samples is None else x[torch.arange(samples, device=x.device) % len(x)]
            return _noise_like(x, generator) if x.is_floating_point() else x

        return random_projection(call(self.model, tree_map_only(Tensor, draw, example)), generator)

    def derivatives(self, wanted: Sequence[str], batches: Batches, loss: Loss) -> dict[str, dict[str, Tensor]]:
        """Those of `gradient`, `squared_gradient` and `hessian_gradient` that are `wanted`, each by layer."""

        def times_hessian(value: Tensor) -> Sequence[Tensor]:
            pairs = zip(self._gradients(value, create_graph=True), direction, strict=True)
            return self._gradients(torch.stack([(gradient * along).sum() for gradient, along in pairs]).sum())

        found = {}
        if "squared_gradient" in wanted:
            found["squared_gradient"] = self._mean(
                lambda value: [_widened(gradient).square() for gradient in self._gradients(value)], batches, loss
            )
        if "gradient" in wanted or "hessian_gradient" in wanted:
            found["gradient"] = self._mean(self._gradients, batches, loss)
        if "hessian_gradient" in wanted:
            direction = [gradient * self.live.get(name, 1) for name, gradient in found["gradient"].items()]
            found["hessian_gradient"] = self._mean(times_hessian, batches, loss)
        return {kind: values for kind, values in found.items() if kind in wanted}

    def _gradients(self, value: Tensor, create_graph: bool = False) -> Sequence[Tensor]:
        if not value.requires_grad:
            return [torch.zeros_like(weight) for weight in self.weights]
        return torch.autograd.grad(value, self.weights, create_graph=create_graph, materialize_grads=True)

    def _mean(self, of: Callable[[Tensor], Sequence[Tensor]], batches: Batches, loss: Loss) -> dict[str, Tensor]:
        """The mean `of` each batch's loss over the batches of all ranks, weighted by their sizes."""
        totals = [_widened(torch.zeros_like(weight)) for weight in self.weights]
        device = totals[0].device
        examples = torch.zeros((), dtype=torch.int64, device=device)
        for batch in batches:
            input, target = tree_map_only(Tensor, lambda x: x.to(device, copy=True), split_batch(batch))
            size = next((len(x) for x in tensors_in(input)), 1)
            for total, part in zip(totals, of(loss(call(self.model, input), target)), strict=True):
                total.add_(part, alpha=size)
            examples += size
        sum_over_ranks([examples, *totals])
        if examples == 0:
            raise ValueError("batches is empty. Give at least one (input, target) pair.")
        return {name: total.div_(examples) for name, total in zip(self.layers, totals, strict=True)}


def random_projection(output: Any, generator: torch.Generator) -> Tensor:
    """A model's output along a random direction. Its gradient tells what matters to the output, without a loss."""
    terms = ((_widened(x) * _noise_like(x, generator)).sum() for x in tensors_in(output) if x.requires_grad)
    return sum(terms, torch.zeros(())).real


def _noise_like(like: Tensor, generator: torch.Generator) -> Tensor:
    return copy_like(torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu"), like)


def split_batch(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError("batches must hold (input, target) pairs. For a single batch, write [(input, target)].")
    return batch[0], batch[1]


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
