"""A fused model against its own layers. Hooks would undo the fusion, so only the whole step can be compared."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from maskconv.checks.report import Finding
from maskconv.checks.state import kept_model
from maskconv.fusion import Fused
from maskconv.utils.calling import kept_random_state, unwrap

_NUDGE = 1e-6  # a few roundings
_MARGIN = 20  # times what the nudge changes
_FLIPS = 0.02  # of a gradient, for the ReLUs whose input rounds to the other side of zero


def compare_fused(fast: Fused, run: Callable[[nn.Module], Tensor], tolerance: float) -> Iterator[Finding]:
    """A deep network amplifies rounding, so a step with slightly changed weights shows how much is harmless."""
    expected, nudged, found = _step(fast.unfused, run), _step(fast.unfused, run, _NUDGE), _step(fast, run)
    for (quantity, name), value in expected.items():
        error, noise = (float((other.get((quantity, name), 0) - value).norm()) for other in (found, nudged))
        size = float(value.norm())
        allowed = _MARGIN * noise + size * (_FLIPS if quantity == "gradient" else tolerance) + 1e-12
        if math.isfinite(allowed) and not error <= allowed:  # layers that overflow by themselves prove nothing
            detail = "differs between the fused model and its own layers"
            yield Finding(quantity, name, detail, error / size if size else None, "a fault in maskconv.fuse")


def _step(model: nn.Module, run: Callable[[nn.Module], Tensor], nudge: float = 0) -> dict[tuple[str, str], Tensor]:
    with kept_model(unwrap(model)), kept_random_state():
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters() if nudge else ():
            parameter.detach().mul_(1 + nudge * torch.randn(parameter.shape, generator=generator).to(parameter))
        loss = run(model)
        loss.backward()
        results = {("loss", ""): loss.detach()}
        results |= {("buffer", name): each.clone() for name, each in model.named_buffers() if each.is_floating_point()}
        return results | {
            ("gradient", name): each.grad for name, each in model.named_parameters() if each.grad is not None
        }
