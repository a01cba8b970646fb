"""Loading a PyTorch file whose tensors lie beside Python objects, which are passed over and never built.

Training frameworks store their configuration, logs and callbacks in a checkpoint. `weights_only=True` refuses the
whole file for them, so it is given an inert stand-in under each name that it does not know.
"""

import _compat_pickle
import argparse
import io
import pickletools
import threading
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

# What torch allows is the state of the whole process.
_LOCK = threading.Lock()
_PICKLES_BEFORE_THE_OBJECT = 3  # in the format before PyTorch 1.6: a magic number, a version and the system


class NewerProtocol(Exception):
    """The file was saved with a `pickle_protocol` that `weights_only=True` cannot read."""


class PassedOver:
    """What stands where the file has a Python object. The subclass has the name of that object's class."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load_passing_over_objects(path: Path) -> Any:
    """`torch.load` to the CPU. Other kinds of dict and list come back plain, and other objects as `PassedOver`."""
    data = _plain_data()
    stand_ins: dict[str, Any] = {name: _stand_in(name, steps) for name, steps in _names_in(path).items()}
    # Methods and nested classes are pickled as calls of getattr.
    stand_ins |= {"builtins.getattr": lambda *_: PassedOver, _full_name(PassedOver): PassedOver}
    # Some objects have no stand-in, such as a subclass of Tensor. The second attempt fails with the name of one.
    with suppress(Exception):
        return _load(path, stand_ins | data)
    return _load(path, data)


def _load(path: Path, names: dict[str, Any]) -> Any:
    with _LOCK:
        # What the user has allowed is built, and stays allowed. Torch's own names take precedence by themselves.
        theirs = set(map(_full_name, torch.serialization.get_safe_globals()))
        allowed = torch.serialization.safe_globals([(item, name) for name, item in names.items() if name not in theirs])
        with allowed, torch.sparse.check_sparse_tensor_invariants(), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)


def _full_name(item: Any) -> str:
    return item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"


def _stand_in(name: str, steps: set[str]) -> type:
    """Torch puts items only into the plain containers."""
    if steps & {"SETITEM", "SETITEMS"}:
        return type(name, (), {"__new__": lambda *_: OrderedDict()})
    if steps & {"APPEND", "APPENDS"} and "BUILD" not in steps:
        return type(name, (), {"__new__": lambda *_: []})
    return type(name, (PassedOver, list) if steps & {"APPEND", "APPENDS"} else (PassedOver,), {})


def _plain_data() -> dict[str, Any]:
    """A script's arguments, and NumPy's arrays and scalars, since masks and weights are also stored so."""
    import numpy as np

    classes = {argparse.Namespace, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU")}
    data: dict[str, Any] = {_full_name(item): item for item in classes}
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    # NumPy 2 renamed the module, and a file may come from either side of that.
    data |= {f"numpy.{core}.multiarray.{item.__name__}": item for item in rebuilders for core in ("core", "_core")}
    return data | {"builtins.bytes": lambda: b""}  # the values of an empty array


def _names_in(path: Path) -> dict[str, set[str]]:
    """Each class or function that the file names, with the pickle instructions that work on what it makes."""
    steps: dict[str, set[str]] = defaultdict(set)
    # The unpickler's stack and memo, with only the name that each value comes from.
    stack: list[str] = []
    memo: dict[int, str] = {}
    marks: list[int] = []
    for step, argument in _instructions(path):
        if step.name == "MARK":
            marks.append(len(stack))
        elif step.name == "GLOBAL":
            stack.append(_in_python_3(*argument.split(" ", 1)))
            steps[stack[-1]].add(step.name)
        elif step.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif step.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            taken = [item.name for item in step.stack_before]
            start = marks.pop() - taken.index("mark") if "mark" in taken else len(stack) - len(taken)
            subject = stack[start] if start < len(stack) and not step.name.startswith("TUPLE") else ""
            steps[subject].add(step.name)
            stack[start:] = [subject] * len(step.stack_after)
    return {name: found for name, found in steps.items() if name}


def _instructions(path: Path) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    def read(file: IO[bytes]) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
        for step, argument, _ in pickletools.genops(file):
            if step.name == "PROTO" and int(argument or 0) > 3:
                raise NewerProtocol(argument)
            yield step, argument

    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
                yield from read(io.BytesIO(archive.read(name)))
        else:
            for _ in range(_PICKLES_BEFORE_THE_OBJECT + 1):
                yield from read(file)


def _in_python_3(module: str, name: str) -> str:
    """Torch pickles under Python 2's names, and looks them up under today's."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return ".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed))
