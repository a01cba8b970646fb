"""Running an ONNX file on the CPU, as a module."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.deploy.packages import require
from maskconv.deploy.saving import LAYOUT_KEY
from maskconv.utils.calling import tensors_in
from maskconv.utils.files import StrPath
from maskconv.utils.private import tree_map_only

RUNTIMES = ("onnxruntime", "openvino")

Run = Callable[[dict[str, Any]], Any]
"""From arrays by name to all outputs, in the file's order."""


class OnnxModel(nn.Module):
    """The file at `path` in `runtime`, on as many threads as torch uses.

    It takes and gives tensors as the exported model did, with lists for tuples. Of another program's file, it gives
    the only output, or a list.
    """

    def __init__(self, path: StrPath, runtime: str = "onnxruntime") -> None:
        super().__init__()
        if runtime not in RUNTIMES:
            raise ValueError(f"Unknown runtime {runtime!r}. Choose from {', '.join(RUNTIMES)}.")
        require(runtime)
        import onnx

        self.path, self.runtime = Path(path).expanduser(), runtime
        file = onnx.load(self.path, format="protobuf", load_external_data=False)
        weights = {tensor.name for tensor in file.graph.initializer}
        self._inputs = [value.name for value in file.graph.input if value.name not in weights]
        self._outputs = [value.name for value in file.graph.output]
        layouts = (json.loads(entry.value) for entry in file.metadata_props if entry.key == LAYOUT_KEY)
        self._layout = next(layouts, self._outputs if len(self._outputs) > 1 else self._outputs[0])
        self._run = (_in_openvino if runtime == "openvino" else _in_onnxruntime)(self.path)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The file's inputs. Tensors that are not given under their names fill the others in order."""
        named = {name: kwargs[name] for name in self._inputs if name in kwargs}
        tensors = tensors_in((args, [value for name, value in kwargs.items() if name not in named]))
        if len(named) + len(tensors) != len(self._inputs):
            raise TypeError(f"{self.path} takes {', '.join(self._inputs)}, not {len(named) + len(tensors)} tensors.")
        return named | dict(zip((name for name in self._inputs if name not in named), tensors, strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.by_name(args, kwargs)
        arrays = self._run({name: tensor.contiguous().numpy(force=True) for name, tensor in inputs.items()})
        outputs: dict[str, Tensor] = dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
        return tree_map_only(str, outputs.__getitem__, self._layout)

    def extra_repr(self) -> str:
        return f"{os.fspath(self.path)!r}, runtime={self.runtime!r}"


def session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Or its idle threads would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def openvino_settings() -> dict[str, Any]:
    # Unasked, it would run float layers in 16 bits on processors that can.
    precision = {"INFERENCE_PRECISION_HINT": "f32"}
    return {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False, **precision}


def _in_onnxruntime(path: Path) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, session_options(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _in_openvino(path: Path) -> Run:
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", openvino_settings())
    return lambda inputs: compiled(inputs).to_tuple()
