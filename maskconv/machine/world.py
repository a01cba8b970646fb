"""The processes that train one run together. Without torchrun there is one, and each operation is trivial."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from maskconv.utils.errors import CheckFailed, UserError

Value = TypeVar("Value")

# Processes wait for a node that is still downloading, which can take far longer than NCCL's default of 10 minutes.
_PATIENCE = timedelta(hours=3)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader prints and touches run folders, so nodes need no shared file system."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` up over all processes, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Do `work` in the leader alone. Every process gets its result, or its expected error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (UserError, CheckFailed, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        result, failure = outcome
        if failure is not None:
            raise failure
        return result


def local_rank() -> int | None:
    """This process's number on its node, if torchrun started it with others."""
    return int(os.environ.get("LOCAL_RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None


def join_world(device: torch.device) -> World:
    if local_rank() is None:
        return World()
    if device.type == "mps":
        raise UserError("MPS cannot train in several processes. Use device=cpu, or run without torchrun.")
    # The group outlives the job, as the next job of a sweep could not join a new one at the same address.
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    return current_world()


def current_world() -> World:
    return World(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else World()
