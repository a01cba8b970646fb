"""Where a configuration departs from the presets."""

import functools
from dataclasses import is_dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from maskconv.config.files import CONF_DIR
from maskconv.config.schema import Config, config_fields


def settings_of(config: Config) -> dict[str, Any]:
    """The values by dotted key."""
    return {key: attrgetter(key)(config) for key, item in config_fields() if not is_dataclass(item.type)}


def departures(config: Config, keys: set[str]) -> dict[str, Any]:
    """The fewest overrides that give `config`'s values of `keys`, beside the choice of mask, model and data."""
    values = settings_of(config)
    usual = _presets()["config"] | _presets().get(f"mask/{config.mask.name}", {})
    usual |= _presets().get(f"data/{config.data.name}", {})
    usual |= _presets().get(f"optimizer/{config.optimizer.name}", _presets()["optimizer/sgd"])
    usual["optimizer.name"] = "sgd"
    experiments = [{}, *(preset for name, preset in _presets().items() if name.startswith("experiment/"))]
    candidates = []
    for experiment in experiments:
        expected = usual | experiment
        changed = {key: value for key, value in values.items() if key in keys and value != expected.get(key, value)}
        candidates.append(({"experiment": experiment["experiment"]} if experiment else {}) | changed)
    return min(candidates, key=len)


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    paths = [CONF_DIR / "config.yaml", *sorted(CONF_DIR.glob("*/*.yaml"))]
    return {path.relative_to(CONF_DIR).with_suffix("").as_posix(): _flat(path) for path in paths}


def _flat(path: Path) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    group = path.parent.name
    if group == "experiment":
        choices = {key: name for entry in values.pop("defaults", ()) for key, name in entry.items()}
        values |= {"experiment": path.stem, "optimizer.name": choices.get("override /optimizer", "sgd")}
    elif path.parent != CONF_DIR:
        values = {group: values}
    groups = {key: members for key, members in values.items() if isinstance(members, dict) and members}
    return values | {f"{key}.{name}": value for key, members in groups.items() for name, value in members.items()}
