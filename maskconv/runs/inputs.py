"""`inputs.json`: what the user's parts of a run depended on, so that a run is not reused once any of it has changed."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskconv.config.names import inputs_of_part, source_hash
from maskconv.config.reads import digest_now, named_files
from maskconv.utils.files import write_text

INPUTS_FILE = "inputs.json"


@dataclass(frozen=True)
class Part:
    """`identity` is of its code and arguments. `revision` is empty until stored runs have had other `inputs`."""

    target: str
    identity: str
    revision: str
    inputs: dict[str, str]


def find_part(target: str, arguments: object, output: Path) -> Part:
    """With the revision whose runs in `output` depended on nothing that has changed since, or else a new one."""
    identity = _hash([source_hash(target) or target, arguments])
    inputs = inputs_of_part(target) | named_files(repr(arguments))
    stored = [entry for path in output.glob(f"*/{INPUTS_FILE}") if (entry := _read(path).get(identity))]
    pairs = {pair for entry in stored for pair in entry["inputs"].items()}
    now = {(name, then): inputs.get(name) or digest_now(name, then) for name, then in pairs}
    stale = {entry["revision"] for entry in stored if any(now[pair] != pair[1] for pair in entry["inputs"].items())}
    new = _hash([sorted(stale), sorted({(name, digest) for (name, _), digest in now.items()})]) if stale else ""
    return Part(target, identity, min({entry["revision"] for entry in stored} - stale, default=new), inputs)


def save_inputs(folder: Path, parts: list[Part]) -> None:
    """Add what the parts have read by now."""
    stored = _read(folder / INPUTS_FILE)
    entries = dict(stored)
    for part in parts:
        read = inputs_of_part(part.target, later=True)
        if inputs := read | part.inputs | entries.get(part.identity, {}).get("inputs", {}):
            entries[part.identity] = {"part": part.target, "revision": part.revision, "inputs": inputs}
    if entries != stored:
        write_text(folder / INPUTS_FILE, json.dumps({"format_version": 1, "parts": entries}, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):  # another run's damage is not this one's concern
        return dict(json.loads(path.read_bytes())["parts"])
    return {}


def _hash(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
