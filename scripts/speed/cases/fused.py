"""`maskconv.fuse` against stock PyTorch, ONNX Runtime, Inductor and DeepSparse."""

import copy
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

import maskconv
from maskconv.deploy import OnnxModel
from maskconv.utils.private import cpu_has_bfloat16
from scripts.speed.bench import Bench, Row, Step, Surgery, speed_row
from scripts.speed.cases.models import masked

TRAINING = {50: 1.4, 80: 2.5, 90: 3.5, 95: 4.2}
UNDER_AUTOCAST = {50: 1.1, 80: 1.5, 90: 2.0, 95: 2.5}
INFERENCE = {1: {50: 1.0, 80: 1.7, 90: 2.5, 95: 3.0}, 16: {50: 1.2, 80: 2.3, 90: 3.3, 95: 4.2}}

_DEEPSPARSE = """
import sys, deepsparse, numpy
file, batch, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
engine, images = deepsparse.Engine(file, batch, threads), numpy.random.randn(batch, 3, 224, 224).astype("float32")
for _ in sys.stdin:
    engine.run([images])
    print(flush=True)
"""


def fused(percent: float, budget: str = "uniform", **keywords: str) -> Surgery:
    return lambda model, images: maskconv.fuse(masked(percent, budget, **keywords)(model, images), images)


def training(bench: Bench) -> list[Row]:
    goals = UNDER_AUTOCAST if bench.bfloat16 else TRAINING
    targets = {f"fused{' under autocast' * bench.bfloat16}, uniform {percent}%": goals[percent] for percent in goals}
    arms = {name: bench.step(fused(percent)) for name, percent in zip(targets, goals, strict=True)}
    return bench.compare(arms, targets)


def under_autocast(bench: Bench) -> list[Row]:
    """Against stock under autocast."""
    return training(replace(bench, bfloat16=True))


def presets(bench: Bench) -> list[Row]:
    """Ranked over all layers, which leaves the early ones dense."""
    return bench.compare({f"fused, magnitude_{percent}": bench.step(fused(percent, "global")) for percent in (50, 90)})


def stock_in_bfloat16(bench: Bench) -> list[Row]:
    """A processor that only emulates it would take minutes over a whole batch."""
    bench = bench if cpu_has_bfloat16() else replace(bench, batch=2)
    return bench.compare({f"stock in bfloat16, batch {bench.batch}": replace(bench, bfloat16=True).step()})


def inferring(model: nn.Module, images: Tensor) -> Step:
    return torch.inference_mode()(lambda: model(images))


@torch.inference_mode()
def serving(model: nn.Module, images: Tensor) -> Step:
    return inferring(maskconv.fuse(model, images, frozen=True), images.clone())  # as it was captured


def export(model: nn.Module, images: Tensor, folder: str) -> str:
    file = str(Path(folder) / f"{id(model)}-{len(images)}.onnx")
    torch.onnx.export(model, (images,), file, dynamo=False, input_names=["images"], opset_version=14)
    return file


def in_onnx_runtime(model: nn.Module, images: Tensor) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        return inferring(OnnxModel(export(model, images, folder)), images)


def in_int8(model: nn.Module, images: Tensor) -> Step:
    """The dense model in ONNX Runtime. Its ranges are from random images, which is good only for timing."""
    with tempfile.TemporaryDirectory() as folder:
        samples = [torch.randn(4, *images.shape[1:])]
        file = maskconv.export_onnx(model, samples, Path(folder, "int8.onnx"), int8=True, progress=False)
        return inferring(OnnxModel(file), images)


def in_deepsparse(python: str, model: nn.Module, images: Tensor, threads: int, stack: ExitStack) -> Step:
    file = export(model, images[:1], stack.enter_context(tempfile.TemporaryDirectory()))
    command = [python, "-c", _DEEPSPARSE, file, str(len(images)), str(threads)]
    quiet = os.environ | {"NM_DISABLE_ANALYTICS": "1", "NM_VERSION_CHECK": "false"}
    pipe = subprocess.PIPE
    process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=quiet, text=True))

    def step() -> None:
        print(file=process.stdin, flush=True)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError("DeepSparse has stopped; its message is above.")

    return step


def _against_onnx_runtime(
    bench: Bench, dense: nn.Module, images: Tensor, arms: dict[str, Step], targets: dict[str, float]
) -> Iterator[Row]:
    bench = replace(bench, rounds=bench.rounds * (6 if len(images) == 1 else 1), rest=0.03)
    times = bench.medians({"": in_onnx_runtime(dense, images), **arms})
    return (speed_row(f"batch {len(images)}, {name}", times[name], times[""], targets.get(name)) for name in arms)


def _resnet50s(batch: int) -> tuple[Tensor, nn.Module, dict[int, nn.Module]]:
    torch.manual_seed(0)
    images, dense = torch.randn(batch, 3, 224, 224), torchvision.models.resnet50().eval()
    pruned = {percent: maskconv.restore(masked(percent)(copy.deepcopy(dense), images)) for percent in INFERENCE[batch]}
    return images, dense, pruned


def inference(batch: int, bench: Bench) -> Iterator[Row]:
    images, dense, pruned = _resnet50s(batch)
    targets = {f"frozen, {percent}%": least for percent, least in INFERENCE[batch].items()}
    arms = {name: serving(model, images) for name, model in zip(targets, pruned.values(), strict=True)}
    arms["not frozen, 90%"] = inferring(maskconv.Fused(pruned[90]), images)
    return _against_onnx_runtime(bench, dense, images, {"dense int8": in_int8(dense, images), **arms}, targets)


def rivals(batch: int, bench: Bench) -> Iterator[Row]:
    """DEEPSPARSE_PYTHON names the Python of an environment that has DeepSparse."""
    images, dense, pruned = _resnet50s(batch)
    stock = copy.deepcopy(dense).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    last = images.contiguous(memory_format=torch.channels_last)
    arms = {
        "stock, dense": inferring(stock, last),
        "Inductor with freezing, dense": inferring(torch.compile(stock), last),  # type: ignore[arg-type]
    }
    with ExitStack() as stack, torch._inductor.config.patch(freezing=True):
        if python := os.environ.get("DEEPSPARSE_PYTHON"):
            for percent, model in pruned.items():
                arms[f"DeepSparse, {percent}%"] = in_deepsparse(python, model, images, bench.threads, stack)
        yield from _against_onnx_runtime(bench, dense, images, arms, {})


def choice(bench: Bench) -> Iterator[Row]:
    """`auto` against the better of the forced kernels."""
    small = replace(bench, batch=32, rounds=3)
    for mode, each in {"training": small, "inference": replace(small, training=False, batch=8, rounds=9)}.items():
        for percent in 10, 30, 50:
            arms = {kernel: each.step(fused(percent, kernel=kernel)) for kernel in ("auto", "dense", "sparse")}
            times = each.medians(arms)
            best = min(("dense", "sparse"), key=times.__getitem__)
            yield speed_row(f"{mode}, {percent}%, against `{best}`", times["auto"], times[best], 0.9)
