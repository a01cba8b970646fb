"""`fuse`, and the module that it returns."""

from typing import Any

import torch
from torch import Tensor, nn

from maskconv.fusion import layers
from maskconv.fusion.capture import is_switch
from maskconv.fusion.program import Program
from maskconv.fusion.view import View
from maskconv.kernels.buffers import Buffers
from maskconv.utils.calling import call, tensors_in, unwrap
from maskconv.utils.examples import Example, check_arguments, evaluating, map_floats
from maskconv.utils.private import has_hooks, has_tangents, is_eager

_REMEMBERED_CALLS = 8  # for each module; a caller's ever new strings must not fill the memory


class Runner:
    """Runs modules by their programs, which it captures when they are first needed or out of date."""

    def __init__(self) -> None:
        self.programs: dict[nn.Module, dict[object, Program]] = {}
        self._buffers = Buffers()

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values = *args, *kwargs.values()
        if has_hooks(module) or not _may_fuse(tensors_in(values)):
            return module(*args, **kwargs)
        switches = tuple(value if is_switch(value) else ... for value in values)
        key = module.training, torch.is_grad_enabled(), tuple(kwargs), switches
        known = self.programs.get(module, {})
        program = known.get(key)
        if program is None or not program.attributes.are_unchanged():
            program = Program(module, args, kwargs, self._buffers)
            self.programs[module] = dict([*known.items()][-_REMEMBERED_CALLS:]) | {key: program}
        return program(args, kwargs, self._run_unfollowed)

    def _run_unfollowed(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own `forward`, in which each submodule runs by its program."""
        if has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
            return module(*args, **kwargs)
        return View(module, self).forward(*args, **kwargs)

    read = staticmethod(getattr)
    write = staticmethod(setattr)


def _may_fuse(tensors: list[Tensor]) -> bool:
    on_cpu = all(tensor.is_cpu for tensor in tensors) and not torch.is_autocast_enabled("cpu")
    return is_eager(*tensors) and on_cpu and not has_tangents()


class Fused(nn.Module):
    """Computes what `unfused` does, and shares its submodules, Parameters, `state_dict`, mode and attributes."""

    unfused: nn.Module
    _runner: Runner

    def __init__(self, model: nn.Module) -> None:
        own = vars(nn.Module()) | {"unfused": model, "_runner": Runner()}
        for name in ("training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            del own[name]  # and so the model's is found
        vars(self).update({name: vars(model)[name] if "state_dict" in name else each for name, each in own.items()})

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.unfused(*args, **kwargs)
        return self._runner.call(self.unfused, *args, **kwargs)

    def explain(self, example_input: Example) -> dict[nn.Module, tuple[str | None, str]]:
        """For `summary`: each convolution's kernel in inference, and what it is fused with or why it is not."""
        with evaluating(self):
            call(self, map_floats(torch.clone, example_input))
            programs = [each for known in self._runner.programs.values() for each in known.values()]
            programs = [each for each in programs if each.attributes.are_unchanged()]
        reasons = {module: reason for each in programs for module, reason in each.reasons.items()}
        stages = {stage.convolution: stage for each in programs for stage in each.stages}
        around: dict[nn.Module, str] = {}
        for name, module in self.unfused.named_modules():  # inner ones come later
            if reason := "it has hooks" if has_hooks(module) else reasons.get(module):
                around |= dict.fromkeys(module.modules(), f": {name or 'the model'} runs its own code, as {reason}")
        notes: dict[nn.Module, tuple[str | None, str]] = {}
        for layer in self.modules():
            if stage := stages.get(layer):
                notes[layer] = stage.kernel, " + ".join(stage.parts) or "alone" + around.get(layer, "")
            elif isinstance(layer, nn.Conv2d):
                obstacle = layers.obstacle(layer)
                notes[layer] = (
                    None,
                    f"no: it {obstacle}" if obstacle else "no" + around.get(layer, ": not on this input"),
                )
        return notes

    def train(self, mode: bool = True) -> "Fused":
        self.unfused.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unfused.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.unfused._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "Fused":
        self.unfused._apply(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["unfused"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(Fused, name):
            vars(self)[name] = value
        else:
            setattr(self.unfused, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.unfused,)


def fuse(model: nn.Module, example_input: Example) -> Fused:
    """A module that computes what `model` does, on the same Parameters, and is faster on a CPU in float32.

    It follows every later change of `model`, and takes inputs of any size. If `model` is in evaluation mode, its
    weights are packed now, on `example_input`, so that the first call is as quick as the others.
    """
    check_arguments(model, example_input)
    model = model.unfused if isinstance(model, Fused) else model
    if unwrap(model) is not model:
        raise TypeError(f"Cannot fuse a {type(model).__name__}. Fuse the model inside it, and wrap the result.")
    fast = Fused(model)
    if not model.training:
        with evaluating(model):
            call(fast, map_floats(torch.clone, example_input))
    return fast
