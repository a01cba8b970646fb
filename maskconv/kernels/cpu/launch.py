"""Compiling a routine, and running it on torch's own threads."""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from maskconv.kernels.activation import IDENTITY, Activation
from maskconv.kernels.cpu.machine import LANES
from maskconv.kernels.interface import Launch
from maskconv.utils.private import EXTENSION_FILE

Field = Tensor | np.ndarray | int | None

_COUNTERS = 4
_at = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))  # the function at an address
_WITHOUT_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # they take long to compile
helper: Callable[[Any], Any] = numba.njit(error_model="numpy", forceinline=True, **_WITHOUT_WRAPPERS)
"""Decorates a function that routines call."""


class Routine:
    """A function of one record, `job`, that every thread runs at once.

    The record has an integer for each name in `fields`, the parts of an `Activation`, and a norm's `epsilon`.
    `job.zero` has the type to compute in, and `job.stored` that of the tensors. Threads share out the work by drawing
    numbers from `job.counters`, the address of a few integers that start at zero.
    """

    def __init__(self, function: Callable[[Any], None], fields: str) -> None:
        self._function = function
        self._fields = fields.split()
        sources = sorted(Path(function.__code__.co_filename).parent.glob("[a-z]*.py"))
        self._version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
        self._compiled: dict[torch.dtype, tuple[Any, np.dtype]] = {}

    def __call__(
        self, dtype: torch.dtype, threads: int, activation: Activation = IDENTITY, epsilon: float = 0, **fields: Field
    ) -> Sequence[int]:
        """Run to the end, and return the counters. Arrays are passed by address, and fields left out are 0."""
        return self.bind(dtype, threads, activation, epsilon, fields)()

    def bind(
        self,
        dtype: torch.dtype,
        threads: int,
        activation: Activation,
        epsilon: float,
        fields: dict[str, Field],
        later: str = "",
    ) -> Launch:
        """The routine with `fields` filled in once. Any thread may call it, with tensors for the fields `later`."""
        if dtype not in self._compiled:
            self._compiled[dtype] = self._compile(dtype)
        compiled, record = self._compiled[dtype]
        kind, low, high, precedes_sum = activation
        integers = [0, *map(_integer, map(fields.get, self._fields)), kind, precedes_sum]
        filled = struct.pack(f"{len(integers)}qd2{record['low'].char}", *integers, epsilon, low, high)
        template = array("q", filled.ljust(record.itemsize + 8 * _COUNTERS, b"\0"))
        places = [1 + self._fields.index(name) for name in later.split()]
        address = compiled.address

        def run(*tensors: Tensor | None, _addressed: object = fields) -> Sequence[int]:
            job = template[:]
            start = job.buffer_info()[0]
            job[0] = start + 8 * (len(job) - _COUNTERS)
            for place, tensor in zip(places, tensors, strict=True):
                if tensor is not None:
                    job[place] = tensor.data_ptr()
            _run(address, start, threads)
            return job[-_COUNTERS:]

        return run

    def _compile(self, dtype: torch.dtype) -> tuple[Any, np.dtype]:
        real = np.float64 if dtype == torch.float64 else np.float32
        stored = {torch.float32: np.float32, torch.float64: np.float64, torch.bfloat16: np.int16}[dtype]
        integers = [(name, np.int64) for name in ("counters", *self._fields, "activation", "precedes_sum")]
        reals = [("epsilon", np.float64), ("low", real), ("high", real), ("zero", real), ("stored", stored)]
        # Numba's cache knows nothing of constants or of helpers in other files, so the signature names both.
        record = np.dtype([*integers, *reals, (f"lanes_{LANES}_{self._version}", np.int8)], align=True)
        compile = functools.partial(numba.cfunc, numba.void(numba.from_dtype(record)), error_model="numpy")
        try:
            return compile(cache=True)(self._function), record
        except Exception:  # a damaged cache fails in any way that unpickling can, and there may be nowhere to write
            with contextlib.suppress(RuntimeError, OSError):
                FunctionCache(self._function).flush()
                return compile(cache=True)(self._function), record
            return compile()(self._function), record


def routine(fields: str) -> Callable[[Callable[[Any], None]], Routine]:
    return functools.partial(Routine, fields=fields)


def _integer(value: Field) -> int:
    if value is None or isinstance(value, int):
        return value or 0
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()


def _run(address: int, job: int, threads: int) -> None:
    if threads == 1:
        _at(address)(job)
    elif (parallel := _openmp()) is not None:
        # A team of another size would make OpenMP end and start threads, so spare ones come along and find no work.
        parallel(address, job, torch.get_num_threads(), 0)
    else:
        others = [_pool(os.getpid()).submit(_at(address), job) for _ in range(threads - 1)]
        try:
            _at(address)(job)
        finally:
            for other in others:
                other.result()


@functools.cache
def _openmp() -> Any:
    """The entry to torch's own OpenMP runtime. A second pool would fight with its spinning threads."""
    try:
        parallel = ctypes.CDLL(EXTENSION_FILE).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="maskconv")
