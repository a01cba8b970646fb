"""The optional packages, which are imported only when they are used."""

import importlib.util
import os

TO_EXPORT = ("onnx", "onnxruntime", "onnxscript")


def missing(*packages: str) -> str | None:
    """What to tell the user if `packages` are not all there."""
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    extras = ",".join(dict.fromkeys("openvino" if name == "openvino" else "onnx" for name in absent))
    return f"ONNX needs {', '.join(absent)}: pip install 'maskconv[{extras}]'." if absent else None


def require(*packages: str) -> None:
    """Call before importing them. The runtimes report their use to their makers unless they are told not to."""
    if problem := missing(*packages):
        raise ImportError(problem)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
