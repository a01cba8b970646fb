"""The widths that a timm network declares, from which new heads and necks are built. It takes a run to learn them."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from maskconv.masks.make import MaskWarning
from maskconv.utils.calling import tensors_in, unwrap
from maskconv.utils.errors import first_line
from maskconv.utils.examples import evaluating

Widths = dict[tuple[str, int | str], int]
"""By network and place, the number of values that pass there for one input."""

# For each attribute of a network and of its head, where its width is found.
_OF_NETWORK = {"num_features": "features", "embed_dim": "features", "head_hidden_size": "pre_logits"}
_OF_HEAD = {"in_features": "features", "num_features": "pre_logits", "hidden_size": "pre_logits"}


def measure_features(model: nn.Module, example: Any = None) -> Widths:
    """Run each timm network in `model` on `example` if that is its input, and else on an image of its own size."""
    widths = Widths()
    for name, network in _networks(model):
        try:
            images = example if isinstance(example, Tensor) and not name else _blank_image(network)
            widths.update({(name, place): count for place, count in _measure(network, images).items()})
        except Exception as error:  # networks refuse a size in every conceivable way
            warnings.warn(
                f"{type(network).__name__} does not take an image of its usual size ({first_line(error)}), so its "
                'num_features and feature_info keep the full widths. Set pretrained_cfg["input_size"] first.',
                MaskWarning,
                stacklevel=3,
            )
    return widths


def update_features(model: nn.Module, before: Widths, example: Any = None) -> None:
    """Scale the declared widths by what has gone since `measure_features` gave `before`."""
    after = measure_features(model, example) if before else {}
    for name, network in _networks(model):
        tables: list[tuple[Any, Mapping[str, Any]]] = [(vars(network), _OF_NETWORK)]
        tables += [(info, {"num_chs": index}) for index, info in enumerate(vars(network).get("feature_info", ()))]
        if (head := network._modules.get("head")) is not None and hasattr(head, "reset"):
            tables.append((vars(head), _OF_HEAD))
        for table, places in tables:
            for key, place in places.items():
                if type(table.get(key)) is int and (name, place) in before.keys() & after.keys():
                    table[key] = table[key] * after[name, place] // before[name, place]


def _networks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in unwrap(model).named_modules():
        is_timms = any(cls.__module__.startswith("timm.") for cls in type(module).__mro__)
        if is_timms and (hasattr(module, "pretrained_cfg") or hasattr(module, "forward_head")):
            yield name, module


def _blank_image(network: Any) -> Tensor:
    stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    usual = getattr(network, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[1:]
    size = getattr(getattr(network, "patch_embed", None), "img_size", None) or usual
    return stem.weight.new_zeros(1, getattr(network, "in_chans", stem.in_channels), *size)


def _measure(network: Any, images: Tensor) -> dict[int | str, int]:
    counts: dict[int | str, int] = {}

    def count(index: int, info: dict[str, Any], module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(tensor := args[0] if info.get("hook_type") == "forward_pre" else output, Tensor):
            counts[index] = tensor.numel()

    modules = dict(network.named_modules())
    with evaluating(network), ExitStack() as hooks:
        for index, info in enumerate(vars(network).get("feature_info", ())):
            # With `features_only`, the first level of names is flattened, or the network is wrapped.
            names = info["module"], info["module"].replace(".", "_", 1), f"model.{info['module']}"
            if (module := next((modules[name] for name in names if name in modules), None)) is not None:
                hooks.enter_context(module.register_forward_hook(partial(count, index, info)))
        if not hasattr(network, "forward_head"):
            network(images.clone())
            return counts
        features = network.forward_features(images.clone())
        counts["features"] = sum(map(Tensor.numel, tensors_in(features)))
        counts["pre_logits"] = network.forward_head(features, pre_logits=True).numel()
    return counts
