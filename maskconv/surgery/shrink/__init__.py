"""Making a physically smaller stock model that computes what a masked one does."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from maskconv.masks.channels.cutting import WeightLayer, add_bias, live_channels, replace_tensor, update_sizes
from maskconv.masks.channels.graph import Graph
from maskconv.masks.layers import listing
from maskconv.masks.make import MaskWarning, list_reasons
from maskconv.surgery.convert import restore
from maskconv.surgery.shrink.checking import Reference
from maskconv.surgery.shrink.removal import Removal, dead_filters_left, survey, with_removals
from maskconv.utils.calling import Model, copy_model, unwrap
from maskconv.utils.examples import Example, check_arguments, map_floats, outputs_on

_NO_FREE_CHANNEL = (
    "Scattered zeros free none, nor does a dead filter whose constant output reaches a padded convolution or a "
    'layer norm. Prune with pattern="channel" to get a model that shrinks.'
)


class NothingToShrink(UserWarning):
    """No channel of the model can be removed without changing its outputs."""


def shrink(model: Model, example_input: Example, *, exact: bool = True) -> Model:
    """A stock copy of `model` without the channels that have no effect in evaluation mode. `model` is not changed.

    A channel goes if no layer reads it, or if it is a constant that its readers can take into their biases (a layer
    without a bias then gets one). The result is tested on `example_input` and on noise of its shape. A `MaskWarning`
    names the layers that keep dead filters. If nothing can go, it warns with `NothingToShrink` and returns a full copy.

    With `exact=False`, dead and unread channels go even if that changes the outputs, as it does under a layer norm.
    """
    check_arguments(model, example_input)
    with torch.inference_mode(False):
        small = stock = _stock_copy(model)
        outputs = outputs_on(stock, [example_input])
        if not outputs or any(output.isnan().any() for output in outputs):
            raise ValueError(
                "The model gives NaN, or no tensor, for this example, so a smaller model cannot be checked against it. "
                "Pass a real input, and look for NaN in the weights."
            )
        generator = torch.Generator().manual_seed(0)
        noise = map_floats(lambda tensor: torch.randn(tensor.shape, generator=generator).to(tensor), example_input)
        left: dict[str, str] = {}
        reason = _NO_FREE_CHANNEL
        while _has_dead_channels(small):  # removing a filter can leave unread the channels that it alone read
            try:
                graph, removals = survey(small, example_input, exact)
            except Exception as error:  # a model can defeat the trace in no particular way
                reason = f"Its channels cannot be followed ({error!r}). Shrink its parts one by one."
                break
            if not removals:
                smaller = small
            elif exact:
                smaller = _with_harmless_removals(small, removals, Reference(small, graph, [example_input, noise]))
            else:
                smaller = with_removals(small, removals)
            # After a second inexact round, `load_shrunk` could arrive at other groups in a group norm.
            if smaller is small or not exact:
                left, small = dead_filters_left(small, graph), smaller
                break
            small = smaller
    named = f" These layers keep filters of zeros:{list_reasons(left)}" if left else ""
    if small is stock:
        warnings.warn(f"No channel of the model can be removed. {reason}{named}", NothingToShrink, stacklevel=2)
        return small
    if left:
        warnings.warn(f"Not every dead channel can be removed.{named}", MaskWarning, stacklevel=2)
    _warn_of_unseen_heads(small, graph)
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
    filters = {f"{name}.weight".lstrip(".") for name, layer in model.named_modules() if isinstance(layer, WeightLayer)}
    problems = [f"it lacks {key}" for key in own if key not in state_dict]
    for key, value in state_dict.items():
        if key not in own:
            if not (key.endswith("bias") and key.removesuffix("bias") + "weight" in own):
                problems.append(f"the model lacks {key}")
        elif isinstance(value, Tensor) and not _is_cut_from(value.shape, own[key].shape, key in filters):
            problems.append(f"{key} has shape {tuple(value.shape)}, and {tuple(own[key].shape)} in the model")
    if problems:
        listed = "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")
        raise ValueError(
            f"The state_dict is not a shrunk form of this model: {listed}. Build the model as for training."
        )


def _is_cut_from(shape: torch.Size, full: torch.Size, has_taps: bool) -> bool:
    fits = len(shape) == len(full) and all(a <= b for a, b in zip(shape, full, strict=True))
    return fits and (not has_taps or shape[2:] == full[2:])


def _stock_copy(model: Model) -> Model:
    """A copy with its masks written into its weights, be they ours or `torch.nn.utils.prune`'s."""
    stock = restore(copy_model(model))
    for module in stock.modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    return stock


def _has_dead_channels(model: nn.Module) -> bool:
    layers = [module for module in model.modules() if isinstance(module, WeightLayer)]
    return not all(live_channels(layer, "in").all() and live_channels(layer, "out").all() for layer in layers)


def _with_harmless_removals(model: Model, removals: list[Removal], reference: Reference) -> Model:
    """`model` after those of `removals` that leave the outputs alone, found by bisection.

    That is all of them, unless the trace has missed a use of the channels, as it does inside TorchScript.
    """
    small, pending = model, [removals]
    harmless: list[Removal] = []
    while pending:
        trial = pending.pop()
        candidate = with_removals(model, harmless + trial)
        if reference.is_met_by(candidate):
            small, harmless = candidate, harmless + trial
        elif len(trial) > 1:
            pending += [trial[: len(trial) // 2], trial[len(trial) // 2 :]]
        else:
            trial[0].graph.pin(trial[0].ids, "removing its channels changes the outputs")
    return small


def _warn_of_unseen_heads(model: nn.Module, graph: Graph) -> None:
    layers = [name for name, module in unwrap(model).named_modules() if isinstance(module, WeightLayer)]
    if True not in graph.modes and (unseen := [name for name in layers if name not in graph.called]):
        warnings.warn(
            f"The model does not take example_input in training mode, so {listing(unseen)} never ran, and may no "
            "longer fit. Give an example that both modes take, such as (images, targets).",
            MaskWarning,
            stacklevel=3,
        )
