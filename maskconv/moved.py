"""The paths under which released modules can still be imported, by programs and by pickled models."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "files": "utils.files",
    "masks.running": "utils.calling",
    **{f"masks.{name}": f"utils.{name}" for name in ("arguments", "distributed", "tensor_files")},
    **{f"masks.{name}": f"masks.files.{name}" for name in ("extraction", "matching")},
    "surgery.examples": "utils.examples",
    "surgery.constants": "surgery.shrink.folding",
    "surgery.removal": "surgery.shrink.removal",
    "checks.operation": "checks.auditing",
    "checks.lockstep": "checks.twinning",
    "checks.recording": "checks.capturing",
    "training.errors": "utils.errors",
    "training.config": "config.schema",
    "training.compose": "config.compose",
    "training.batches": "data.batches",
    "training.runs": "runs.identity",
    "training.export": "export.writing",
    "training.usage": "export.readme",
    **{f"training.{name}": name for name in ("comparison", "data", "models")},
    **{f"training.{name}": f"machine.{name}" for name in ("allocator", "hardware", "interrupts", "world")},
    **{f"training.{name}": f"runs.{name}" for name in ("checkpoints", "results")},
    **{f"training.{name}": f"training.reporting.{name}" for name in ("board", "console", "layers", "monitor")},
    **{f"training.{name}": f"export.{name}" for name in ("onnx_files", "trained")},
}


class Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives the moved module itself when it is asked for, so that classes exist once and imports stay light."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"maskconv.{old}."):
                return ModuleSpec(name, self, loader_state=name.replace(f"maskconv.{old}", f"maskconv.{new}", 1))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, Forwarder())
