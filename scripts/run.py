"""Build the environment if need be, then run a command, the demo, the tests or the linters in it. Needs only Python."""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = Path(os.environ.get("MASKCONV_VENV", ROOT / ".venv")).absolute()
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
FULL = ".[dev]"  # serves every task

# For each task, the arguments that Python runs with. Those from the command line go to the last.
TASKS = {
    "demo": [["train.py", "experiment=demo"]],
    "train": [["train.py"]],
    "optimize": [["-m", "maskconv", "optimize"]],
    "test": [["-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
}


def stamp_of(target: str) -> Path:
    return ENVIRONMENT / f"installed-{hashlib.sha256(target.encode()).hexdigest()[:8]}"


def install(target: str) -> None:
    """Install `target` unless this pyproject.toml has been installed from this checkout already."""
    state = f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text(encoding='utf-8')}"
    if any(stamp.exists() and stamp.read_text(encoding="utf-8") == state for stamp in map(stamp_of, (target, FULL))):
        return
    print(f"Installing into {ENVIRONMENT}. The first time, this takes some minutes and several GB.", flush=True)
    if not (ENVIRONMENT / PYTHON.parent.name / ("pip.exe" if os.name == "nt" else "pip")).exists():
        # Unlike `venv.create`, the command links the interpreter. Some builds of Python do not work as a copy.
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--editable", target], cwd=ROOT, check=True)
    stamp_of(target).write_text(state, encoding="utf-8")


def run(arguments: list[str], variables: dict[str, str] | None) -> int:
    """Wait for Python to end, so that a training that is told to stop can save its checkpoint."""
    process = subprocess.Popen([PYTHON, *arguments], cwd=ROOT, env=variables)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to both processes
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the command, pytest or mypy")
    options = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"maskconv needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    *first, last = TASKS[options.task]
    # Two test processes with a thread each are quicker than one with two.
    variables = {"OMP_NUM_THREADS": "1", **os.environ} if options.task == "test" else None
    try:
        install(FULL if options.task in ("test", "lint") else ".")
    except subprocess.CalledProcessError:
        sys.exit("The installation failed; the message above says why. The same command tries again.")
    except KeyboardInterrupt:
        return 130
    for arguments in (*first, last + options.arguments):
        if status := run(arguments, variables):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
