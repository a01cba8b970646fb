"""Train on a streamed folder of generated JPEG files, stop and resume, and weigh loading against a ResNet18 step.

The images are decoded and cropped at 224 pixels. To spare the CPU, the runs then scale them to 16 pixels for a
ResNet20, so their memory is that of the data and not of a large model. The ResNet18 step is timed apart, at 224.
Needs Linux.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.models import resnet18

from maskconv.config.compose import compose
from maskconv.data import load_data
from maskconv.data.batches import Batches
from maskconv.machine.allocator import tune_allocator
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint

SIDE, CLASSES, TEST_IMAGES = 224, 10, 200
MEMORY_TARGET = 3e9
TIMED_BATCH, ROUNDS = 16, 5


def generate(root: Path, count: int) -> float:
    """Write blotches with grain, tinted by their class. Returns a file's mean size."""
    random = np.random.RandomState(0)
    grain = random.randint(32, size=(2 * SIDE, SIDE, 3), dtype=np.uint8)
    for split, size in (("train", count), ("test", TEST_IMAGES)):
        for index in range(size):
            (folder := root / split / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
            blotches = random.randint(120, size=(8, 8, 3)) + np.array([10 * (index % CLASSES), 50, 0])
            smooth = Image.fromarray(blotches.astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
            pixels = np.asarray(smooth) + grain[random.randint(SIDE) :][:SIDE]
            Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=90)
    return statistics.fmean(path.stat().st_size for path in root.glob("test/*/*"))


def memory_of(pid: int) -> int:
    """The bytes of a process and its workers, with shared pages divided among those that share them."""
    with suppress(OSError, IndexError):  # it has just ended
        own = 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
        return own + sum(
            memory_of(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        )
    return 0


def train(settings: list[str], output: Path, stop_after: float | None = None) -> tuple[int, float]:
    """Returns the peak memory, and the seconds from the making of the run's folder. A stop is a cluster's SIGTERM."""
    cheap = "model=resnet20 data.resize=16 mask=stock epochs=1 device=cpu data.workers=2"
    command = [sys.executable, "-m", "maskconv", "train", *settings, *cheap.split(), f"output={output}"]
    peak, began, expected = 0, None, 0
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            began = began or (time.monotonic() if any(output.glob("*/config.yaml")) else None)
            if began and stop_after and not expected and time.monotonic() > began + stop_after:
                os.killpg(process.pid, signal.SIGTERM)
                expected = 130
            time.sleep(0.25)
    if process.returncode != expected or began is None:
        sys.exit(f"The run ended with status {process.returncode}, not {expected}.")
    return peak, time.monotonic() - began


def checkpoint(output: Path) -> dict:
    (path,) = output.glob(f"*/{CHECKPOINT_FILE}")
    return read_checkpoint(path)


def cpu_time(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def time_loading(settings: list[str]) -> tuple[float, float]:
    """CPU milliseconds an image, of loading and of a step, in turns. Without workers, all of it is this process's."""
    tune_allocator()
    config = compose([*settings, "data.workers=0", f"batch_size={TIMED_BATCH}"])
    batches = Batches(load_data(config), config, Hardware(torch.device("cpu")), World())
    model = resnet18(num_classes=CLASSES).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = batches.train(0, 0)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    step()
    rounds = [(cpu_time(partial(batches.train, 0, 1 + index)), cpu_time(step)) for index in range(ROUNDS)]
    loading, stepping = (1000 * statistics.median(times) / TIMED_BATCH for times in zip(*rounds, strict=True))
    return loading, stepping


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = generate(folder / "images", count)
        print(f"{count} generated JPEG files of {SIDE} pixels, {size / 1000:.0f} kB each", flush=True)
        settings = ["data=folder", f"data.root={folder / 'images'}", f"data.image_size={SIDE}", "data.stream=true"]
        few, _ = train([*settings, f"data.train_limit={count // 10}"], folder / "few")
        whole, seconds = train(settings, folder / "whole")
        stopped, _ = train(settings, folder / "resumed", stop_after=seconds / 3)
        step = checkpoint(folder / "resumed")["progress"]["step"]
        resumed, _ = train(settings, folder / "resumed")
        first, second = checkpoint(folder / "whole"), checkpoint(folder / "resumed")
        loading, stepping = time_loading(settings)

    steps, peak = first["progress"]["step"], max(whole, stopped, resumed)
    exact = 0 < step < steps and all(torch.equal(value, second["model"][key]) for key, value in first["model"].items())
    peaks = {"whole": whole, "stopped": stopped, "resumed": resumed, "a tenth of the images": few}
    print("Peak memory with two workers:", "; ".join(f"{name} {size / 1e9:.2f} GB" for name, size in peaks.items()))
    print(
        f"Stopped at step {step} of {steps} and resumed: {'the same' if exact else 'NOT the same'} weights, bit for bit"
    )
    print(
        f"CPU time an image: {loading:.1f} ms to load, {stepping:.0f} ms in a ResNet18 step ({loading / stepping:.1%})"
    )
    return int(not (exact and peak < MEMORY_TARGET and loading < stepping))


if __name__ == "__main__":
    sys.exit(main())
