"""Check maskconv on a GPU in 25 minutes: the CUDA tests, experiment=quick for both arms, compress, then a benchmark.

Writes one table, table.md. If time runs out, the same command goes on.
Exit status: 0 all passed, 1 something failed, 75 there is more to do.
"""

import argparse
import hashlib
import importlib.util
import json
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from maskconv.cli import exit_status
from maskconv.config.compose import compose
from maskconv.machine.world import World
from maskconv.runs.checkpoints import CHECKPOINT_FILE
from maskconv.runs.identity import Run
from maskconv.training.precision import hardware_for
from maskconv.training.reporting.console import show_log
from maskconv.training.stored import plan_as_stored
from maskconv.utils.files import write_text

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
UNFINISHED = 75
_SECONDS_TO_SAVE = 45
# The top-1 that experiment=quick aims at. The lowest published figure for 200 epochs is 77.39.
AIM = 77.0
# With any other override the recipe is no longer the one that AIM is for.
_KEEP_THE_AIM = {"data.root", "seeds", "precision", "kernel", "compile", "cuda_graphs", "twin_steps", "reference"}
_TRAININGS = {"quick": "`experiment=quick`", "recipe": "Full recipe"}
_STEPS = {"eager": "eager", "graphs": "CUDA graphs"}
_OTHERS = {"overhead": "scripts.speed.overhead", "speed": "scripts.speed.step"}
_OWN_GROUP: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

Stages = dict[str, list[str]]
Line = tuple[str, str, str]


def stages(output: Path, overrides: list[str], full: bool = False) -> Stages:
    """Python's arguments for each stage, the most valuable first. The long ones resume by themselves."""
    tests = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text(encoding="utf-8"))
    train = ["train.py", "mask=magnitude_50", "device=cuda", f"output='{output / 'runs'}'"]
    # Each set of overrides has its own times, as it has its own runs.
    times = output / f"steps-{hashlib.sha256(shlex.join(overrides).encode()).hexdigest()[:8]}"
    steps = ["-m", "scripts.speed.training", "device=cuda", *overrides]
    short = {
        **{f"{path.parent.name}-{path.stem}": ["-m", "pytest", "-q", "-m", "cuda", str(path)] for path in tests},
        "quick": [*train, "experiment=quick", *overrides],
        # `check` adds model.weights, which is the baseline that `quick` trains.
        "compress": [*train, "experiment=quick", *overrides, "mask=compress_50", "epochs=0"],
        "eager": [*steps, "cuda_graphs=false", "--output", f"{times}-eager.json"],
        "overhead": ["-m", "scripts.speed.overhead", "--device=cuda"],
        "graphs": [*steps, "cuda_graphs=true", "--output", f"{times}-graphs.json"],
    }
    long = {
        "speed": ["-m", "scripts.speed.step", "--device=cuda", f"--output={output / 'speed.json'}"],
        "recipe": [*train, *overrides],
    }
    return short | long if full else short


def prepare(todo: Stages) -> tuple[str, dict[str, list[Run]]]:
    """Check the GPU and the overrides, and fetch the data. Returns the set-up in words, and each training's runs."""
    runs = {}
    for name in (name for name in _TRAININGS if name in todo):
        config = compose(todo[name][1:])
        with show_log(visible=True):
            runs[name], dataset, hardware = plan_as_stored(config, hardware_for(config), World())
    images = dataset.name + (" (generated images)" if dataset.generated else "")
    return f"{config.model.name} on {images}: {hardware}, torch {torch.__version__}", runs


