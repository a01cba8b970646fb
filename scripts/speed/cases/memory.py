"""Peak memory, which takes a new process for each figure."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from maskconv.machine.allocator import tune_allocator
from scripts.speed.bench import Bench, Row, Surgery
from scripts.speed.cases.fused import fused
from scripts.speed.cases.models import masked, with_torch_prune

MEMORY_ARMS: dict[str, tuple[Surgery | None, float | None]] = {
    'uniform 50%, `kernel="dense"`': (masked(50, kernel="dense"), 1.05),
    "50%, `torch.nn.utils.prune`": (with_torch_prune, None),
    "uniform 50%": (masked(50), 1.1),
    "uniform 90%": (masked(90), 1.1),
    "fused, uniform 50%": (fused(50), 1.0),
    "fused, uniform 90%": (fused(90), 1.0),
    "half of the channels": (masked(50, pattern="channel"), 1.1),
}


def _peak_and_time(bench: Bench, arm: str | None, tuned: bool) -> tuple[float, float]:
    torch.set_num_threads(bench.threads)
    if tuned:
        tune_allocator()
    step = bench.step(None if arm is None else MEMORY_ARMS[arm][0])
    seconds = min(bench.seconds(step) for _ in range(3))
    if not bench.on_cpu:
        return torch.cuda.max_memory_allocated() / 2**20, seconds
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024, seconds


def in_new_process(bench: Bench, arm: str | None, tuned: bool = True) -> tuple[float, float]:
    """The peak memory in MiB of three steps, and the time of the fastest."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_and_time, bench, arm, tuned).result()


def memory(bench: Bench, only: str = "") -> Iterator[Row]:
    for tuned in (True, False) if bench.on_cpu else (False,):
        stock, _ = in_new_process(bench, None, tuned)
        for arm in (each for each in MEMORY_ARMS if each.startswith(only)):
            used, _ = in_new_process(bench, arm, tuned)
            yield Row(arm + ", tuned allocator" * tuned, used, stock, used / stock, most=MEMORY_ARMS[arm][1])


def allocator(bench: Bench) -> list[Row]:
    (tuned_peak, tuned), (plain_peak, plain) = in_new_process(bench, None), in_new_process(bench, None, tuned=False)
    return [
        Row("stock step, ms", 1000 * tuned, 1000 * plain, tuned / plain),
        Row("peak memory, MiB", tuned_peak, plain_peak, tuned_peak / plain_peak),
    ]
