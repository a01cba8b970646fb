"""The command's sources of models and images. The search itself has its tests in tests/deploy."""

import json

import pytest
import torch
from PIL import Image

import maskconv
from maskconv.cli import main
from maskconv.evaluation import evaluate, open_classifier
from maskconv.optimization.images import sample_batches
from maskconv.optimization.subjects import open_subject
from maskconv.utils.errors import UserError

NETWORK = """
from torch import nn

def sized(num_classes=1000):
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))

def build():
    return sized(3)

def too_wide():
    return sized(5)
"""
COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
STEPS = {"image_size": 4, "mean": (0, 0, 0), "std": (1, 1, 1)}
OWN = ["--weights", "trained.pt", "--image-size", "4", "--mean", "0", "0", "0", "--std", "1", "1", "1"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A network that names the brightest colour, and generated images of it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "colour_net.py").write_text(NETWORK)
    weights = {"0.weight": torch.eye(3)[..., None, None], "3.weight": 9 * torch.eye(3).flip(0)}
    torch.save(weights | {"0.bias": torch.zeros(3), "3.bias": torch.zeros(3)}, "trained.pt")
    for name, colour in COLOURS.items():
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(30):
            Image.new("RGB", (6, 5), tuple(level + index for level in colour)).save(folder / f"{index}.png")
    return tmp_path


def subject(name="sized"):
    return open_subject(f"colour_net.py:{name}", "trained.pt", STEPS, run_code=False)


def test_a_release_serves_evaluate_and_predict(project, capsys):
    assert main(["optimize", "colour_net.py:build", "photos", *OWN, "--max-loss", "9", "--exclude", "0"]) == 0
    assert "by the labels" in capsys.readouterr().out
    assert json.loads((project / "release/model.json").read_bytes())["classes"] == list(COLOURS)
    assert evaluate(open_classifier("release"), "photos").top1 == 100
    assert main(["predict", "release/model.onnx", "photos/red/0.png"]) == 0
    assert capsys.readouterr().out.count("red") == 2


@pytest.mark.parametrize("name", ["build", "sized"])
def test_the_network_gets_all_of_its_weights(name):
    torch.testing.assert_close(subject(name).model.state_dict(), torch.load("trained.pt"))


def test_labels_follow_the_models_order_of_classes(project):
    run, batches = sample_batches(subject(), project / "photos", 9, 60, run_code=False)
    ((images, labels),) = batches
    assert len(images) == 60
    assert run.model(images).argmax(1).equal(labels)


@pytest.mark.parametrize(
    "change",
    [
        lambda photos: (photos / "red").rename(photos / "blue/nested"),
        lambda photos: (photos / "red").rename(photos / "Red"),  # two orders are alphabetical
        lambda photos: [file.rename(photos / f"{file.parent.name}{file.name}") for file in photos.glob("*/*.png")],
    ],
)
def test_other_folders_give_all_images_without_labels(project, change):
    change(project / "photos")
    run, batches = sample_batches(subject(), project / "photos", 9, None, run_code=False)
    assert run.classes == ("0", "1", "2")
    assert run.model(torch.cat(list(batches))).argmax(1).bincount().tolist() == [30, 30, 30]


def test_names_in_another_order_than_the_models_are_not_taken(project):
    (project / "photos/blue").rename(project / "photos/sky")
    run, batches = sample_batches(subject(), project / "photos", 9, None, run_code=False)
    assert run.classes == ("0", "1", "2")
    assert len(torch.cat(list(batches))) == 90


def test_images_beside_albums_are_taken_too(project):
    for file in list(project.glob("photos/red/*")):
        file.rename(project / "photos" / file.name)
    (project / "photos/red").rmdir()
    assert len(torch.cat(list(sample_batches(subject(), project / "photos", 9, None, False)[1]))) == 90


def test_a_test_split_is_left_alone_where_the_labels_cannot_be_read(project):
    (project / "data/test/red").mkdir(parents=True)
    (project / "data/test/red/0.png").write_bytes(b"never read")
    (project / "photos").rename(project / "data/train")
    (project / "data/train/empty").mkdir()
    assert len(torch.cat(list(sample_batches(subject(), project / "data", 9, None, False)[1]))) == 90


def test_a_table_with_a_wrong_row_is_not_taken_for_an_image(project):
    (project / "labels.csv").write_text("file,label\nphotos/red/0.png,red\nphotos/blue/gone.png,blue\n")
    with pytest.raises(UserError, match="Line 3"):
        sample_batches(subject(), project / "labels.csv", 9, None, False)


def test_a_test_split_is_left_alone(project):
    (project / "data/test/red").mkdir(parents=True)
    (project / "data/test/red/0.png").write_bytes(b"never read")
    (project / "photos").rename(project / "data/train")
    assert sum(len(labels) for _, labels in sample_batches(subject(), project / "data", 9, None, False)[1]) == 90


def test_a_run_is_optimised_on_its_training_images(project, tiny):
    assert main(["train", *tiny, "mask=stock", "epochs=0"]) == 0
    (folder,) = (path.parent for path in project.glob("runs/*/result.json"))
    _, batches = sample_batches(open_subject(str(folder), None, {}, False), None, 9, None, run_code=False)
    ((images, _),) = batches
    assert images.shape == (64, 3, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["colour_net.py:build", "photos", *OWN], "on 90 inputs. It takes at least 450"),
        (["colour_net.py:build", "photos"], "--weights FILE"),
        (["colour_net.py:build", *OWN], "Give a folder of images"),
        (["colour_net.py:build", "nowhere", *OWN], "nowhere does not exist"),
        (["colour_net.py:too_wide", "photos", *OWN], "do not fit"),
        (["resnet18", "photos", "--image-size", "8"], "go with --weights"),
        (["trained.pt", "photos"], "FILE.py:NAME and --weights FILE"),
        (["runs/mistyped", "photos"], "runs/mistyped"),
        (["colour_net.py:build", "photos", *OWN, "--max-loss", "9", "-o", "trained.pt"], "is a file"),
    ],
)
def test_bad_input_gets_one_message(project, capsys, arguments, message):
    assert main(["optimize", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (project / "release").exists()


def test_weights_that_need_a_transform_are_refused(project):
    binary = maskconv.convert(subject().model, weight_transform=maskconv.BinaryConnect())
    torch.save(binary.state_dict(), "trained.pt")
    with pytest.raises(UserError, match="their own weight_transform"):
        subject()