def run_until(deadline: float, arguments: list[str], log: Path) -> int | None:
    """The exit status, or None if time ran out."""
    with log.open("a", encoding="utf-8") as file:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, **_OWN_GROUP)
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask the stage's whole process group to end, on which a training saves its checkpoint."""
    if sys.platform == "win32":
        process.send_signal(signal.CTRL_BREAK_EVENT)
    else:
        os.killpg(process.pid, signal.SIGTERM)
    try:
        process.wait(_SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_record(output: Path) -> dict[str, int]:
    """The exit status of each finished stage, by its command, so that other overrides run it again."""
    if not (record := output / "stages.json").exists():
        return {}
    try:
        contents = json.loads(record.read_bytes())
        if contents["format_version"] > FORMAT_VERSION:
            sys.exit(f"{record} has format version {contents['format_version']}. Upgrade maskconv to read it.")
        return dict(contents["statuses"])
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{record} is damaged. Delete it; the long stages still resume.")


def write_record(output: Path, statuses: dict[str, int]) -> None:
    write_text(output / "stages.json", json.dumps({"format_version": FORMAT_VERSION, "statuses": statuses}, indent=1))


def _key(name: str, arguments: list[str]) -> str:
    return f"{name}: {shlex.join(arguments)}"


def run_stages(todo: Stages, output: Path, seconds: float) -> int:
    deadline, statuses, failed = time.monotonic() + seconds, read_record(output), False
    output.mkdir(parents=True, exist_ok=True)
    for name, arguments in todo.items():
        if (command := _key(name, arguments)) not in statuses:
            if (status := run_until(deadline, arguments, output / f"{name}.log")) is None:
                print(f"{name}: out of time. Repeat the command to go on.")
                return UNFINISHED
            statuses[command] = status
            write_record(output, statuses)
        failed |= statuses[command] != 0
        print(f"{name}: {f'FAILED, see {output / name}.log' if statuses[command] else 'passed'}", flush=True)
    return int(failed)


def forget_failures(output: Path) -> None:
    write_record(output, {command: status for command, status in read_record(output).items() if status == 0})


def table_lines(todo: Stages, output: Path, runs: dict[str, list[Run]], aim: float | None) -> Iterator[Line]:
    """What was checked, what was measured, and the outcome. No failure goes without the word FAILED."""
    record = read_record(output)
    statuses = {name: record.get(_key(name, arguments)) for name, arguments in todo.items()}
    outcomes = {name: {None: "not finished", 0: "passed"}.get(status, "FAILED") for name, status in statuses.items()}
    tests = [outcomes[name] for name, arguments in todo.items() if "pytest" in arguments]
    worst = next(
        (outcome for outcome in ("FAILED", "not finished") if outcome in tests), "passed" if tests else "FAILED"
    )
    yield "CUDA tests", f"{tests.count('passed')} of {len(tests)} files pass", worst
    for name, outcome in outcomes.items():
        if name in _TRAININGS:
            yield from _accuracy_lines(_TRAININGS[name], runs[name], aim)
            yield f"{_TRAININGS[name]}, masked against stock", "", outcome
        elif name == "compress":
            yield "`compress` to 50%, against the model before", _last_verdict(output / "compress.log"), outcome
        elif name in _STEPS and outcome == "passed":
            measured = json.loads(Path(todo[name][-1]).read_bytes())
            for arm, value in (times := measured["milliseconds"]).items():
                figures = f"{value:.1f} ms, {value / times['stock']:.2f} of stock's time"
                yield f"Step of {measured['batch']} images, {_STEPS[name]}, {arm}", figures, ""
        elif name in _STEPS:
            yield f"Step, {_STEPS[name]}", "", outcome
        elif name in _OTHERS:
            if name == "overhead" and outcome != "not finished":
                yield from _overhead_lines((output / "overhead.log").read_text(encoding="utf-8", errors="replace"))
            yield f"`{_OTHERS[name]}`", "", outcome


def _accuracy_lines(title: str, runs: list[Run], aim: float | None) -> Iterator[Line]:
    """Only the stock arm is held to `aim`: train.py judges the others against that one."""
    for run in runs:
        if (result := run.load_result()) is not None:
            figures = f"top-1 {result.top1:.2f} after {result.epochs} epochs, {result.seconds / 60:.1f} min of steps"
            outcome = ""
            if aim is not None and run.arm == "stock":
                outcome = f"passed: at least {aim:g}" if result.top1 >= aim else f"FAILED: under {aim:g}"
            yield f"{title}, {run.label}", figures, outcome


def _last_verdict(log: Path) -> str:
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    return "".join(re.findall(r"[-+][\d.]+ points \(95% interval .*?\)", text)[-1:])


def _overhead_lines(log: str) -> Iterator[Line]:
    """The rows of the last table that scripts.speed.overhead printed."""
    for label, ours, theirs, target in re.findall(r"^\| (.+) \| (.+) \| (.*) \| (.+) \|", log.split("---")[-1], re.M):
        yield label, ours + (f" (`torch.nn.utils.prune`: {theirs})" if theirs else ""), f"target {target}"


def check(options: argparse.Namespace) -> int:
    output, overrides = options.output, options.overrides
    todo = stages(output, overrides, options.full)
    # In a process of its own, so that this one never holds the GPU.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        setup, runs = pool.submit(prepare, todo).result()
    todo["compress"].append(f"model.weights='{runs['quick'][0].folder / CHECKPOINT_FILE}'")
    if options.retry:
        forget_failures(output)
    print(f"{setup}. The clock starts now.", flush=True)
    status = run_stages(todo, output, 60 * options.minutes - _SECONDS_TO_SAVE)

    changes = [override for override in overrides if override.partition("=")[0] != "data.root"]
    aim = AIM if {override.partition("=")[0] for override in overrides} <= _KEEP_THE_AIM else None
    lines = list(table_lines(todo, output, runs, aim))
    rows = [("Check", "Measured", "Outcome"), ("---",) * 3, *lines]
    caption = setup + (f", with `{' '.join(changes)}`." if changes else ".")
    table = "\n".join([caption, "", *(f"| {' | '.join(row)} |" for row in rows), ""])
    write_text(output / "table.md", table)
    print(f"\n{table}\nThis is table.md in {output}, beside each stage's log. --retry repeats failed stages.")
    return status or int(any(outcome.startswith("FAILED") for *_, outcome in lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="train.py's key=value pairs, such as data.root=...")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=25, help="stop after this long, not counting the download")
    parser.add_argument("--retry", action="store_true", help="run the stages that failed again")
    parser.add_argument("--full", action="store_true", help="then the long benchmark and the recipe of 200 epochs")
    options = parser.parse_intermixed_args()
    if not options.minutes >= 2:
        parser.error("--minutes must be at least 2: a stage needs time to start, and to save its work.")
    if importlib.util.find_spec("pytest") is None:
        parser.error('the CUDA tests need the development tools: pip install -e ".[dev]"')
    options.output = options.output.resolve()
    os.chdir(ROOT)  # where the stages run, so that a relative data.root is the same folder for all
    return exit_status(lambda: check(options))


if __name__ == "__main__":
    sys.exit(main())
