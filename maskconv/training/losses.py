"""The loss on the labels."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.config.names import check_call, resolve_callable, takes
from maskconv.config.schema import Config
from maskconv.utils.errors import UserError


def build_loss(config: Config, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """`loss(logits, targets)`. A class of the user's is built with `loss_arguments`, and a function is given them."""
    if config.loss is None:
        return partial(F.cross_entropy, label_smoothing=config.label_smoothing)
    setting = f"loss={config.loss}"
    loss: Any = resolve_callable("loss", config.loss)
    options = {"label_smoothing": config.label_smoothing} if takes(loss, "label_smoothing") else {}
    options |= config.loss_arguments
    if inspect.isclass(loss):
        check_call(setting, loss, **options)
        loss, options = loss(**options), {}
    check_call(setting, loss.forward if isinstance(loss, nn.Module) else loss, "logits", "targets", **options)
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise UserError(f"{setting} has parameters, which nothing would train or save. Move them into the model.")
        loss.to(device)
    return partial(loss, **options)
