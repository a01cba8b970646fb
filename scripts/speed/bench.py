"""Timing arms in turn, and the rows in which they are reported."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.models import build_model

FORMATS = {"channels_last": torch.channels_last, "NCHW": torch.contiguous_format}
TARGETS = {50: 1.25, 80: 2.0, 90: 2.5, 95: 3.0}
NO_SLOWER = 0.95

Step = Callable[[], object]
Surgery = Callable[[nn.Module, Tensor], nn.Module]


@dataclass(frozen=True)
class Row:
    label: str
    measured: float
    reference: float
    ratio: float
    least: float | None = None
    most: float | None = None

    @property
    def missed(self) -> bool:
        return not (self.least or 0) <= self.ratio <= (self.most or self.ratio)


@dataclass(frozen=True)
class Bench:
    """How to measure, and on what ResNet50."""

    device: str
    threads: int
    rounds: int
    cpu_time: bool
    stem: str = "cifar"
    pixels: int = 32
    batch: int = 64
    training: bool = True
    rest: float = 0.0  # seconds before each step, in which another library's threads stop spinning
    bfloat16: bool = False  # on a CPU; a GPU always has it

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def seconds(self, step: Step) -> float:
        clock = time.process_time if self.cpu_time else time.perf_counter
        wait = torch.get_device_module(self.device).synchronize
        wait()
        time.sleep(self.rest)
        start = clock()
        step()
        wait()
        return clock() - start

    def medians(self, steps: dict[str, Step]) -> dict[str, float]:
        """After a warm-up, which plans and compiles. Short steps get more rounds."""
        for step in steps.values():
            step()
        times: dict[str, list[float]] = {name: [] for name in steps}
        shuffler = random.Random(0)
        while len(next(iter(times.values()))) < self.rounds or sum(map(sum, times.values())) < 0.1 * self.rounds:
            # In a changing order, as each arm finds the caches and the heap as the one before left them.
            for name in shuffler.sample(list(steps), len(steps)):
                times[name].append(self.seconds(steps[name]))
        return {name: statistics.median(values) for name, values in times.items()}

    def autocast(self) -> torch.autocast:
        enabled = self.bfloat16 or self.device.startswith("cuda")
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=enabled)

    def step(self, surgery: Surgery | None = None, layout: str = "channels_last") -> Step:
        torch.manual_seed(0)
        images = torch.randn(self.batch, 3, self.pixels, self.pixels)
        model = build_model("resnet50", 100, self.stem)
        model = model if surgery is None else surgery(model, images)
        model.to(self.device, memory_format=FORMATS[layout]).train(self.training)  # type: ignore[call-overload]
        images = images.to(self.device, memory_format=FORMATS[layout])
        labels = torch.randint(100, (self.batch,), device=self.device)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, nesterov=True, fused=True)

        def train() -> None:
            optimizer.zero_grad()
            with self.autocast():
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

        def infer() -> None:
            with torch.inference_mode(), self.autocast():
                model(images)

        return train if self.training else infer

    def compare(self, arms: dict[str, Step], targets: dict[str, float] | None = None) -> list[Row]:
        """Each arm against the stock model in its faster memory format, which a shorter trial picks."""
        times = self.medians({"stock": self.step(layout=_faster_layout(self)), **arms})
        return [speed_row(name, times[name], times["stock"], (targets or {}).get(name)) for name in arms]


@functools.cache
def _faster_layout(bench: Bench) -> str:
    trial = replace(bench, rounds=2).medians({layout: bench.step(layout=layout) for layout in FORMATS})
    return min(trial, key=trial.__getitem__)


def speed_row(label: str, seconds: float, reference: float, least: float | None = None) -> Row:
    return Row(label, 1000 * seconds, 1000 * reference, reference / seconds, least)
