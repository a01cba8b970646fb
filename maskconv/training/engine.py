"""The work on the device: one training step, and one evaluation."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskconv.config.schema import Config
from maskconv.data.batches import Batch
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.training.arms import Learner
from maskconv.training.distillation import Teacher
from maskconv.training.narrow import NarrowLearner, masks_are_final, narrow
from maskconv.training.optimizers import learning_rate
from maskconv.utils.private import _BatchNorm

# torch 2.13 renamed this argument.
_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"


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
        self.total_steps = steps if self.schedule is None or not steps else self.schedule.total_steps
        self._config, self._steps, self._hardware, self._world = config, steps, hardware, world
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self._may_narrow = config.kernel == "auto"
        self._train_with(learner)

    @property
    def model(self) -> nn.Module:
        """The learner's model, in the full shape and brought up to date."""
        if isinstance(self._active, NarrowLearner):
            self._active.write_back()
        return self._learner.model

    def show_gradients(self) -> None:
        """Make sure that the weights of the learner's model hold the last step's gradients."""
        if isinstance(self._active, NarrowLearner):
            self._active.write_gradients()

    def _train_with(self, learner: Learner | NarrowLearner) -> None:
        self._active, self.optimizer = learner, learner.optimizer
        self._forward: Any = learner.model
        if self._world.size > 1:
            # Masks are made equal on all ranks, and running statistics are averaged when they are needed.
            unsynced: dict[str, Any] = {_SYNC_BUFFERS: False}
            self._forward = DistributedDataParallel(learner.model, **unsynced)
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
        clock = step if self.schedule is None else self.schedule.clock
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self._config.optimizer, clock, self._steps)
        self.optimizer.zero_grad()
        with self._hardware.autocast():
            logits = self._forward(images)
            loss = F.cross_entropy(logits, labels, label_smoothing=self._config.label_smoothing)
            objective = loss if self._teacher is None else self._teacher.blend(loss, logits, images)
        self._scaler.scale(objective).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.schedule is not None:
            self.schedule.step()
        classes = labels.argmax(1) if labels.is_floating_point() else labels  # a mixed image counts as its larger part
        return torch.stack([loss.detach().float(), 100 * (logits.argmax(1) == classes).float().mean()])

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> tuple[float, float, float]:
        """Loss, top-1 and top-5 in percent, over the batches of all processes."""
        loss = torch.zeros((), device=self._hardware.device)
        counts = torch.zeros(3, dtype=torch.int64, device=self._hardware.device)
        model = self._active.model.eval()
        for images, labels in batches:
            with self._hardware.autocast():
                logits = model(images).float()
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            loss += F.cross_entropy(logits, labels, reduction="sum")
            counts[0] += len(labels)
            counts[1:] += torch.stack([hits[:, 0].sum(), hits.sum()])
        model.train()
        seen, top1, top5 = self._world.sum(counts).tolist()
        return self._world.sum(loss).item() / seen, 100 * top1 / seen, 100 * top5 / seen

    def average_statistics(self) -> None:
        """Give every process the mean of all processes' batch-norm statistics."""
        if self._world.size > 1:
            for module in self._active.model.modules():
                if isinstance(module, _BatchNorm):
                    for statistic in (module.running_mean, module.running_var):
                        if statistic is not None:
                            self._world.sum(statistic).div_(self._world.size)

    def weights_are_finite(self) -> bool:
        """Those of the full model, which this brings up to date."""
        return bool(torch.stack([values.isfinite().all() for values in self.model.state_dict().values()]).all())

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._may_narrow = self._config.kernel == "auto"
        if self._active is not self._learner:
            self._train_with(self._learner)

    def _parts(self) -> dict[str, Any]:
        model, optimizer = self.model, self._learner.optimizer
        parts = {"model": model, "optimizer": optimizer, "scaler": self._scaler, "schedule": self.schedule}
        return {name: part for name, part in parts.items() if part is not None}
