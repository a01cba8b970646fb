"""Why torch cannot use an NVIDIA card, and what to install so that it can."""

import os
import subprocess
import sys

import torch

from maskconv.utils.errors import UserError, first_line

# The oldest driver that each build of torch runs on, and the compute capabilities that it has kernels for.
_BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.0)}


def refuse_unusable_card(index: int = 0) -> None:
    """Raise a `UserError` if the driver lists a card and torch cannot compute on it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return
    try:
        torch.ones(1, device=f"cuda:{index}")
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        if names := _ask("name"):
            row = min(index, len(names) - 1)
            driver, capabilities = _ask("driver_version")[row], _ask("compute_cap")
            remedy = _remedy(int(driver.partition(".")[0]), float(capabilities[row]) if capabilities else None)
            raise UserError(
                f"torch {torch.__version__} cannot use this machine's {names[row]}, with driver {driver}: "
                f"{first_line(error)}\n{remedy}\nTo train on the CPU all the same, add device=cpu."
            ) from error


def _remedy(driver: int, capability: float | None) -> str:
    """`capability` is None where the driver is too old to tell it."""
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


def _ask(field: str) -> list[str]:
    """The driver's answer for each card. Empty without a driver or a card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [] if "N/A" in answer else answer.strip().splitlines()
