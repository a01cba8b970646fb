"""`maskconv train`, which is also `train.py`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from maskconv.cli import FAILED_CHECK, INTERRUPTED, exit_status
from maskconv.config.compose import check_groups, compose_from, expand_sweep, explain, prepare, validate
from maskconv.config.sources import own_traceback
from maskconv.utils.errors import CheckFailed, UserError


class JobFailed(Exception):
    """Carries a job's exit status through a launcher, which lets the sweep's other jobs finish first."""


def run(arguments: Sequence[str]) -> int:
    folder, name, rest = prepare(arguments)
    try:
        check_groups(rest)
        _check_sweep(folder, name, rest)
        with (
            mock.patch.object(sys, "argv", [sys.argv[0], *rest]),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # raise errors, rather than print them at length
            # Python 3.14 checks help texts as a parser is built, and refuses one of Hydra 1.3's.
            mock.patch.object(argparse.ArgumentParser, "_check_help", create=True),
        ):
            hydra.main(folder, name, version_base="1.3")(_job)()
    except HydraException as error:
        raise explain(error) from error
    except JobFailed as failure:
        return failure.args[0]
    return 0


@contextmanager
def _own_tracebacks() -> Iterator[None]:
    """An error that becomes a message still shows its traceback if it was raised in the user's code."""
    try:
        yield
    except (UserError, CheckFailed, OSError) as error:
        print(own_traceback(error) or "", end="", file=sys.stderr)
        raise


@_own_tracebacks()
def _check_sweep(folder: str | None, name: str, arguments: list[str]) -> None:
    """Validate every job of a plain grid sweep now, so that a mistake in the last does not wait for the first."""
    flags = {word for word in arguments if word.startswith("-")}
    grid = not any("hydra/sweeper" in word or "glob(" in word for word in arguments)
    if grid and flags in ({"-m"}, {"--multirun"}):
        jobs = expand_sweep([word for word in arguments if word not in flags])
        configs = [compose_from(folder, name, job) for job in jobs]
        from maskconv.training.experiment import check_names  # late, as in `_train`

        for config in configs:
            check_names(config)


def _job(loose: DictConfig) -> None:
    status = exit_status(lambda: _train(loose))
    if status == 0:
        return
    if HydraConfig.get().mode == RunMode.MULTIRUN and status != INTERRUPTED:
        raise JobFailed(status)
    sys.exit(status)


@_own_tracebacks()
def _train(loose: DictConfig) -> int:
    config = validate(loose)
    # Imported late, so that a mistake on the command line is reported without waiting for torchvision.
    from maskconv.comparison import compare
    from maskconv.machine.allocator import tune_allocator
    from maskconv.machine.world import current_world
    from maskconv.training.experiment import train_arms

    tune_allocator()
    comparison = compare(train_arms(config), tolerance=config.mask.tolerance, strict=config.strict)
    if not current_world().leads:
        return 0  # torchrun would end the leader, table and all, at the first process that failed
    print(f"\n{comparison}", flush=True)
    return 0 if comparison.ok else FAILED_CHECK
