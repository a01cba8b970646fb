"""Compiling a routine, and running it on torch's own threads."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from maskconv.kernels.cpu.machine import LANES
from maskconv.utils.private import EXTENSION_FILE

_WITHOUT_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # they take long to compile
helper: Callable[[Any], Any] = numba.njit(error_model="numpy", forceinline=True, **_WITHOUT_WRAPPERS)
"""Decorates a function that routines call."""


class Routine:
    """A function of one record, `job`, that every thread runs at once.

    The record has an integer for each name in `fields`, and `job.zero`, which has the type to compute in. Threads
    share out the work by drawing numbers from `job.counters`, the address of a few integers that start at zero.
    """

    def __init__(self, function: Callable[[Any], None], fields: str) -> None:
        self._function = function
        self._fields = fields.split()
        sources = sorted(Path(function.__code__.co_filename).parent.glob("[a-z]*.py"))
        self._version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
        self._compiled: dict[torch.dtype, tuple[Any, np.dtype]] = {}

    def __call__(self, dtype: torch.dtype, threads: int, **arguments: Tensor | np.ndarray | int | None) -> np.ndarray:
        """Run to the end, and return the counters. Arrays are passed by address, and fields left out are 0."""
        if dtype not in self._compiled:
            self._compiled[dtype] = self._compile(dtype)
        compiled, record = self._compiled[dtype]
        counters = np.zeros(4, np.int64)
        job = np.array((_integer(counters), *(_integer(arguments.get(name)) for name in self._fields), 0, 0), record)
        _run(compiled, job.ctypes.data, threads)
        return counters

    def _compile(self, dtype: torch.dtype) -> tuple[Any, np.dtype]:
        real = {torch.float32: np.float32, torch.float64: np.float64}[dtype]
        integers = [(name, np.int64) for name in ("counters", *self._fields)]
        # Numba's cache knows nothing of constants or of helpers in other files, so the signature names both.
        record = np.dtype([*integers, ("zero", real), (f"lanes_{LANES}_{self._version}", np.int8)], align=True)
        signature = numba.void(numba.from_dtype(record))
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(self._function), record
        except (RuntimeError, OSError):  # nowhere to write the cache
            return numba.cfunc(signature, error_model="numpy")(self._function), record


def routine(fields: str) -> Callable[[Callable[[Any], None]], Routine]:
    return functools.partial(Routine, fields=fields)


def _integer(value: Tensor | np.ndarray | int | None) -> int:
    if isinstance(value, Tensor):
        return value.data_ptr()
    return value.ctypes.data if isinstance(value, np.ndarray) else value or 0


def _run(compiled: Any, job: int, threads: int) -> None:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    if threads == 1:
        function(job)
    elif (parallel := _openmp()) is not None:
        # A team of another size would make OpenMP end and start threads, so spare ones come along and find no work.
        parallel(function, job, torch.get_num_threads(), 0)
    else:
        others = [_pool(os.getpid()).submit(function, job) for _ in range(threads - 1)]
        try:
            function(job)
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
