"""Making a physically smaller stock model that computes what a masked one does."""

import copy
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from maskconv.surgery.channels import WeightLayer, add_bias, replace_tensor, update_sizes
from maskconv.surgery.convert import restore
from maskconv.surgery.shrink.folding import fold_constants
from maskconv.surgery.shrink.removal import Removal, UntraceableModel, find_removals, with_removals
from maskconv.utils.calling import Model, copy_model
from maskconv.utils.examples import Example, check_arguments, map_floats, outputs_on, relative_difference

_NO_FREE_CHANNEL = (
    "Scattered zeros free none, nor does a dead filter whose constant output reaches a padded convolution or a "
    'layer norm. Prune with pattern="channel" to get a model that shrinks.'
)


class NothingToShrink(UserWarning):
    """No channel of the model can be removed without changing its outputs."""


def shrink(model: Model, example_input: Example) -> Model:
    """A stock copy of `model` without the channels that have no effect in evaluation mode. `model` is not changed.

    A channel goes if no layer reads it, or if it is a constant that its readers can take into their biases (a layer
    without a bias then gets one). Each step is tested on `example_input` and on noise of its shape, and one that
    changes the outputs is not taken. If nothing can go, it warns with `NothingToShrink` and returns a full-size copy.
    """
    check_arguments(model, example_input)
    with torch.inference_mode(False):
        stock = _stock_copy(model)
        generator = torch.Generator().manual_seed(0)
        noise = map_floats(lambda tensor: torch.randn(tensor.shape, generator=generator).to(tensor), example_input)
        probes = [example_input, noise]
        expected = outputs_on(stock, probes[:1])
        if not expected or any(output.isnan().any() for output in expected):
            raise ValueError(
                "The model gives NaN, or no tensor, for this example, so a smaller model cannot be checked against it. "
                "Pass a real input, and look for NaN in the weights."
            )
        expected += outputs_on(stock, probes[1:])
        small, reason = stock, _NO_FREE_CHANNEL
        try:
            # Removing a filter can leave unread the channels that it alone read.
            while (smaller := _shrink_once(small, probes, expected)) is not None:
                small = smaller
        except UntraceableModel as error:
            reason = f"Torch-Pruning cannot follow its channels ({error.__cause__!r}). Shrink its parts one by one."
    if small is stock:
        warnings.warn(f"No channel of the model can be removed. {reason}", NothingToShrink, stacklevel=2)
    return small


def load_shrunk(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Load the `state_dict` of a shrunk model into a stock model of the full size, in place, and return the model."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state_dict, not {type(state_dict).__name__}. Read it with torch.load first.")
    _refuse_other_networks(model, state_dict)
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, WeightLayer) and prefix + "bias" in state_dict:
            add_bias(module)
        for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if state_dict.get(prefix + key, tensor).shape != tensor.shape:
                replace_tensor(module, key, state_dict[prefix + key])
        update_sizes(module)
    model.load_state_dict(state_dict)
    return model


def _refuse_other_networks(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    own = model.state_dict()
    problems = [f"it lacks {key}" for key in own if key not in state_dict]
    for key, value in state_dict.items():
        if key not in own:
            if not (key.endswith("bias") and key.removesuffix("bias") + "weight" in own):
                problems.append(f"the model lacks {key}")
        elif isinstance(value, Tensor) and not _is_cut_from(value.shape, own[key].shape):
            problems.append(f"{key} has shape {tuple(value.shape)}, and {tuple(own[key].shape)} in the model")
    if problems:
        listed = "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")
        raise ValueError(
            f"The state_dict is not a shrunk form of this model: {listed}. Build the model as for training."
        )


def _is_cut_from(shape: torch.Size, full: torch.Size) -> bool:
    return len(shape) == len(full) and shape[2:] == full[2:] and all(a <= b for a, b in zip(shape, full, strict=True))


def _stock_copy(model: Model) -> Model:
    """A copy with its masks written into its weights, be they ours or `torch.nn.utils.prune`'s."""
    stock = restore(copy_model(model))
    for module in stock.modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    return stock


def _shrink_once(model: Model, probes: list[Example], expected: list[Tensor]) -> Model | None:
    """A smaller copy of `model` that gives `expected`, if there is one."""
    folded = copy.deepcopy(model)
    if fold_constants(folded, probes[0]) and _gives(folded, probes, expected):
        model = folded
    if not (removals := find_removals(model, probes[0])):
        return None
    exact = _exact_removals(model, removals, probes)
    small = with_removals(model, exact)
    return small if exact and _gives(small, probes, expected) else None


def _exact_removals(model: nn.Module, removals: list[Removal], probes: list[Example]) -> list[Removal]:
    """Those of `removals` that leave the outputs alone, found by bisection."""
    # In float32, a wrong cut in a branch with a small gain would pass for rounding.
    try:
        precise, inputs = copy.deepcopy(model).double(), map_floats(Tensor.double, probes)
        expected = outputs_on(precise, inputs)
    except (RuntimeError, TypeError):  # the model or its device cannot work in float64
        precise, inputs = model, probes
        expected = outputs_on(precise, inputs)
    exact: list[Removal] = []
    pending = [removals]
    while pending:
        trial = pending.pop()
        try:
            passed = _gives(with_removals(precise, exact + trial), inputs, expected)
        except Exception:  # a forward with its channel counts written into it fails in a way of its own
            passed = False
        if passed:
            exact += trial
        elif len(trial) > 1:
            pending += [trial[: len(trial) // 2], trial[len(trial) // 2 :]]
    return exact


def _gives(model: nn.Module, probes: list[Example], expected: list[Tensor]) -> bool:
    return relative_difference(outputs_on(model, probes), expected) <= _tolerance(expected)


def _tolerance(outputs: list[Tensor]) -> float:
    """What another order of summation may change, as a share of the largest output."""
    tolerances = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
    # cuDNN rounds float32 products to ten bits by default.
    return max(
        tolerances.get(torch.float16 if output.is_cuda and output.dtype == torch.float32 else output.dtype, 0.0)
        for output in outputs
    )
