"""Learning from a dense teacher's outputs as well as from the labels."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.runs.identity import Run
from maskconv.training.arms import Session, starting_model
from maskconv.utils.errors import UserError


class Teacher:
    """Hinton et al. 2015. `weight` is the teacher's share of the loss.

    `feature_weight` adds the error of the features, which are the input of the last linear layer that runs, taken
    before a dropout that leads to it.
    """

    def __init__(self, model: nn.Module, weight: float, temperature: float, feature_weight: float = 0.0) -> None:
        self.model, self.weight, self.temperature, self.feature_weight = model, weight, temperature, feature_weight
        self._features: dict[str, Tensor] = {}
        self.watch(model, "teacher")

    def watch(self, model: nn.Module, role: str = "student") -> None:
        """Keep the features of `model`'s forward passes. These hooks leave its convolutions fused."""
        dropout: dict[str, Tensor] = {}

        def before(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            input = args[0] if args else next(iter(kwargs.values()))
            if isinstance(layer, nn.Dropout):
                dropout["input"] = input.clone() if layer.inplace else input
            else:
                self._features[role] = dropout["input"] if input is dropout.get("output") else input

        for layer in model.modules() if self.feature_weight else ():
            if isinstance(layer, nn.Linear | nn.Dropout):
                layer.register_forward_pre_hook(before, with_kwargs=True)
            if isinstance(layer, nn.Dropout):
                layer.register_forward_hook(lambda _, __, output: dropout.update(output=output))

    def blend(self, label_loss: Tensor, logits: Tensor, images: Tensor) -> Tensor:
        """The loss to train on, for a student that gave `logits` for `images`."""
        with torch.no_grad():
            targets = self.model(images)
        ours, theirs = (F.log_softmax(each.float() / self.temperature, 1) for each in (logits, targets))
        # Softening shrinks the gradient by the temperature's square.
        divergence = self.temperature**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        loss = (1 - self.weight) * label_loss + self.weight * divergence
        if not self.feature_weight:
            return loss
        ours, theirs = (self._features.pop(role).float() for role in ("student", "teacher"))
        return loss + self.feature_weight * F.mse_loss(ours, theirs) / theirs.square().mean()


def teacher_of(run: Run) -> str | None:
    return None if run.arm == "stock" else run.config.mask.teacher


def load_teacher(run: Run, session: Session) -> Teacher | None:
    if teacher_of(run) is None:
        return None
    model, mask = starting_model(_source(run), session), run.config.mask
    if teacher_of(run) == "baseline":
        model.load_state_dict(session.world.from_leader(lambda: _baseline_weights(run)))
    return Teacher(model.eval(), mask.teacher_weight, mask.temperature, mask.feature_weight)


def check_teachers(runs: list[Run], session: Session) -> None:
    """Raise a `UserError` if a run that is still to be trained will not get its teacher."""
    taught = [run for run in runs if teacher_of(run) is not None and run.load_result() is None]
    for run in taught:
        if teacher_of(run) == "baseline" and (not run.config.baseline or _baseline(run).load_result() is not None):
            _baseline_weights(run)
    for run in taught[:1]:
        if teacher_of(run) != "baseline":
            _check_starting_weights(_source(run), session)
        if run.config.mask.feature_weight:
            _check_features(run, session)


def _source(run: Run) -> Run:
    """The run that starts from the teacher's file, if there is one."""
    model = replace(run.config.model, weights=run.config.mask.teacher_file or run.config.model.weights)
    return replace(run, config=replace(run.config, model=model))


@torch.no_grad()
def _check_features(run: Run, session: Session) -> None:
    teacher = Teacher(starting_model(_source(run), session), 1, 1, feature_weight=1)
    teacher.watch(student := starting_model(run, session))
    images = torch.zeros(2, *session.batches.preprocessing.input_size, device=session.hardware.device)
    for model in (student, teacher.model):
        model.eval()(images)
    widths = [features.shape[-1] for features in teacher._features.values()]
    if len(set(widths)) != 1:
        fault = (
            "the model has {} and its teacher {}".format(*widths) if widths else f"{run.config.model.name} calls none"
        )
        raise UserError(
            f"mask.feature_weight compares the inputs of the last nn.Linear, but {fault}. Set mask.feature_weight=0."
        )
    with _Dropouts() as dropouts:
        student.train()(images)
    if any(output is teacher._features["student"] for output in dropouts.outputs):
        raise UserError(
            f"mask.feature_weight would count as error what {run.config.model.name} drops before its last nn.Linear "
            "with F.dropout. Use an nn.Dropout there, turn it off (in timm, drop_rate), or set mask.feature_weight=0."
        )


class _Dropouts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if function is F.dropout and kwargs["p"] and kwargs["training"]:
            self.outputs.append(output)
        return output


def _check_starting_weights(run: Run, session: Session) -> None:
    """What model.weights does not supply is drawn at random, so it differs between two seeds."""
    first, second = (starting_model(replace(run, seed=seed), session).state_dict() for seed in (0, 1))
    if fresh := [key for key in first if not torch.equal(first[key], second[key])]:
        raise UserError(
            f"mask.teacher={teacher_of(run)} needs a trained model, but {fresh[0]} starts afresh: "
            f"{run.config.model.weights} has another shape there. "
            "Give weights that were trained on this data with this stem, or use mask.teacher=baseline."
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
