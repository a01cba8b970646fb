"""Memory that is used again, and so is neither faulted in nor far from the caches."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEAST_LENT = 1 << 18  # bytes; the allocator itself keeps smaller blocks
_LEAST_TRANSIENT = 1 << 22
_ALIGNMENT = 64  # as torch's own


class Buffers:
    """A buffer is free again when the last tensor on it is gone. There are never more than were in use at once."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}  # by the reference's id
        self._lock = threading.Lock()

    def allocator(self, like: Tensor, lends: bool) -> Callable[[], Tensor]:
        """Makes CPU tensors `like` this one. Those that are not lent are ordinary ones, to give to others."""
        if not lends or like.nbytes < _LEAST_LENT:
            return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device="cpu")
        strides = tuple(like.itemsize * each for each in like.stride())
        lend = partial(self._lend, like.nbytes, tuple(like.shape), strides)
        if like.dtype == torch.float32:
            return partial(lend, np.float32)
        return lambda: lend(f"i{like.itemsize}").view(like.dtype)  # NumPy has no bfloat16

    def _lend(self, size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        with self._lock:  # returning one needs no lock, as that only appends
            fits = [(len(buffer), -index) for index, buffer in enumerate(self._free) if len(buffer) >= size]
            buffer = self._free.pop(-min(fits)[1] if fits else 0) if self._free else None
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
        lent = np.ndarray(shape, dtype, buffer, 0, strides)
        reference = weakref.ref(lent, self._take_back)
        self._lent[id(reference)] = reference, buffer
        return torch.from_numpy(lent)

    def _take_back(self, reference: object) -> None:
        self._free.append(self._lent.pop(id(reference))[1])


_shared: "weakref.WeakValueDictionary[None, Buffers]" = weakref.WeakValueDictionary()


def shared_buffers() -> Buffers:
    """The same for all, until nobody holds it."""
    return _shared.setdefault(None, Buffers())


def transient(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A CPU tensor without gaps, of which a backward pass makes and frees many.

    torch asks for aligned blocks, and glibc cannot put one where another of its size was. The heap would grow by a
    third, so a large one is aligned here, in a plain block.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_TRANSIENT:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    block = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = torch.frombuffer(block, dtype=dtype, count=math.prod(shape), offset=-block.ctypes.data % _ALIGNMENT)
    return aligned.as_strided(shape, strides).detach()  # autograd adds to a gradient in place unless it is a view


_own = threading.local()


def scratch(size: int) -> Tensor:
    """At least `size` bytes that are the calling thread's until it asks again."""
    if getattr(_own, "size", 0) < size:
        _own.memory, _own.size = torch.empty(size, dtype=torch.uint8, device="cpu"), size
    return _own.memory
