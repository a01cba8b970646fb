"""Version 0.1 decoded all of a folder into memory, and its runs' fingerprints depend on that."""

from pathlib import Path

import yaml

from maskconv.config.schema import Config


def has_released_run(config: Config) -> bool:
    """Whether `output` holds a run of that version on class folders, at this size and with these limits."""
    wanted = {key: getattr(config.data, key) for key in ("name", "image_size", "train_limit", "test_limit")}
    for path in Path(config.output).expanduser().glob("folder-*/config.yaml"):
        try:
            stored = yaml.safe_load(path.read_bytes())["data"]
            if "stream" not in stored and wanted.items() <= stored.items():
                return True
        except (OSError, yaml.YAMLError, KeyError, TypeError):  # another run's damage is not this one's concern
            continue
    return False
