"""Single layers: awkward shapes, a gradient rule, and each kernel's share of the machine's peak."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import maskconv
from maskconv.kernels.cpu.machine import LANES
from speed.bench import FORMATS, NO_SLOWER, TARGETS, Bench, Row, Step, speed_row
from speed.models import convolutions


def layer_step(bench: Bench, layer: nn.Module, shape: tuple[int, ...], layout: str, first: bool = False) -> Step:
    """Forward and backward of one layer. A `first` layer's input needs no gradient."""
    layer.to(bench.device, memory_format=FORMATS[layout])  # type: ignore[call-overload]
    input = torch.randn(shape).to(bench.device, memory_format=FORMATS[layout]).requires_grad_(not first)
    forward, wanted = (
        bench.autocast()(layer),
        [tensor for tensor in (input, *layer.parameters()) if tensor.requires_grad],
    )
    grad_output = torch.ones_like(forward(input))
    return lambda: torch.autograd.grad(forward(input), wanted, grad_output)


def against_stock_layer(
    bench: Bench,
    label: str,
    build: Callable[[], nn.Module],
    change: Callable[[nn.Module], nn.Module],
    *input: Any,
    least: float = NO_SLOWER,
) -> Row:
    steps = {f"stock {layout}": layer_step(bench, build(), input[0], layout, *input[1:]) for layout in FORMATS}
    steps |= {layout: layer_step(bench, change(build()), input[0], layout, *input[1:]) for layout in FORMATS}
    times = bench.medians(steps)
    ours, stock = (min(times[prefix + layout] for layout in FORMATS) for prefix in ("", "stock "))
    # On a GPU one layer takes as long as its launches, which the CPU's targets say nothing about.
    return speed_row(label, ours, stock, least if bench.on_cpu else None)


def rule(bench: Bench) -> list[Row]:
    label, build = "identity gradient rule, 50×2×512×512, 5×5, stride 2", partial(nn.Conv2d, 2, 1, 5, 2)
    change = partial(maskconv.convert, gradient_rule=lambda gradient, weight: gradient)
    return [against_stock_layer(bench, label, build, change, (50, 2, 512, 512), least=1 / 1.05)]


AWKWARD_LAYERS = {  # the arguments of nn.Conv2d, and the input's shape
    "3→64, 7×7, stride 2, 16×224×224": ((3, 64, 7, 2, 3), (16, 3, 224, 224)),
    "depthwise 144, 3×3, 64×28×28": ((144, 144, 3, 1, 1, 1, 144), (64, 144, 28, 28)),
    "256→256, 32 groups, 3×3, 64×14×14": ((256, 256, 3, 1, 1, 1, 32), (64, 256, 14, 14)),
    "256→256, 3×3, dilation 6, 4×33×33": ((256, 256, 3, 1, 6, 6), (4, 256, 33, 33)),
    "16→16, 3×3, 64×32×32": ((16, 16, 3, 1, 1), (64, 16, 32, 32)),
    "512→512, 3×3, 64×1×1": ((512, 512, 3, 1, 1), (64, 512, 1, 1)),
    "512→512, 3×3, 1×7×7": ((512, 512, 3, 1, 1), (1, 512, 7, 7)),
    "8→8, 3×3, 4×8×8": ((8, 8, 3, 1, 1), (4, 8, 8, 8)),
}


def layers(bench: Bench) -> Iterator[Row]:
    for name, (arguments, shape) in AWKWARD_LAYERS.items():
        for percent in (10, 90):
            build, change = partial(nn.Conv2d, *arguments), partial(maskconv.prune, sparsity=percent / 100)  # type: ignore[arg-type]
            yield against_stock_layer(bench, f"{name}, {percent}%", build, change, shape)


PEAK_WIDTH, PEAK_ROUNDS = 4 * LANES, 5_000_000  # three such vectors are twelve independent registers


def multiply_add_loop(threads: int) -> Step:
    # Imported here, so that Numba does not count towards the stock model's memory.
    from maskconv.kernels.cpu import launch, simd

    @launch.routine("values")
    def loop(job: Any) -> None:
        values = simd.pointer(job.values, job.zero)
        a, factor = simd.load(values, PEAK_WIDTH), simd.splat(values[0], PEAK_WIDTH)
        b, c = a + a, a * a
        for _ in range(PEAK_ROUNDS):
            a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
        simd.store(values, a + b + c)

    return lambda: loop(torch.float32, threads, values=torch.full((PEAK_WIDTH,), 0.5))


def peak(bench: Bench) -> Iterator[Row]:
    """Arithmetic on live weights in a bottleneck block of ResNet50's third stage, against a loop of multiply-adds."""

    def block() -> nn.Module:
        shapes = (1024, 256, 1), (256, 256, 3), (256, 1024, 1)
        return nn.Sequential(*(nn.Conv2d(*shape, padding="same", bias=False) for shape in shapes))

    blocks = {"stock": block(), "dense, 0%": maskconv.prune(block(), 0, kernel="dense")}
    blocks["compact, half of the channels"] = compact = maskconv.convert(block(), kernel="compact")
    for layer in maskconv.masked_layers(compact).values():
        live = [torch.randperm(size) < size // 2 for size in layer.weight.shape[:2]]
        layer.set_mask((live[0][:, None] & live[1])[..., None, None])
    blocks |= {f"sparse, {p}%": maskconv.prune(block(), p / 100, budget="uniform", kernel="sparse") for p in TARGETS}
    steps = {name: layer_step(bench, model, (64, 1024, 8, 8), "channels_last") for name, model in blocks.items()}
    steps["peak"] = multiply_add_loop(bench.threads)
    times = bench.medians(steps)
    best = 2 * 3 * PEAK_WIDTH * PEAK_ROUNDS * bench.threads / times["peak"] / 1e9
    for name, model in blocks.items():
        weights = sum(layer.weight.numel() * (1 - getattr(layer, "sparsity", 0)) for layer in convolutions(model))
        rate = 3 * 2 * weights * 64 * 8 * 8 / times[name] / 1e9
        yield Row(name, rate, best, rate / best)
