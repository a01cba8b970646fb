"""Stopping at an NVIDIA card that torch cannot use, rather than training on the CPU for days."""

import os
import subprocess

import torch

from maskconv.utils.errors import UserError, first_line


def refuse_unusable_card(index: int = 0) -> None:
    """Raise a `UserError` if the driver lists a card and torch cannot compute on it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return
    try:
        torch.ones(1, device=f"cuda:{index}")
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        if cards := _cards():
            raise UserError(
                f"torch {torch.__version__} cannot use the GPU: {first_line(error)}\n"
                f"The cards here, with their drivers: {'; '.join(cards)}.\n"
                "Install the build of torch that suits them (https://pytorch.org/get-started/locally), or update "
                "the driver. To train on the CPU all the same, add device=cpu."
            ) from error


def _cards() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):  # no driver, or no card
        return []
    return list(dict.fromkeys(answer.strip().splitlines()))
