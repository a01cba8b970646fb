"""Memory that is used again, and so is neither faulted in nor far from the caches."""

import threading
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

_LEAST_LENT = 1 << 18  # bytes; the allocator itself keeps smaller blocks


class Buffers:
    """A buffer is free again when the last tensor on it is gone. There are never more than were in use at once."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []
        self._lock = threading.Lock()

    def allocator(self, like: Tensor, lends: bool) -> Callable[[], Tensor]:
        """Makes CPU tensors `like` this one. Those that are not lent are ordinary ones, to give to others."""
        if lends and like.nbytes >= _LEAST_LENT:
            return partial(self._lend, like.nbytes, like.dtype, like.shape, like.stride())
        return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device="cpu")

    def _lend(self, size: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        with self._lock:  # returning one needs no lock, as that only appends
            fits = [(len(buffer), -index) for index, buffer in enumerate(self._free) if len(buffer) >= size]
            buffer = self._free.pop(-min(fits)[1] if fits else 0) if self._free else None
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
        lent = buffer[:size]
        weakref.finalize(lent, self._free.append, buffer)
        return torch.frombuffer(lent, dtype=dtype).as_strided(shape, strides)


_shared: "weakref.WeakValueDictionary[None, Buffers]" = weakref.WeakValueDictionary()


def shared_buffers() -> Buffers:
    """The same for all, until nobody holds it."""
    return _shared.setdefault(None, Buffers())


_own = threading.local()


def scratch(size: int) -> Tensor:
    """At least `size` bytes that are the calling thread's until it asks again."""
    if getattr(_own, "size", 0) < size:
        _own.memory, _own.size = torch.empty(size, dtype=torch.uint8, device="cpu"), size
    return _own.memory
