"""Making a physically smaller stock model that computes what a masked one does."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils import prune

from maskconv.masks.channels.attention import join_attention, split_attention
from maskconv.masks.channels.cutting import WeightLayer, live_channels
from maskconv.masks.make import MaskWarning, list_reasons
from maskconv.surgery.convert import restore
from maskconv.surgery.shrink.checking import Reference, other_sizes
from maskconv.surgery.shrink.features import measure_features, update_features
from maskconv.surgery.shrink.removal import Removal, dead_filters_left, survey, with_removals
from maskconv.utils.calling import Model, copy_model
from maskconv.utils.examples import Example, check_arguments, check_other_inputs, outputs_on

_NO_FREE_CHANNEL = (
    "Scattered zeros free none, nor does a dead filter whose constant output reaches a padded convolution or a "
    'layer norm. Prune with pattern="channel" to get a model that shrinks.'
)


class NothingToShrink(UserWarning):
    """No channel of the model can be removed without changing its outputs."""


def shrink(model: Model, example_input: Example, *, other_inputs: Sequence[Example] = (), exact: bool = True) -> Model:
    """A stock copy of `model` without the channels that have no effect in evaluation mode. `model` is not changed.

    A channel goes if no layer reads it, or if it is a constant that its readers can take into their biases (a layer
    without a bias then gets one). The result is tested on the examples, and on noise of other sizes. A `MaskWarning`
    names the layers that keep dead filters. If nothing can go, it warns with `NothingToShrink` and returns a full copy.

    `other_inputs` lists more examples, for the paths through the model that `example_input` does not take. Channels
    stay if they might reach a layer that no example runs.

    An `nn.MultiheadAttention` that loses heads becomes a `SplitAttention`, as the stock module cannot be that narrow.

    With `exact=False`, dead and unread channels go even if that changes the outputs, as it does under a layer norm.
    """
    check_arguments(model, example_input)
    check_other_inputs(other_inputs)
    examples = [example_input, *other_inputs]
    with torch.inference_mode(False):
        small = stock = _stock_copy(model)
        outputs = outputs_on(stock, examples)
        if not outputs or any(output.isnan().any() for output in outputs):
            raise ValueError(
                "The model gives NaN, or no tensor, for this example, so a smaller model cannot be checked against it. "
                "Pass a real input, and look for NaN in the weights."
            )
        split_attention(stock)
        checked = [*examples, *other_sizes(stock, example_input)] if exact else []
        left: dict[str, str] = {}
        reason = _NO_FREE_CHANNEL
        while _has_dead_channels(small):  # removing a filter can leave unread the channels that it alone read
            try:
                graph, removals = survey(small, examples, exact)
            except Exception as error:  # a model can defeat the trace in no particular way
                reason = f"Its channels cannot be followed ({error!r}). Shrink its parts one by one."
                break
            if not removals:
                smaller = small
            elif exact:
                smaller = _with_harmless_removals(small, removals, Reference(small, graph, checked))
            else:
                smaller = with_removals(small, removals)
            # After a second inexact round, `load_shrunk` could arrive at other groups in a group norm.
            if smaller is small or not exact:
                left, small = dead_filters_left(small, graph), smaller
                break
            small = smaller
        join_attention(small)
        if small is not stock:
            update_features(small, measure_features(stock, example_input), example_input)
    named = f" These layers keep filters of zeros:{list_reasons(left)}" if left else ""
    if small is stock:
        warnings.warn(f"No channel of the model can be removed. {reason}{named}", NothingToShrink, stacklevel=2)
        return small
    if left:
        warnings.warn(f"Not every dead channel can be removed.{named}", MaskWarning, stacklevel=2)
    return small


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
