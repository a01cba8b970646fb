"""One checked ONNX file, in float or int8."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import explaining_batches, for_model, read_inputs
from maskconv.conv import masked_layers
from maskconv.deploy.packages import require
from maskconv.deploy.runtimes import OnnxModel
from maskconv.deploy.saving import save_onnx
from maskconv.surgery import restore
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import arguments_for, copy_model, tensors_in, unwrap
from maskconv.utils.errors import first_line
from maskconv.utils.examples import outputs_on, relative_difference
from maskconv.utils.files import StrPath, atomic_path
from maskconv.utils.private import tree_flatten, tree_map_only, tree_unflatten

TOLERANCE = 1e-3  # of an output's largest value, for a float file
_LEAST_FOR_INT8 = 4
_BATCH_FIRST = (
    "A file for any batch size needs tensors with the batch first, in and out, and no loop over its images. "
    "Export a module that runs a detector's backbone and heads, and decode its outputs outside the file."
)


def export_onnx(
    model: nn.Module | StrPath,
    batches: Iterable[Any],
    path: StrPath,
    *,
    int8: bool = False,
    symmetric: bool = False,
    samples: int | None = None,
    progress: bool = True,
) -> Path:
    """Write `model` in evaluation mode as one ONNX file for any batch size, and return its path.

    The file is run on other inputs than those that made it, and is kept only if it passes. `model` stays as it was.

    Args:
        model: A module or, with `int8`, the path of a float ONNX file.
        batches: Inputs or (input, target) pairs, like those that the model will meet. Targets are not used.
        int8: Quantise weights and activations, for ONNX Runtime and OpenVINO. Zero weights stay zero.
        symmetric: With `int8`, write signed activations with no zero point, as TensorRT needs.
        samples: How many inputs int8 takes from `batches`. By default up to 1,024, and fewer large ones.
    """
    require()
    if not int8 and symmetric:
        raise ValueError("symmetric=True is a form of int8. Add int8=True.")
    if not (int8 and isinstance(model, str | os.PathLike)):
        check_module(model)
    if (target := Path(path).expanduser()).is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name the file, such as {target / 'model.onnx'}.")
    if isinstance(model, nn.Module):
        model = copy_model(unwrap(model)).cpu().float().eval()
    elif target.exists() and target.samefile(Path(model).expanduser()):
        raise ValueError(f"The int8 file would replace {model}, which it is made from. Give it another name.")
    runner = model if isinstance(model, nn.Module) else OnnxModel(model)
    inputs = as_one([for_model(input, runner) for input in read_inputs(batches, samples if int8 else 5, runner)])
    if int8 and len(tensors_in(inputs)[0]) < _LEAST_FOR_INT8:
        raise ValueError("There are too few samples to choose int8's ranges from. Give about 1,000 real inputs.")
    with explaining_batches():
        outputs_on(runner, [_rows(inputs, 0, 2)])
    with atomic_path(target) as partial, tempfile.TemporaryDirectory() as folder:
        if not isinstance(runner, OnnxModel):
            runner = _write_float(runner, inputs, Path(folder, "float.onnx") if int8 else partial)
        if int8:
            from maskconv.deploy.int8.quantising import quantise

            named = runner.by_name(*arguments_for(runner, inputs))
            quantise(runner.path, named, partial, use_all=bool(samples), symmetric=symmetric, progress=progress)
    return target


def as_one(inputs: list[Any]) -> Any:
    """All batches as one."""
    leaves, layouts = zip(*map(tree_flatten, inputs), strict=True)
    shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(input)) for input in inputs}
    if len(shapes) > 1 or any(layout != layouts[0] for layout in layouts):
        raise ValueError("The file takes inputs of one size, and these batches have several. Resize them to one.")
    sizes = [{tensor.shape[:1] for tensor in tensors_in(input)} for input in inputs]
    if any(len(each) > 1 or () in each for each in sizes):
        raise ValueError(f"The tensors of one batch differ in length. {_BATCH_FIRST}")
    joined = [torch.cat(each) if isinstance(each[0], Tensor) else each[0] for each in zip(*leaves, strict=True)]
    return tree_unflatten(joined, layouts[0])


def _rows(inputs: Any, start: int, end: int) -> Any:
    """These samples. Where there are too few, the first ones come round again."""
    return tree_map_only(Tensor, lambda tensor: tensor[torch.arange(start, end) % len(tensor)], inputs)


def _write_float(model: nn.Module, inputs: Any, path: Path) -> OnnxModel:
    """`model` is a copy, which may be changed."""
    trials = [_rows(inputs, 2, 5), _rows(inputs, 4, 5)]
    expected = outputs_on(model, trials)
    # Stock layers leave their masks out of the file. The user's own convolution need not compute what they do.
    if not any(getattr(layer, "own_conv", None) for layer in masked_layers(model).values()):
        with suppress(ValueError):
            restore(model)
    try:
        save_onnx(model, _rows(inputs, 0, 2), path)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise ValueError(f"torch.onnx cannot export this model ({cause}). {_BATCH_FIRST}") from error
    try:
        file = OnnxModel(path)
        difference = relative_difference(outputs_on(file, trials), expected)
    except Exception as error:  # onnxruntime's errors have no common base.
        raise ValueError(f"The file fails in ONNX Runtime ({' '.join(str(error).split())}). {_BATCH_FIRST}") from error
    if difference > TOLERANCE:
        raise ValueError(
            f"On other inputs, the file's outputs differ from the model's by {difference:.1e} of the largest, and "
            f"{TOLERANCE:.0e} is allowed. Take out what is random in evaluation, or depends on the batch's size."
        )
    return file
