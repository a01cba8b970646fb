"""Why torch cannot use an NVIDIA card, and what to install so that it can."""

import os
import subprocess
import sys
from typing import NamedTuple

import torch

from maskconv.utils.errors import UserError, first_line

# The oldest driver that each build of torch runs on, and the compute capabilities that it has kernels for.
_BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.0)}


class _Card(NamedTuple):
    name: str
    driver: str
    capability: float | None  # None where the driver is too old to tell it


def refuse_unusable_card(index: int = 0) -> None:
    """Raise a `UserError` if the driver lists a card and torch cannot compute on it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return
    try:
        torch.ones(1, device=f"cuda:{index}")
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        if cards := _cards(index):
            described = " or ".join(f"{card.name}, with driver {card.driver}" for card in cards)
            remedies = [("" if len(cards) == 1 else f"For the {card.name}: ") + _remedy(card) for card in cards]
            raise UserError(
                "\n".join(
                    [
                        f"torch {torch.__version__} cannot use this machine's {described}: {first_line(error)}",
                        *remedies,
                        "To train on the CPU all the same, add device=cpu.",
                    ]
                )
            ) from error


def _cards(index: int) -> list[_Card]:
    """The card that `cuda:index` is, or each kind of card that it may be."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card_id = str(index) if visible is None else "".join(visible.split(",")[index : index + 1]).strip()
    # By default CUDA numbers the cards from the fastest, and nvidia-smi by their slots.
    is_known = card_id.startswith("GPU-") or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    options = [f"--id={card_id}"] if is_known and _ask("name", [f"--id={card_id}"]) else []
    names, drivers, capabilities = (_ask(field, options) for field in ("name", "driver_version", "compute_cap"))
    numbers: list[float | None] = [*map(float, capabilities)] or [None] * len(names)
    return list(dict.fromkeys(map(_Card, names, drivers, numbers)))


def _remedy(card: _Card) -> str:
    driver, capability = int(card.driver.partition(".")[0]), card.capability
    builds = [name for name, (_, lowest, highest) in _BUILDS.items() if lowest <= (capability or 7.5) <= highest]
    if not builds:
        return f"No build of torch that maskconv knows has kernels for compute capability {capability}."
    build = next((name for name in builds if driver >= _BUILDS[name][0]), builds[-1])
    update = f"Update the driver to {_BUILDS[build][0]} or later. " if driver < _BUILDS[build][0] else ""
    if build == f"cu{torch.version.cuda}".replace(".", ""):
        return update.strip() or "This build suits the card. Check CUDA_VISIBLE_DEVICES and other jobs on it."
    return (
        f"{update}Install the build that suits it:\n  {sys.executable} -m pip install --force-reinstall "
        f"torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    )


def _ask(field: str, options: list[str]) -> list[str]:
    """The driver's answer for each card. Empty without a driver or a card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", *options]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [] if "N/A" in answer else answer.strip().splitlines()
