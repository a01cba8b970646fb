"""Memory that is used again, and so is neither faulted in nor far from the caches."""

import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels.geometry import Shape, channels_last_strides


class Buffers:
    """A buffer is free again when the last tensor on it is gone. There are never more than were in use at once."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []
        self._lock = threading.Lock()

    def take(self, shape: Shape, lend: bool) -> Tensor:
        """A float32 tensor with its channels last. One that is not lent is an ordinary tensor, to give to others."""
        size, strides = math.prod(shape), channels_last_strides(shape)
        if not lend:
            return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
        with self._lock:  # returning one needs no lock, as that only appends
            fits = [(len(buffer), -index) for index, buffer in enumerate(self._free) if len(buffer) >= size]
            buffer = self._free.pop(-min(fits)[1] if fits else 0) if self._free else None
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.float32, device="cpu").numpy()
        lent = buffer[:size]
        weakref.finalize(lent, self._free.append, buffer)
        return torch.from_numpy(lent).as_strided(shape, strides)


_own = threading.local()


def scratch_address(size: int) -> int:
    """Of `size` bytes that are the calling thread's until it asks again."""
    if getattr(_own, "size", 0) < size:
        _own.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        _own.size, _own.address = size, _own.memory.data_ptr()
    return _own.address
