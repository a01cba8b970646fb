"""`maskconv train`, which is also `train.py`."""

import argparse
import os
import sys
from collections.abc import Sequence

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from maskconv.cli import FAILED_CHECK, INTERRUPTED, exit_status
from maskconv.config.compose import CONF_DIR, check_groups, compose, expand_sweep, explain, validate


class JobFailed(Exception):
    """Carries a job's exit status through a launcher, which lets the sweep's other jobs finish first."""


def run(arguments: Sequence[str]) -> int:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors rather than print them at length
    # Python 3.14 checks help texts as a parser is built, and refuses one of Hydra 1.3's.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        check_groups(arguments)
        _check_sweep(arguments)
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(_job)()
    except HydraException as error:
        raise explain(error) from error
    except JobFailed as failure:
        return failure.args[0]
    finally:
        sys.argv = original
    return 0


def _check_sweep(arguments: Sequence[str]) -> None:
    """Validate every job of a plain grid sweep now, so that a mistake in the last does not wait for the first."""
    flags = {word for word in arguments if word.startswith("-")}
    grid = not any("hydra/sweeper" in word or "glob(" in word for word in arguments)
    if grid and flags in ({"-m"}, {"--multirun"}):
        configs = [compose(job) for job in expand_sweep([word for word in arguments if word not in flags])]
        from maskconv.models import check_model
        from maskconv.training.arms import check_mask  # late, as in `_train`

        for config in configs:
            check_model(config.model.name, config.model.stem)
            check_mask(config.mask)


def _job(loose: DictConfig) -> None:
    status = exit_status(lambda: _train(loose))
    if status == 0:
        return
    if HydraConfig.get().mode == RunMode.MULTIRUN and status != INTERRUPTED:
        raise JobFailed(status)
    sys.exit(status)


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
