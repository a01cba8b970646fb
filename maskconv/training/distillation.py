"""Learning from a dense teacher's outputs as well as from the labels."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.runs.identity import Run
from maskconv.training.arms import Session, starting_model
from maskconv.utils.errors import UserError


@dataclass(frozen=True)
class Teacher:
    """Hinton et al. 2015. `weight` is the teacher's share of the loss."""

    model: nn.Module
    weight: float
    temperature: float

    def blend(self, label_loss: Tensor, logits: Tensor, images: Tensor) -> Tensor:
        """The loss to train on, for a student that gave `logits` for `images`."""
        with torch.no_grad():
            targets = self.model(images)
        ours, theirs = (F.log_softmax(each.float() / self.temperature, 1) for each in (logits, targets))
        # Softening shrinks the gradient by the temperature's square.
        divergence = self.temperature**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        return (1 - self.weight) * label_loss + self.weight * divergence


def teacher_of(run: Run) -> str | None:
    return None if run.arm == "stock" else run.config.mask.teacher


def load_teacher(run: Run, session: Session) -> Teacher | None:
    if teacher_of(run) is None:
        return None
    model = starting_model(run, session)
    if teacher_of(run) == "baseline":
        model.load_state_dict(session.world.from_leader(lambda: _baseline_weights(run)))
    return Teacher(model.eval(), run.config.mask.teacher_weight, run.config.mask.temperature)


def check_teachers(runs: list[Run], session: Session) -> None:
    """Raise a `UserError` if a run that is still to be trained will not get its teacher."""
    for run in runs:
        if teacher_of(run) == "baseline" and run.load_result() is None:
            if not run.config.baseline or _baseline(run).load_result() is not None:
                _baseline_weights(run)
        elif teacher_of(run) == "start" and run.load_result() is None:
            return _check_starting_weights(run, session)


def _check_starting_weights(run: Run, session: Session) -> None:
    """What model.weights does not supply is drawn at random, so it differs between two seeds."""
    first, second = (starting_model(replace(run, seed=seed), session).state_dict() for seed in (0, 1))
    if fresh := [key for key in first if not torch.equal(first[key], second[key])]:
        raise UserError(
            f"mask.teacher=start needs a trained model, but {fresh[0]} starts afresh: model.weights has another shape "
            "there. Give weights that were trained on this data with this stem, or use mask.teacher=baseline."
        )


def _baseline(run: Run) -> Run:
    return replace(run, arm="stock", treatment={})


def _baseline_weights(run: Run) -> dict[str, Tensor]:
    baseline = _baseline(run)
    if baseline.load_result() is None:
        raise UserError(
            f"mask.teacher=baseline needs the finished baseline of seed {run.seed}, and {baseline.folder} holds none. "
            "Drop baseline=false to train it first."
        )
    if not (path := baseline.folder / CHECKPOINT_FILE).is_file():
        raise UserError(
            f"mask.teacher=baseline needs {path}, which is gone. "
            "Put it back, or delete its folder to train the baseline again."
        )
    return read_checkpoint(path)["model"]
