"""Measure masked training against stock PyTorch, for the tables of speed in docs/results.md.

Each case runs its arms in turn, round after round, and reports their medians. A finished case is kept in the JSON
file, so the same command resumes. Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from maskconv.machine.allocator import tune_allocator
from maskconv.utils.files import write_text
from maskconv.utils.private import cpu_has_bfloat16
from scripts.speed.bench import Bench, Row
from scripts.speed.cases import fused, networks
from scripts.speed.cases.memory import allocator, memory
from scripts.speed.cases.models import channels, dense, uniform

FORMAT_VERSION = 1

SPEED = "Case", "ms", "Stock, ms", "Speed"
AGAINST_ONNX = "Case", "ms", "ONNX Runtime, ms", "Speed"
MEMORY = "Peak memory", "MiB", "Stock, MiB", "Ratio"
CASES: dict[str, tuple[Callable[[Bench], Any], tuple[str, ...]]] = {
    "uniform": (uniform, SPEED),
    "channels": (channels, SPEED),
    "dense": (dense, SPEED),
    "fused-training": (fused.training, SPEED),
    "fused-autocast": (fused.under_autocast, SPEED),
    "fused-presets": (fused.presets, SPEED),
    "bfloat16": (fused.stock_in_bfloat16, SPEED),
    "fused-networks-training": (networks.training, SPEED),
    "fused-networks-autocast": (networks.under_autocast, SPEED),
    "fused-networks-inference": (networks.inference, SPEED),
    "fused-choice": (fused.choice, ("Case", "`auto`, ms", "Forced, ms", "Speed")),
    "fused-inference-1": (partial(fused.inference, 1), AGAINST_ONNX),
    "fused-inference-16": (partial(fused.inference, 16), AGAINST_ONNX),
    "fused-rivals-1": (partial(fused.rivals, 1), AGAINST_ONNX),
    "fused-rivals-16": (partial(fused.rivals, 16), AGAINST_ONNX),
    "fused-memory": (partial(memory, only="fused"), MEMORY),
    "memory": (memory, MEMORY),
    "allocator": (allocator, ("Allocator", "Tuned", "Default", "Ratio")),
}


def why_not(case: str, bench: Bench) -> str | None:
    if not bench.on_cpu and case.split("-")[0] == "fused":
        return "fusion is for the CPU"
    if not bench.on_cpu and case in ("allocator", "bfloat16"):
        return "it is about the CPU"
    if case.endswith("autocast") and not cpu_has_bfloat16():
        return "this processor has no bfloat16"
    if case.endswith(("memory", "allocator")) and not (
        bench.device.startswith("cuda") or Path("/proc/self/status").exists()
    ):
        return "it needs Linux or CUDA"
    return None


def describe(bench: Bench) -> dict[str, Any]:
    name = platform.processor() or platform.machine()
    if bench.device.startswith("cuda"):
        name = torch.cuda.get_device_name(bench.device)
    elif (info := Path("/proc/cpuinfo")).exists():
        name = next((line.split(": ")[1] for line in info.read_text().splitlines() if "model name" in line), name)
    settings = {key: getattr(bench, key) for key in ("device", "threads", "rounds", "cpu_time")}
    return {
        "hardware": name,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
        **settings,
    }


def tables(cases: dict[str, list[dict[str, Any]]]) -> str:
    lines, heading = [], None
    for case in (case for case in CASES if case in cases):
        if heading != (heading := CASES[case][1]):
            lines += ["", f"| {' | '.join(heading)} | Target |", "| --- | ---: | ---: | ---: | --- |"]
        for row in (Row(**fields) for fields in cases[case]):
            target = f"≥ {row.least:.2f}" if row.least else f"≤ {row.most:.2f}" if row.most else ""
            figures = [f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in (row.measured, row.reference)]
            lines.append(
                f"| {row.label} | {' | '.join(figures)} | {row.ratio:.2f} | {target}{', missed' * row.missed} |"
            )
    return "\n".join(lines)


def main() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=cores)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="time one thread by its CPU time, on a busy machine")
    parser.add_argument("--again", action="store_true", help="measure finished cases again")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no case after this time")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)!r}; choose from {', '.join(CASES)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    bench = Bench(options.device, 1 if options.cpu_time else options.threads, options.rounds, options.cpu_time)

    fresh: dict[str, Any] = {"format_version": FORMAT_VERSION, "setup": describe(bench), "cases": {}}
    results = json.loads(options.output.read_text(encoding="utf-8")) if options.output.exists() else fresh
    if any(results.get(key) != fresh[key] for key in ("format_version", "setup")):
        parser.error(
            f"{options.output} is of another version or set-up ({results.get('setup')}); give another --output"
        )
    tune_allocator()
    torch.backends.cudnn.benchmark = True
    wanted, deadline = options.cases or list(CASES), time.monotonic() + 60 * options.minutes
    for case in (case for case in wanted if options.again or case not in results["cases"]):
        if reason := why_not(case, bench) or ("out of time; run this again" if time.monotonic() > deadline else None):
            print(f"Skipping {case}: {reason}", file=sys.stderr)
            continue
        print(f"Measuring {case}", file=sys.stderr, flush=True)
        torch.set_num_threads(bench.threads)
        results["cases"][case] = [asdict(row) for row in CASES[case][0](bench)]
        write_text(options.output, json.dumps(results, indent=1))
    shown = {case: rows for case, rows in results["cases"].items() if case in wanted}
    print(", ".join(f"{key}: {value}" for key, value in results["setup"].items()) + "\n" + tables(shown))
    return int(any(Row(**fields).missed for rows in shown.values() for fields in rows))


if __name__ == "__main__":
    sys.exit(main())
