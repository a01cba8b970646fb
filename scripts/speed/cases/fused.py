"""`maskconv.fuse` against stock PyTorch, ONNX Runtime, Inductor and DeepSparse."""

import copy
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

import maskconv
from scripts.speed.bench import FORMATS, NO_SLOWER, Bench, Row, Step, Surgery, speed_row
from scripts.speed.cases.models import masked

TRAINING = {50: 1.4, 80: 2.5, 90: 3.5, 95: 4.5}
PRESETS = {50: 1.25, 90: 2.7}
INFERENCE = {1: {50: 0.9, 80: 1.6, 90: 2.5, 95: 3.2}, 16: {50: 1.0, 80: 2.0, 90: 3.2, 95: 4.2}}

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
    goals = {f"fused, uniform {percent}%": (fused(percent), least) for percent, least in TRAINING.items()}
    goals |= {f"fused, magnitude_{percent}": (fused(percent, "global"), least) for percent, least in PRESETS.items()}
    arms = {name: bench.step(surgery) for name, (surgery, _) in goals.items()}
    return bench.compare(arms, {name: least for name, (_, least) in goals.items()})


def inferring(model: nn.Module, images: Tensor) -> Step:
    return torch.inference_mode()(lambda: model(images))


def export(model: nn.Module, images: Tensor, folder: str) -> str:
    file = str(Path(folder) / f"{id(model)}-{len(images)}.onnx")
    torch.onnx.export(model, (images,), file, dynamo=False, input_names=["images"], opset_version=14)
    return file


def in_onnx_runtime(model: nn.Module, images: Tensor, threads: int) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # it spins during a call, not into the next arm
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(export(model, images, folder), options)
    return lambda: session.run(None, {"images": images.numpy()})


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
    times = bench.medians({"": in_onnx_runtime(dense, images, bench.threads), **arms})
    return (speed_row(f"batch {len(images)}, {name}", times[name], times[""], targets.get(name)) for name in arms)


def _resnet50s(batch: int) -> tuple[Tensor, nn.Module, dict[int, nn.Module]]:
    torch.manual_seed(0)
    images, dense = torch.randn(batch, 3, 224, 224), torchvision.models.resnet50().eval()
    pruned = {percent: maskconv.restore(masked(percent)(copy.deepcopy(dense), images)) for percent in INFERENCE[batch]}
    return images, dense, pruned


def inference(batch: int, bench: Bench) -> Iterator[Row]:
    images, dense, pruned = _resnet50s(batch)
    arms, targets = {"fused, dense": inferring(maskconv.fuse(dense, images), images)}, {}
    for percent, model in pruned.items():
        start, name = time.perf_counter(), f"fused, {percent}%"
        arms[name], targets[name] = inferring(maskconv.fuse(model, images), images), INFERENCE[batch][percent]
        seconds = time.perf_counter() - start
        yield Row(
            f"batch {batch}, `fuse` itself against its limit, {percent}%", 1000 * seconds, 10_000, 10 / seconds, 1
        )
    yield from _against_onnx_runtime(bench, dense, images, arms, targets)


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


class UNet(nn.Module):
    def __init__(self, width: int = 32, depth: int = 3, channels: int = 3) -> None:
        super().__init__()

        def pair(before: int) -> nn.Module:
            layer = torchvision.ops.Conv2dNormActivation
            return nn.Sequential(layer(before, width), layer(width, width))

        self.down, self.up = pair(channels), pair(3 * width)
        self.inner = (
            UNet(2 * width, depth - 1, width) if depth > 1 else torchvision.ops.Conv2dNormActivation(width, 2 * width)
        )

    def forward(self, images: Tensor) -> Tensor:
        skip = self.down(images)
        inner = nn.functional.interpolate(self.inner(nn.functional.max_pool2d(skip, 2)), scale_factor=2)
        return self.up(torch.cat([skip, inner], 1))


def other_models(bench: Bench) -> Iterator[Row]:
    """Where little is to be gained, nothing may be lost."""
    from maskconv.models import build_model

    models = {
        "ResNet20, 16 px": (build_model("resnet20", 100), 16, 128),
        "ResNet20, 32 px": (build_model("resnet20", 100), 32, 128),
        "MobileNetV2, 224 px": (torchvision.models.mobilenet_v2(), 224, 8),
        "U-Net, 128 px": (UNet(), 128, 4),
    }
    for label, (stock, side, batch) in models.items():
        for is_training in True, False:
            images = torch.randn(batch if is_training else 1, 3, side, side)

            def step(model: nn.Module, layout: str = "channels_last", images: Tensor = images) -> Step:
                model.to(memory_format=FORMATS[layout])  # type: ignore[call-overload]
                input = images.contiguous(memory_format=FORMATS[layout])
                return (lambda: model(input).square().mean().backward()) if model.training else inferring(model, input)

            stock.train(is_training)
            arms = {layout: step(copy.deepcopy(stock), layout) for layout in FORMATS}
            arms |= {f"{percent}%": step(fused(percent)(copy.deepcopy(stock), images)) for percent in (10, 50, 90)}
            times = replace(bench, rounds=bench.rounds * (1 if is_training else 10)).medians(arms)
            reference = min(times.pop(layout) for layout in FORMATS)
            for name, seconds in times.items():
                mode = f"training, batch {batch}" if is_training else "inference, batch 1"
                yield speed_row(f"{label}, {mode}, {name}", seconds, reference, NO_SLOWER)


def choice(bench: Bench) -> Iterator[Row]:
    """`auto` against the better of the forced kernels."""
    small = replace(bench, batch=32, rounds=3)
    for mode, each in {"training": small, "inference": replace(small, training=False, batch=8, rounds=9)}.items():
        for percent in 10, 30, 50:
            arms = {kernel: each.step(fused(percent, kernel=kernel)) for kernel in ("auto", "dense", "sparse")}
            times = each.medians(arms)
            best = min(("dense", "sparse"), key=times.__getitem__)
            yield speed_row(f"{mode}, {percent}%, against `{best}`", times["auto"], times[best], 0.9)
