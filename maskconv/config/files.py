"""Reading YAML files, and putting the user's own (`--config-dir`, `--config-name`) before ours."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maskconv.utils.errors import UserError, first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_SUFFIXES = (".yaml", ".yml")
_PRIMARY, _BASE = "maskconv_primary", "maskconv_base"


def choose_primary(arguments: Sequence[str]) -> tuple[str | None, str, list[str]]:
    """The folder and the name of the config that Hydra starts from, and the arguments that are left for it."""
    parser = argparse.ArgumentParser(prog="maskconv train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folder")
    parser.add_argument("--config-name", "-cn", dest="name")
    parser.add_argument("--cfg", "-c")  # Hydra's, which would be taken for the start of one of the others
    options, rest = parser.parse_known_args(arguments)
    rest += [] if options.cfg is None else ["--cfg", options.cfg]
    if options.folder is None and options.name is None:
        return str(CONF_DIR), "config", rest
    folder, name = Path(options.folder or ".").expanduser().resolve(), options.name or "config"
    if not folder.is_dir():
        raise UserError(f"--config-dir is {folder}, which is no folder. Give a file's name as --config-name.")
    path = _find(folder, name)
    if path is None and name != "config":
        raise UserError(f"--config-name is {name}, but {folder} holds no such YAML file.")
    if not (primary := _read(path or CONF_DIR / "config.yaml")):
        raise UserError(f"{path} sets no key. Write those that you want to change, such as `epochs: 10`.")
    if path is not None:
        primary = _over_ours(primary, folder, rest)
    OmegaConf.update(primary, "hydra.searchpath", [f"own://{folder}", f"file://{CONF_DIR}"])
    Plugins.instance().register(_OwnFolder)
    ConfigStore.instance().store(_PRIMARY, primary)
    return None, _PRIMARY, rest


def _over_ours(own: DictConfig, folder: Path, overrides: list[str]) -> DictConfig:
    """`own` with our value for every key that it lacks."""
    base = _read(CONF_DIR / "config.yaml")
    entries: Any = OmegaConf.to_container(base.pop("defaults"))
    choices = {key: value for entry in entries if isinstance(entry, dict) for key, value in entry.items()}
    logging = [{key: choices.pop(key)} for key in list(choices) if key.startswith("override ")]
    if "defaults" in own:
        ConfigStore.instance().store(_BASE, OmegaConf.merge(base, {"defaults": ["_self_", *logging]}))
        own.defaults = [_BASE, *own.defaults]
        return own
    # Plain values, as in a run's folder. They go over the presets, and a preset on the command line over them.
    if own.get("mask") == {"name": "stock"}:
        own.pop("reference", None)  # a baseline's file keeps the whole command's
    if any(word.startswith("mask=") for word in overrides):
        own.pop("mask", None)  # a preset lists only what it changes, and must not inherit another's schedule
        del choices["mask"]
    for group, usual in choices.items():
        if not isinstance(own.get(group, ""), str | DictConfig):
            raise UserError(f"In the file, `{group}:` takes a preset's name, or indented lines of `key: value`.")
        chosen = own.pop(group) if isinstance(own.get(group), str) else None
        name = chosen or OmegaConf.select(own, f"{group}.name") or usual
        path = name and (_find(folder, f"{group}/{name}") or _find(CONF_DIR, f"{group}/{name}"))
        if group == "experiment" and chosen:
            raise UserError(f"A file cannot choose `experiment: {chosen}`. Add experiment={chosen} to the command.")
        # A mask of another name is the user's own only if it says what to remove. Otherwise it would train dense.
        if not path and (chosen or (group == "mask" and "sparsity" not in own.mask)):
            raise UserError(f"The file chooses the {group} {name!r}, and there is no such preset. See --help.")
        if path or group == "optimizer":  # an own optimizer still needs a rate
            base[group].merge_with(_read(path or CONF_DIR / group / f"{usual}.yaml"))
    groups = [{group.name: None} for group in sorted(CONF_DIR.iterdir(), key=_is_last) if group.is_dir()]
    try:
        base.merge_with(own, {"defaults": ["_self_", *groups, *logging]})
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"The file's keys are not nested as those of --help are: {first_line(error)}") from error
    return base


def _is_last(group: Path) -> bool:
    return group.name == "experiment"


def _find(folder: Path, name: str) -> Path | None:
    path = folder / name
    stem = path.stem if path.suffix.lower() in _SUFFIXES else path.name
    files = [path.with_name(stem + spelling) for suffix in _SUFFIXES for spelling in (suffix, suffix.upper())]
    return next((file for file in files if file.is_file()), None)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from error


def _read(path: Path) -> DictConfig:
    text = _text(path)
    try:
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
            raise UserError(f"{path} must hold lines of `key: value`.")
        values = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not valid YAML: {first_line(error)}") from error
    assert isinstance(values, DictConfig)
    return values


class _OwnFolder(ConfigSource):
    """Hydra's own reader misses a header after a BOM or `---`, and fails on a broken file with a traceback."""

    @staticmethod
    def scheme() -> str:
        return "own"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = list(Path(self.path, config_path).iterdir())
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix.lower() in _SUFFIXES}
        return sorted({ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}[results_filter])

    def is_config(self, config_path: str) -> bool:
        return bool(config_path) and _find(Path(self.path), config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = _find(Path(self.path), config_path)
        assert path is not None
        header = re.search(r"^\s*#\s*@package\s+(\S+)", _text(path), re.MULTILINE)
        package = header[1] if header else "_global_" if config_path.startswith("experiment/") else None
        return ConfigResult(self.provider, self.full_path(), _read(path), {"package": package})
