"""The runtimes, which are imported only when they are used."""

import importlib.util
import os


def require(runtime: str = "onnxruntime") -> None:
    """Call before importing one. Both report their use to their makers unless they are told not to."""
    if importlib.util.find_spec(runtime) is None:
        raise ImportError(f"{runtime} is not installed. Run `pip install {runtime}`.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
