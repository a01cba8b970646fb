"""The edge: from Hydra's loose configuration to a `Config`, and from Hydra's errors to short ones."""

import difflib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maskconv.config.files import CONF_DIR, choose_primary
from maskconv.config.schema import MOST_REPEATS, Config, config_fields
from maskconv.utils.errors import UserError, first_line

OmegaConf.register_new_resolver("maskconv.expanduser", lambda path: str(Path(str(path)).expanduser()), replace=True)


def compose(overrides: Sequence[str]) -> Config:
    """The configuration that `train.py` runs with these arguments."""
    return compose_from(*prepare(overrides))


def prepare(arguments: Sequence[str]) -> tuple[str | None, str, list[str]]:
    """The folder, the config's name and the arguments to give Hydra, which wants a plus before every new key."""
    folder, name, rest = choose_primary(arguments)
    return folder, name, [re.sub(r"^(?=\w+[._]arguments[.=])", "++", word) for word in rest]


def compose_from(folder: str | None, name: str, overrides: list[str]) -> Config:
    """`compose`, for what `prepare` gives."""
    try:
        check_groups(overrides)
        if folder is None:
            context: Any = hydra.initialize(None, "maskconv", version_base="1.3")
        else:
            context = hydra.initialize_config_dir(folder, version_base="1.3")
        with context:
            return validate(hydra.compose(name, overrides))
    except HydraException as error:
        raise explain(error) from error


def check_groups(arguments: Sequence[str]) -> None:
    """Each group takes one name. Hydra would merge the presets of a list, and crash on a number or null."""
    groups = tuple(f"{folder.name}=" for folder in CONF_DIR.iterdir() if folder.is_dir())
    for override in OverridesParser.create().parse_overrides([word for word in arguments if word.startswith(groups)]):
        if override.is_sweep_override() or isinstance(override.value(), str):
            continue
        group, _, text = str(override.input_line).partition("=")
        if text.startswith("["):
            raise UserError(f"{group} takes one name. To run several, write -m {group}={text.strip('[]')}.")
        raise _unknown_choice(group, text, sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml")))


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The arguments of each job of a grid sweep. A range such as `interval(0,1)` is a sweeper's, and is left out."""
    choices = {}
    for each in OverridesParser.create().parse_overrides(list(overrides)):
        key = each.get_key_element()
        if each.is_discrete_sweep():
            values = itertools.islice(each.sweep_string_iterator(), MOST_REPEATS + 1)
            choices[key] = [f"{key}={value}" for value in values]
        elif not each.is_sweep_override():
            choices[key] = [str(each.input_line)]
    if math.prod(map(len, choices.values())) > MOST_REPEATS:
        raise UserError(f"The sweep has more than {MOST_REPEATS:,} jobs. Give fewer values, or split it.")
    return [list(job) for job in itertools.product(*choices.values())]


def validate(loose: DictConfig) -> Config:
    schema = OmegaConf.structured(Config)
    OmegaConf.set_readonly(schema, False)  # OmegaConf will not merge into what frozen dataclasses make
    for item in fields(Config):
        if is_dataclass(item.type):
            schema[item.name] = OmegaConf.structured(item.type)
            OmegaConf.set_readonly(schema[item.name], False)
    try:
        values: Any = OmegaConf.to_container(loose, resolve=True)
        if isinstance(values.get("seeds"), int):
            values["seeds"] = [values["seeds"]]
        if isinstance(mask := values.get("mask"), dict):
            mask.update({key: [mask[key]] for key in ("exclude", "quadratic") if isinstance(mask.get(key), str)})
        if isinstance(optimizer := values.get("optimizer"), dict) and isinstance(optimizer.get("milestones"), float):
            optimizer["milestones"] = [optimizer["milestones"]]
        config = OmegaConf.to_object(OmegaConf.merge(schema, values))
    except OmegaConfBaseException as error:
        key = error.full_key or "The configuration"
        if isinstance(error, KeyError | AttributeError):
            raise _unknown_key(key) from error
        raise UserError(f"{key} is not valid: {first_line(error)}. See --help for the keys.") from error
    assert isinstance(config, Config)
    return config


def explain(error: HydraException) -> UserError:
    """Hydra's complaint about the command line, in a line or two."""
    message = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return _unknown_choice(group, name, error.options)
    if misspelt := re.match(r"Could not override '([^']+)'", message):
        if misspelt[1].startswith("mask.layers"):
            return UserError("New entries of mask.layers need a plus, as in '+mask.layers={conv1:0,layer4.*:0.9}'.")
        return _unknown_key(misspelt[1])
    if message.startswith(("Ambiguous value", "Sweep parameters")):
        way_out = "Add -m to run a job for each value, or write a list in brackets, as in seeds=[0,1]."
    else:
        way_out = """Write key=value. Characters such as ~ need two pairs of quotes: 'data.root="~/données (1)"'."""
    return UserError(f"Cannot read the arguments: {first_line(error)}\n{way_out}")


def _unknown_choice(group: str, name: str, options: Sequence[str]) -> UserError:
    other = {"model": ", or give any other as model.name=...", "experiment": ", or leave it out."}.get(group, ".")
    return UserError(f"There is no {group}={name}. Choose from {', '.join(options)}{other}")


def _unknown_key(key: str) -> UserError:
    close = difflib.get_close_matches(key, [*dict(config_fields()), "experiment"], n=1)
    return UserError(f"There is no key {key!r}. " + (f"Did you mean {close[0]!r}?" if close else "See --help."))
