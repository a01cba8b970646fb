"""The work on the device: one training step, and one evaluation."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskconv.config.names import is_own
from maskconv.config.schema import Config
from maskconv.data.batches import Batch
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.training.arms import Learner
from maskconv.training.averaging import Average
from maskconv.training.distillation import Teacher
from maskconv.training.fusing import fused_if_masked
from maskconv.training.losses import build_loss
from maskconv.training.narrow import NarrowLearner, masks_are_final, narrow
from maskconv.training.optimizers import LR_SCALE, learning_rates
from maskconv.utils.private import _BatchNorm

# torch 2.13 renamed this argument.
_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"


class Score(NamedTuple):
    """Accuracies are in percent. `correct` has a 1 or a 0 for each image, in the data's order."""

    loss: float
    top1: float
    top5: float
    correct: str


class Engine:
    """`steps` is the length of one dense training; a schedule that rewinds makes `total_steps` longer.

    Once channel masks are final, the steps train a narrower copy of the model, and `optimizer` is that copy's.
    """

    def __init__(
        self,
        learner: Learner,
        config: Config,
        steps: int,
        hardware: Hardware,
        world: World,
        teacher: Teacher | None = None,
    ) -> None:
        self._learner, self.schedule, self._teacher = learner, learner.schedule, teacher
        self.rate = config.optimizer.lr
        self.total_steps = steps if self.schedule is None or not steps else self.schedule.total_steps
        self._config, self._hardware, self._world = config, hardware, world
        self._rate, self._loss = learning_rates(config.optimizer, steps), build_loss(config, hardware.device)
        self._average = Average(learner.model, config.optimizer.average) if config.optimizer.average else None
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        # Narrowing needs an optimizer that treats each weight alone, and an average needs the full model at every step.
        elementwise = config.optimizer.name in ("sgd", "adamw")
        self._can_narrow = config.kernel == "auto" and elementwise and self._average is None
        if config.mask.feature_weight and config.mask.linear:
            self._can_narrow = False  # it could cut the features that are compared with the teacher's
        self._may_narrow = self._can_narrow
        if teacher is not None:
            teacher.model = self._fused(teacher.model)
        self._train_with(learner)

    @property
    def model(self) -> nn.Module:
        """The learner's model, in the full shape and brought up to date."""
        if isinstance(self._active, NarrowLearner):
            self._active.write_back()
        return self._learner.model

    @property
    def final_model(self) -> nn.Module:
        """The model that is evaluated and that the run gives: the average if there is one."""
        return self.model if self._average is None else self._average.model

    def show_gradients(self) -> None:
        """Make sure that the weights of the learner's model hold the last step's gradients."""
        if isinstance(self._active, NarrowLearner):
            self._active.write_gradients()

    def _fused(self, model: nn.Module) -> nn.Module:
        return fused_if_masked(model, self._learner.model, self._config, self._hardware)

    def _train_with(self, learner: Learner | NarrowLearner) -> None:
        self._active, self.optimizer = learner, learner.optimizer
        if self._teacher is not None:
            self._teacher.watch(learner.model)
        self._forward: Any = self._fused(learner.model)
        self._unsynced: Any = nullcontext
        if self._world.size > 1:
            # Masks are made equal on all ranks, and running statistics are averaged when they are needed.
            options: dict[str, Any] = {_SYNC_BUFFERS: False, "find_unused_parameters": is_own(self._config.model.name)}
            self._forward = DistributedDataParallel(self._forward, **options)
            self._unsynced = self._forward.no_sync
        if self._config.compile or self._config.cuda_graphs:
            # Earlier runs' graphs hold memory, and count towards the limit at which torch stops compiling.
            torch.compiler.reset()
            self._forward = torch.compile(self._forward, mode="reduce-overhead" if self._config.cuda_graphs else None)

    def train_step(self, batch: Batch, step: int) -> Tensor:
        """Returns the loss on the labels and the accuracy as one tensor on the device: nothing here waits for it."""
        images, labels = batch
        if self._may_narrow and masks_are_final(self.schedule):
            self._may_narrow = False
            if (smaller := narrow(self._learner, images, self._config.optimizer)) is not None:
                self._train_with(smaller)
        self.rate = self._rate(step if self.schedule is None else self.schedule.clock)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * group.get(LR_SCALE, 1)
        self.optimizer.zero_grad()
        figures = self._accumulate(images, labels)
        if (clip := self._config.optimizer.clip) is not None:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._active.model.parameters(), clip)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.schedule is not None:
            self.schedule.step()
        if self._average is not None:
            self._average.update(step)
        return figures

    def _accumulate(self, images: Tensor, labels: Tensor) -> Tensor:
        """The batch in `optimizer.accumulate` passes. Processes exchange gradients after the last alone."""
        if (passes := self._config.optimizer.accumulate) == 1:
            return self._backward(images, labels)
        figures = []
        for number, (part, targets) in enumerate(zip(*(x.tensor_split(passes) for x in (images, labels)), strict=True)):
            share = len(part) / len(images)
            with self._unsynced() if number < passes - 1 else nullcontext():
                figures.append(share * self._backward(part, targets, share))
        return torch.stack(figures).sum(0)

    def _backward(self, images: Tensor, labels: Tensor, share: float = 1) -> Tensor:
        with self._hardware.autocast():
            logits = self._forward(images)
            loss = self._loss(logits, labels)
            objective = loss if self._teacher is None else self._teacher.blend(loss, logits, images)
        self._scaler.scale(objective if share == 1 else share * objective).backward()
        classes = labels.argmax(1) if labels.is_floating_point() else labels  # a mixed image counts as its larger part
        return torch.stack([loss.detach().float(), 100 * (logits.argmax(1) == classes).float().mean()])

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Score:
        """Over the batches of all processes, to which the images were dealt in turn."""
        world, device = self._world, self._hardware.device
        loss = torch.zeros((), device=device)
        hits = [torch.zeros(0, 2, dtype=torch.int64, device=device)]  # a process may have no images
        model = self._fused((self._average or self._active).model).eval()
        for images, labels in batches:
            with self._hardware.autocast():
                logits = model(images).float()
            loss += F.cross_entropy(logits, labels, reduction="sum")
            best = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            hits.append(torch.stack([best[:, 0], best.any(1)], dim=1).long())
        model.train()
        own = torch.cat(hits)
        seen = int(world.sum(torch.tensor(len(own), device=device)))
        everyone = own.new_zeros(seen, 2)
        everyone[world.rank :: world.size] = own
        top1, top5 = world.sum(everyone).T.tolist()
        percentages = 100 * sum(top1) / seen, 100 * sum(top5) / seen
        return Score(world.sum(loss).item() / seen, *percentages, "".join(map(str, top1)))

    def average_statistics(self) -> None:
        """Give every process the mean of all processes' batch-norm statistics."""
        if self._world.size > 1:
            holders = [holder for holder in (self._active, self._average) if holder is not None]
            for module in (module for holder in holders for module in holder.model.modules()):
                if isinstance(module, _BatchNorm):
                    for statistic in (module.running_mean, module.running_var):
                        if statistic is not None:
                            self._world.sum(statistic).div_(self._world.size)

    def weights_are_finite(self) -> bool:
        """Those of the full model, which this brings up to date."""
        # Buffers of the user's own may hold infinities by design, as an attention mask does.
        norms = (module for module in self.model.modules() if isinstance(module, _BatchNorm))
        tensors = [*self._learner.model.parameters(), *(values for norm in norms for values in norm.buffers())]
        return bool(torch.stack([values.isfinite().all() for values in tensors]).all())

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._may_narrow = self._can_narrow
        if self._active is not self._learner:
            self._train_with(self._learner)

    def _parts(self) -> dict[str, Any]:
        models = {"unaveraged": self._average and self.model, "model": self.final_model}
        parts = models | {"optimizer": self._learner.optimizer, "scaler": self._scaler, "schedule": self.schedule}
        return {name: part for name, part in parts.items() if part is not None}
