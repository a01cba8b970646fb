"""Training a model under final channel masks as the smaller stock network that it is.

A dead channel that every reader masks has no effect, and is cut out. One that an unmasked layer reads, such as `fc`,
carries batch norm's shift there, and both go on learning. So it keeps its place, and only the convolutions skip it.
"""

import logging
from types import EllipsisType

import torch
from torch import Tensor, nn

from maskconv.config.schema import OptimizerConfig
from maskconv.conv import masked_layers
from maskconv.masks.channels.cutting import live_channels, replace_tensor
from maskconv.masks.channels.graph import Slot
from maskconv.masks.schedules import FixedSchedule, GradualSchedule, Schedule
from maskconv.surgery.convert import restore
from maskconv.surgery.shrink.removal import without_unread_channels
from maskconv.training.arms import Learner
from maskconv.training.optimizers import LR_SCALE, build_optimizer
from maskconv.utils.calling import copy_model, kept_random_state, tensors_in
from maskconv.utils.errors import first_line
from maskconv.utils.examples import relative_difference

log = logging.getLogger(__name__)

Place = tuple[Tensor, ...] | EllipsisType
"""The index at which a full tensor holds the narrow one."""


class NarrowLearner:
    """The live part of a learner. `full` stands still until `write_back`."""

    @torch.no_grad()
    def __init__(self, full: Learner, model: nn.Module, places: dict[str, Place], config: OptimizerConfig) -> None:
        self.model, self.optimizer, self._full = model, build_optimizer(model, config), full
        for group, original in zip(self.optimizer.param_groups, full.optimizer.param_groups, strict=True):
            group[LR_SCALE] = original.get(LR_SCALE, 1)
        ours, theirs = model.state_dict(keep_vars=True), full.model.state_dict(keep_vars=True)
        self._pairs = [(ours[key], theirs[key], place) for key, place in places.items()]
        for part, whole, place in self._pairs:
            part.copy_(whole[place])
            for name, value in full.optimizer.state.get(whole, {}).items():
                # Fused optimizers need a state in its parameter's memory format.
                cut = torch.empty_like(part).copy_(value[place]) if value.dim() else value.clone()
                self.optimizer.state[part][name] = cut

    @torch.no_grad()
    def write_back(self) -> None:
        """Bring the full model and its optimizer up to date."""
        for ours, theirs in zip(self.optimizer.param_groups, self._full.optimizer.param_groups, strict=True):
            theirs["lr"] = ours["lr"]
        for part, whole, place in self._pairs:
            whole[place] = part
            for name, value in self.optimizer.state.get(part, {}).items():
                state = self._full.optimizer.state[whole]
                if name not in state:
                    state[name] = torch.zeros_like(whole if value.dim() else value)
                state[name][place if value.dim() else ...] = value

    def write_gradients(self) -> None:
        """Give the full model the last step's gradients of the convolutions and linear layers."""
        for part, whole, place in self._pairs:
            if part.dim() > 1 and part.grad is not None:
                if whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
                whole.grad[place] = part.grad


def masks_are_final(schedule: Schedule | None) -> bool:
    """Types are compared exactly, as a subclass may change its masks at any time."""
    if type(schedule) is FixedSchedule:
        return schedule.steps_done >= schedule.start_step
    if type(schedule) is GradualSchedule:
        return schedule.steps_done >= schedule.end_step
    return schedule is None


def narrow(learner: Learner, images: Tensor, config: OptimizerConfig) -> NarrowLearner | None:
    """None unless the masks remove whole channels and nothing else, and the smaller network gives the same outputs."""
    if not _has_channel_masks(learner.model):
        return None
    try:
        with kept_random_state():
            model, places = _narrow_network(learner.model, images.shape[1:])
    except Exception as error:  # a forward with its channel counts written into it fails in a way of its own
        log.info("  Training at full size, as the dead channels cannot be cut out: %s", first_line(error))
        return None
    like = next(learner.model.parameters())
    model.to(like.dtype).to(like.device).train()
    sizes = (sum(map(torch.numel, each.parameters())) for each in (model, learner.model))
    log.info("  Training without the dead channels: %d of %d parameters.", *sizes)
    learner.optimizer.zero_grad()
    places = {key: place if place is ... else tuple(x.to(like.device) for x in place) for key, place in places.items()}
    return NarrowLearner(learner, model, places, config)


