"""Measure what masking adds to a step that is bound by the host, by the method in docs/results.md.

Exits with status 1 if a target is missed.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import maskconv

BLOCKS = 53  # as many as ResNet50 has convolutions
MOST_TIME, MOST_OPERATIONS, MOST_WAITS = 1.5, 3, 9
# Views, allocations and questions, which launch nothing.
FREE = {"as_strided", "view", "_reshape_alias", "detach", "t", "to", "empty", "empty_like", "empty_strided", "resize_"}
FREE |= {"transpose", "expand", "reshape", "flatten", "result_type"}

Step = Callable[[], None]


def blocks() -> nn.Sequential:
    """So little arithmetic that only the host's time is left."""
    torch.manual_seed(0)
    layers = [(nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(BLOCKS)]
    return nn.Sequential(*(layer for block in layers for layer in block), nn.Flatten())


def pruned_by_torch(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.5)
    return model


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> Step:
    labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True)


def host_times(steps: dict[str, Step], device: torch.device, rounds: int) -> list[dict[str, float]]:
    """Each round runs every arm once, in a new order."""

    def seconds(step: Step) -> float:
        # On one thread, CPU time leaves out other processes. A GPU's backward pass has a thread of its own.
        clock = time.process_time if device.type == "cpu" else time.perf_counter
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        start = clock()
        step()
        return clock() - start

    shuffler = random.Random(0)
    return [{name: seconds(steps[name]) for name in shuffler.sample(list(steps), len(steps))} for _ in range(rounds)]


def count_operations(step: Step) -> int:
    """The innermost operations that launch something. Unlike a dispatch mode, the profiler changes no path."""

    def launches(event: Any) -> int:
        space, _, name = event.name.partition("::")
        if name in ("convolution", "convolution_backward"):
            return 1
        return sum(map(launches, event.cpu_children)) or int(space == "aten" and name not in FREE)

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    return sum(launches(event) for event in profiler.events() or () if event.cpu_parent is None)


class Waits(TorchFunctionMode):
    """Counts the calls that carry values between host and device, or whose result's shape depends on values."""

    READS = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "equal", "nonzero", "masked_select"})
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, tensors = function.__name__, [value for value in (*args, result) if isinstance(value, Tensor)]
        on_device = [not (tensor.is_cpu or tensor.is_meta) for tensor in tensors]
        copies = name in ("to", "cpu", "cuda", "copy_") and any(tensor.is_cpu for tensor in tensors)
        selects = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        self.count += any(on_device) and (name in self.READS or name == "tensor" or copies or selects)
        return result


def count_waits(device: torch.device) -> int:
    """In the step of ResNet50 that ends with a RigL update, and in the next, which meets the new masks."""
    torch.manual_seed(0)
    model = maskconv.convert(torchvision.models.resnet50(num_classes=100)).to(device)
    optimizer = sgd(model)
    schedule = maskconv.make_schedule("rigl", model, optimizer, sparsity=0.9, steps=100, every=2)
    step = training_step(model, optimizer, torch.randn(2, 3, 32, 32).to(device))
    step()
    schedule.step()
    before = maskconv.get_masks(model)
    with Waits() as waits:
        step()
        schedule.step()
        step()
    if all(torch.equal(mask, before[name]) for name, mask in maskconv.get_masks(model).items()):
        raise RuntimeError("RigL changed no mask, so there was no update to count.")
    return waits.count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    device = options.device
    torch.set_num_threads(1)

    models = {
        "stock": blocks().to(device),
        "maskconv": maskconv.prune(blocks(), 0.5).to(device),
        "prune": pruned_by_torch(blocks().to(device)),
    }
    images = torch.randn(2, 2, 4, 4).to(device)
    steps = {name: training_step(model, sgd(model), images) for name, model in models.items()}
    host_times(steps, device, 3)  # to warm up
    rounds = host_times(steps, device, options.rounds)
    ratios = {name: statistics.median(times[name] / times["stock"] for times in rounds) for name in steps}
    operations = {name: count_operations(step) for name, step in steps.items()}
    added = {name: (count - operations["stock"]) / BLOCKS for name, count in operations.items()}
    rows = [
        ("Host time against stock", ratios["maskconv"], f"{ratios['prune']:.3g}", MOST_TIME),
        ("Device operations added for each layer", added["maskconv"], f"{added['prune']:.3g}", MOST_OPERATIONS),
    ]
    if device.type != "cpu":
        rows.append(("Waits for the device in a RigL update", count_waits(device), "", MOST_WAITS))

    stock = 1000 * statistics.median(times["stock"] for times in rounds)
    print(f"device: {device}, torch: {torch.__version__}, rounds: {options.rounds}, stock step: {stock:.1f} ms\n")
    print("| In one step | maskconv | `torch.nn.utils.prune` | Target |\n| --- | ---: | ---: | --- |")
    for label, ours, theirs, most in rows:
        print(f"| {label} | {ours:.3g} | {theirs} | ≤ {most}{', missed' * (ours > most)} |")
    if device.type == "cpu":
        print("\nA CPU has no device to wait for. Pass --device cuda to count the waits in a RigL update.")
    return int(any(ours > most for _, ours, _, most in rows))


if __name__ == "__main__":
    sys.exit(main())
