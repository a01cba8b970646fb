"""The way to torch's private modules and to what the kernels ask of them, as any release may rename these."""

import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase  # noqa: F401
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd  # noqa: F401
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten  # noqa: F401

_FOR_FAST_KERNELS = (
    "_C._are_functorch_transforms_active",
    "_C._conv_determine_backend_memory_format",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._has_storage",
    "_C._len_torch_dispatch_stack",
    "_C._select_conv_backend",
    "Tensor._is_view",
    "Tensor._is_zerotensor",
    "Tensor._version",
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
)
_FOR_PACKING = "ops.mkldnn._convolution_pointwise", "ops.mkldnn._reorder_convolution_weight"
_FOR_PRECISION = "cpu._is_avx512_bf16_supported"
_FOR_MATRIX_UNITS = "cpu._is_amx_tile_supported"


def _has(path: str) -> bool:
    owner: object = torch
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner is not None


# Without one of them, each yes-or-no question below gets the careful answer, under which only the dense kernel runs.
_UNSURE = not all(map(_has, _FOR_FAST_KERNELS))

EXTENSION_FILE = torch._C.__file__


def cpu_has_bfloat16() -> bool:
    """Whether this processor multiplies in bfloat16 itself. Any other emulates it, more slowly than float32."""
    asks = _has(_FOR_PRECISION) and torch.backends.mkldnn.is_available()
    return asks and torch.cpu._is_avx512_bf16_supported()


def cpu_has_matrix_units() -> bool:
    """Intel's AMX, which multiplies in bfloat16."""
    return _has(_FOR_MATRIX_UNITS) and torch.cpu._is_amx_tile_supported()


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors with values, and nothing is tracing or transforming the operations on them."""
    if _UNSURE or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return all(map(_is_ordinary, tensors))


def _is_ordinary(tensor: Tensor | None) -> bool:
    return tensor is None or (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def has_tangents() -> bool:
    """Whether forward-mode derivatives may be under way, which only torch's own operations carry."""
    return _UNSURE or torch.autograd.forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether this may be running under `torch.func` or forward-mode differentiation."""
    return _UNSURE or torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """In torch 2.9, the public function is true under `torch.compile` too. The flag behind it is right."""
    return torch.compiler.is_exporting() if _UNSURE else torch.compiler._is_exporting_flag


def may_be_view(tensor: Tensor) -> bool:
    return _UNSURE or tensor._is_view()


def write_count(tensor: Tensor) -> int:
    """How often torch has written to `tensor` in place."""
    return tensor._version


def stock_format(input: Tensor, weight: Tensor, geometry: tuple[object, ...]) -> torch.memory_format:
    """The memory format of the stock convolution's results for eager tensors. It depends on torch's backend."""
    if input.dim() == 3:
        return torch.contiguous_format
    backend = torch._C._select_conv_backend(input, weight, None, *geometry)  # type: ignore[attr-defined]
    return torch._C._conv_determine_backend_memory_format(input, weight, backend)  # type: ignore[attr-defined]


def packed_convolution(weight: Tensor, geometry: Any, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A 2d convolution on a CPU. With oneDNN, a float32 weight is rearranged once, for inputs of about `shape`."""
    if not (weight.dtype == torch.float32 and torch.backends.mkldnn.is_available() and all(map(_has, _FOR_PACKING))):
        weight = weight.contiguous(memory_format=torch.channels_last)
        return lambda input: torch.convolution(input, weight, None, *geometry)
    settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)
    return lambda input: torch.ops.mkldnn._convolution_pointwise.default(
        input, packed, None, *settings, "none", [], None
    )


_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [table for name, table in vars(nn.modules.module).items() if name.removeprefix("_global") in _HOOKS]


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _HOOKS]


_CAPTURE_SETTINGS = {
    # The defaults trust that hooks and Parameters stay as they were, and put torch's code in place of the user's.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "capture_autograd_function": False,
    "trace_numpy": False,
    "allow_unspec_int_on_nn_module": True,  # or a counter would make each call a new case
    "recompile_limit": 32,  # training, evaluation, inference mode and autocast, each with a few kinds of shape
    "optimize_ddp": False,
}
_captures = itertools.count()


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], begun: list[bool]) -> Any:
    begun.append(True)
    return model(*args, **kwargs)


def captured_call(backend: Callable[..., Any]) -> Callable[..., Any]:
    """`call(model, args, kwargs)` under `torch.compile`, with settings that never change a result."""
    from torch._dynamo import config, exc

    # torch keeps graphs, their limit and its memory of which sizes vary with a function's code, so each gets its own.
    code = _call.__code__.replace(co_name=f"fused_model_{next(_captures)}")
    compiled = torch.compile(FunctionType(code, globals().copy()), backend=backend)
    settings = {name: value for name, value in _CAPTURE_SETTINGS.items() if hasattr(config, name)}

    has_failed = False

    def call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Where torch suppresses an error, it gives up that function for good, and one bad input must not cause that.
        # So until the model has begun to run, a failure goes to the model itself, which raises its own error if any.
        nonlocal has_failed
        if any(_GLOBAL_HOOKS):  # torch would not notice them
            return model(*args, **kwargs)
        begun: list[bool] = []
        try:
            with config.patch(settings | {"suppress_errors": has_failed or begun}):
                return compiled(model, args, kwargs, begun)
        except exc.TorchDynamoException:
            if begun:
                raise
        output = model(*args, **kwargs)
        has_failed = True
        return output

    return call


def example_of(node: torch.fx.Node) -> Any:
    """A tensor without values that stands for a captured node's result. None if that is no ordinary tensor."""
    value = node.meta.get("example_value")
    return value if type(value) is FakeTensor and value.layout == torch.strided else None


def called_while_compiling(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def attach_hooks_again(tensor: Tensor) -> None:
    """`torch.utils.swap_tensors` leaves a tensor its table of hooks, but cuts that table off from autograd."""
    tensor._backward_hooks = tensor._backward_hooks


def compiler_failure() -> type[Exception]:
    """The base of `torch.compile`'s errors, which takes seconds to import."""
    from torch._dynamo.exc import ShortenTraceback

    return ShortenTraceback
