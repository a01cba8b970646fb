"""Naming a run's folder, and finding it under whichever name it was made."""

import glob
import re
from pathlib import Path
from typing import Any

from maskconv.config.names import is_own

# Bytes. File systems allow 255.
_LONGEST_NAME = 200
_LONGEST_VALUE = 24
_GROUPS = ("mask", "optimizer", "model", "data", "augment")


def find_folder(output: Path, stem: str, overrides: dict[str, Any], digest: str) -> Path:
    """`stem-overrides-digest`. The overrides are only for the reader, so a folder that lacks them is found too."""
    label = "".join(f"-{_words(key, overrides[key])}" for key in sorted(overrides, key=_place))
    label = label[: max(0, _LONGEST_NAME - len(stem.encode()))]
    new = output / f"{stem}{label}-{digest}"
    for folder in (output / f"{stem}-{digest}", new):
        if folder.is_dir():
            return folder
    return min(output.glob(f"{glob.escape(stem)}-*-{digest}"), default=new)


def short_name(name: str) -> str:
    """`MyNet` for `nets/mine.py:MyNet`."""
    return name.rpartition(":")[2] if is_own(name) else name


def _place(key: str) -> int:
    """The experiment, then what is most often varied."""
    group, _, name = key.partition(".")
    return -1 if key == "experiment" else _GROUPS.index(group) if name else 1


def _words(key: str, value: Any) -> str:
    """In characters that a shell and Hydra take without quotes."""
    name = key.removesuffix(".name").rpartition(".")[2]
    if isinstance(value, dict):
        return "-".join(_words(f"{inner}".replace(".", "_"), item) for inner, item in value.items())
    text = short_name(value) if isinstance(value, str) else str(value).lower()
    text = re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("_")[-_LONGEST_VALUE:]
    return text if key == "experiment" else re.sub(r"\W+", "_", name, flags=re.ASCII) + f"_{text}"
