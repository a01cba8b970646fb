"""Runs on class folders that were normalised by all of the images, and never streamed, as in the first release."""

import signal

import numpy as np
import pytest
import yaml
from PIL import Image

from maskconv.data import load_data, load_dataset
from maskconv.data.decoding import splits
from maskconv.training import stored
from maskconv.training.experiment import train_arms
from tests.training.test_experiment import after_step


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.RandomState(seed).randint(256, size=(10, 10, 3), dtype=np.uint8)).save(path)


def interrupt(config, step):
    with after_step(step, lambda *_: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train_arms(config)


@pytest.fixture(params=["limited", "large"])
def config(request, configure, tmp_path, monkeypatch):
    """A command whose run was interrupted after one step of such a training."""
    monkeypatch.setenv("MASKCONV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(splits, "_SAMPLED", (4, 4))
    root = tmp_path / "images"
    for number in range(24):
        write_image(root / ("train" if number < 16 else "test") / "ab"[number % 2] / f"{number}.png", number)
    limit = 8 if request.param == "limited" else "null"
    settings = f"data=folder data.root={root} data.image_size=10 data.train_limit={limit} batch_size=4 mask=stock"
    config, whole = configure(*settings.split()), load_dataset("folder", str(root), image_size=10)
    with monkeypatch.context() as release:
        release.setattr(stored, "load_data", lambda config: load_data(config, (whole.mean, whole.std)))
        interrupt(config, 1)
    if request.param == "large":
        monkeypatch.setattr(splits, "STREAM_ABOVE", 0)
        (path,) = tmp_path.glob("runs/*/config.yaml")
        values = yaml.safe_load(path.read_bytes())
        del values["data"]["stream"]
        path.write_text(yaml.safe_dump(values))
    return config


def test_such_a_run_resumes_as_often_as_it_is_interrupted(config, tmp_path, capsys):
    interrupt(config, 2)
    assert "Resuming at step 1 " in capsys.readouterr().out
    train_arms(config)
    assert "Resuming at step 2 " in capsys.readouterr().out
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_other_images_get_a_new_run_and_their_own_statistics(config, tmp_path, capsys):
    for number, path in enumerate(tmp_path.glob("images/train/a/*")):
        write_image(path, 100 + number)
    (result,) = train_arms(config)
    assert "Resuming" not in capsys.readouterr().out
    assert result.recipe["data.fingerprint"] == load_data(config).fingerprint
