"""Keller Jordan's Muon for convolutions. torch's own takes only matrices, and needs bfloat16 to be fast."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# Jordan's quintic, which takes every singular value that is not tiny to between 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ROUNDS = 3
# The root mean square of a typical AdamW update, as in torch's `match_rms_adamw`, so that learning rates read alike.
_UPDATE_SIZE = 0.2
# Weights under AdamW, such as the classifier's, do not bear the rate that suits an orthogonal step.
_ADAMW_SHARE = 0.1


class Muon(torch.optim.Optimizer):
    """Convolutions step along their orthogonalised Nesterov momentum, and all other parameters take AdamW's step.

    Args:
        max_rank: Leave to AdamW a convolution that has more filters than this, and more weights in each. The cost of
            orthogonalising grows with the square of that rank, whatever the size of the images.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float, weight_decay: float = 0.0, max_rank: float = math.inf
    ) -> None:
        if not isinstance(max_rank, int | float) or not max_rank >= 1:
            raise ValueError(f"max_rank must be a number from 1 up, not {max_rank!r}.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "max_rank": max_rank})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, vectors = [], []
            for parameter in (each for each in group["params"] if each.grad is not None):
                if parameter.dim() > 2 and min(len(parameter), parameter[0].numel()) <= group["max_rank"]:
                    self._step_orthogonally(parameter, group)
                elif parameter.dim() > 1:
                    weights.append(parameter)
                else:
                    vectors.append(parameter)
            self._step_as_adamw(weights, group, _ADAMW_SHARE * group["lr"])
            self._step_as_adamw(vectors, group, group["lr"])

    def _step_orthogonally(self, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        direction = weight.grad.lerp(average, group["momentum"]).flatten(1)
        # Orthogonalising fills in zeros. As under SGD and AdamW, a pruned weight must only decay.
        update = orthogonalise(direction).masked_fill_(direction == 0, 0)
        size = group["lr"] * _UPDATE_SIZE * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape), alpha=size)

    def _step_as_adamw(self, parameters: list[Tensor], group: dict[str, Any], lr: float) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] = torch.zeros(())
        first, second, steps = ([self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        settings = {"beta1": group["momentum"], "beta2": 0.999, "lr": lr, "weight_decay": group["weight_decay"]}
        adamw(parameters, gradients, first, second, [], steps, amsgrad=False, maximize=False, eps=1e-8, **settings)


def orthogonalise(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values brought near 1, by Newton and Schulz's iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    gram = matrix @ matrix.T
    # A closer bound on the largest singular value than the matrix's own norm, which saves rounds.
    bound = gram.norm().clamp(min=1e-20)
    matrix, gram = matrix / bound.sqrt(), gram / bound
    for done in range(_ROUNDS):
        gram = matrix @ matrix.T if done else gram
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), matrix, beta=_LINEAR)
    return matrix