def _has_channel_masks(model: nn.Module) -> bool:
    """A quick test that spares other masks the tracing: some input channel is dead, and live filters are alike."""
    found = False
    for layer in masked_layers(model).values():
        if layer.weight_transform is not None or layer.gradient_rule is not None or layer._tied:
            return False
        if layer.own_conv is not None:
            return False
        if layer.mask is not None:
            counts = layer.mask.flatten(1).sum(1)
            if ((counts != 0) & (counts != counts.max())).any():
                return False
            found = found or not layer.mask.transpose(0, 1).flatten(1).any(1).all()
    return found


def _narrow_network(model: nn.Module, image_shape: torch.Size) -> tuple[nn.Module, dict[str, Place]]:
    """The smaller network, as yet with noise for weights, and the place of each of its tensors."""
    torch.default_generator.manual_seed(0)
    full, images = _with_noise(model), torch.randn(2, *image_shape, dtype=torch.float64)
    small, kept = without_unread_channels(full, images[:1])
    for layer in small.modules():
        if type(layer) is nn.Conv2d and layer.groups == 1 and not layer.weight.all():
            _LiveConv2d.adopt(layer)
    places = _places(model, small, kept)
    # The trace allows what changes only the outputs in training mode, as dropout over fewer channels does.
    if relative_difference(_outputs(small, images), _outputs(full, images)) > 1e-8:
        raise ValueError("the outputs would change.")
    return small, places


def _with_noise(model: nn.Module) -> nn.Module:
    """A stock copy that is zero only where it is masked, so that no weight that can still learn passes for dead."""
    copy = restore(copy_model(model)).cpu().double()
    for values in copy.state_dict().values():
        if values.is_floating_point() and values.dim() > 1:
            nn.init.kaiming_uniform_(values, nonlinearity="linear")
        elif values.is_floating_point():
            values.uniform_(0.5, 1.5)
    for name, layer in masked_layers(model).items():
        if layer.mask is not None:
            copy.get_submodule(name).get_parameter("weight").detach().mul_(layer.mask.cpu())
    return copy


def _places(model: nn.Module, small: nn.Module, kept: dict[Slot, Tensor]) -> dict[str, Place]:
    """A masked weight is where its mask is live, and a vector where its channels stayed."""
    # By tensor, as a module that is used twice has two names.
    live = {layer.weight: layer.mask for layer in masked_layers(model).values() if layer.mask is not None}
    whole, places = model.state_dict(keep_vars=True), dict[str, Place]()
    for slot, stays in kept.items():
        tensor = whole.get(slot.name if slot.role == "holds" else f"{slot.name}.bias")
        if slot.role != "reads" and tensor is not None and tensor.dim() == 1:
            live[tensor] = stays
    for key, part in small.state_dict().items():
        entries = live.get(whole[key], torch.tensor(True)).expand(whole[key].shape)
        if part.numel() != entries.count_nonzero() or (part.dim() > 1 and not part.all()):
            raise ValueError(f"the live weights of {key} are not those of its live channels.")
        if part.shape == entries.shape:
            places[key] = ...
        else:
            channels = entries.reshape(*entries.shape[:2], -1).any(-1)
            places[key] = tuple(index.view(part.shape[:2]) for index in channels.nonzero(as_tuple=True))
    return places


@torch.no_grad()
def _outputs(model: nn.Module, images: Tensor) -> list[Tensor]:
    torch.default_generator.manual_seed(0)  # for dropout
    return tensors_in([model.train(mode)(images.clone()) for mode in (False, True)])


class _LiveConv2d(nn.Conv2d):
    """Holds and computes only its live weights, between activations that keep their dead channels."""

    inputs: Tensor
    outputs: Tensor

    @classmethod
    def adopt(cls, layer: nn.Conv2d) -> None:
        inputs, outputs = live_channels(layer, "in"), live_channels(layer, "out")
        replace_tensor(layer, "weight", layer.weight[outputs][:, inputs])
        layer.register_buffer("inputs", inputs.nonzero().flatten(), persistent=False)
        layer.register_buffer("outputs", outputs.nonzero().flatten(), persistent=False)
        layer.__class__ = cls

    def forward(self, input: Tensor) -> Tensor:
        # Indexing gives a contiguous tensor, so it is done with the axes in their order in memory.
        axis = 3 if input.is_contiguous(memory_format=torch.channels_last) else 1
        if len(self.inputs) < self.in_channels:
            input = input.movedim(1, axis).index_select(axis, self.inputs).movedim(axis, 1)
        output = self._conv_forward(input, self.weight, None)
        if len(self.outputs) < self.out_channels:
            live = output.movedim(1, axis)
            zeros = live.new_zeros(*live.shape[:axis], self.out_channels, *live.shape[axis + 1 :])
            output = zeros.index_copy_(axis, self.outputs, live).movedim(axis, 1)
        return output if self.bias is None else output + self.bias.to(output.dtype)[:, None, None]
