"""The time of each step that a runtime makes of a file."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskconv.deploy.runtimes import openvino_settings, session_options
from maskconv.utils.calling import tensors_in

_RUNS = 10


class Step(NamedTuple):
    name: str
    kind: str
    seconds: float


def profile(path: Path, runtime: str, input: Any) -> list[Step]:
    """The steps in their order, each with the least of its times."""
    arrays = [tensor.numpy() for tensor in tensors_in(input)]
    steps: dict[str, Step] = {}
    for step in (_in_openvino if runtime == "openvino" else _in_onnxruntime)(path, arrays):
        steps[step.name] = min(step, steps.get(step.name, step))
    return list(steps.values())


def _in_onnxruntime(path: Path, arrays: list[Any]) -> Iterator[Step]:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = session_options()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        for _ in range(_RUNS):
            session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    for event in events:
        if event["name"].endswith("_kernel_time"):
            yield Step(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"] / 1e6)


def _in_openvino(path: Path, arrays: list[Any]) -> Iterator[Step]:
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", openvino_settings() | {"PERF_COUNT": True})
    request = compiled.create_infer_request()
    for _ in range(_RUNS):
        request.infer(arrays)
    for entry in request.profiling_info:  # means over the runs
        yield Step(entry.node_name, entry.node_type, entry.real_time.total_seconds())
