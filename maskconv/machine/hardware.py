"""The device and the precision that a run computes with."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from maskconv.machine.nvidia import refuse_unusable_card
from maskconv.utils.errors import UserError
from maskconv.utils.private import cpu_has_bfloat16


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return None if self.dtype == torch.float32 else self.dtype

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def memory_format(self) -> torch.memory_format:
        # The backward passes of MPS do not all take channels_last.
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.autocast_dtype is None else torch.autocast(self.device.type, self.dtype)

    def seed(self, seed: int) -> None:
        """Seed what dropout draws from. `torch.manual_seed` is too slow to call at every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).manual_seed(seed)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        threads = f" (threads: {torch.get_num_threads()})" if self.device.type == "cpu" else ""
        return f"{self.device.type}{threads}, {self.precision}"


def choose_hardware(device_name: str, precision: str, local_rank: int | None = None) -> Hardware:
    """Resolve `auto`, and refuse what this machine lacks. Under torchrun, `local_rank` picks the GPU."""
    device = _choose_device(device_name, local_rank)
    if device.type != "cuda":
        if precision == "auto":
            precision = "bfloat16" if device.type == "cpu" and cpu_has_bfloat16() else "float32"
        return Hardware(device, getattr(torch, precision))
    refuse_unusable_card(device.index)  # torch lists a card that it has no kernels for
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16 else "float16"
    if precision == "bfloat16" and not has_bfloat16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use precision=float16.")
    return Hardware(device, getattr(torch, precision))


def _choose_device(name: str, local_rank: int | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name.startswith(("auto", "cuda")) and not available["cuda"]:
        refuse_unusable_card()
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdecimal()):
        raise UserError(f"device={name} is not valid: it must be auto, cpu, mps, cuda or cuda:N.")
    if not available[kind]:
        raise UserError(f"device={name}, but torch finds no {kind.upper()} device here. Use device=auto or device=cpu.")
    if kind != "cuda":
        return torch.device(kind)
    if index and local_rank is not None:
        raise UserError(f"device={name} would put every process on one GPU. Under torchrun, use device=cuda.")
    number = int(index) if index else local_rank or 0
    if number >= (count := torch.cuda.device_count()):
        raise UserError(f"GPU {number} is wanted, but torch finds only {count}. Use a lower index or fewer processes.")
    return torch.device("cuda", number)
