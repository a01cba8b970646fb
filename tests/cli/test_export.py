import json
import re
import sys
from dataclasses import asdict

import pytest
import torch
from PIL import Image
from torch import nn

import maskconv
from maskconv.cli import main
from maskconv.data import Preprocessing
from maskconv.evaluation import open_classifier
from maskconv.export import writing as export
from maskconv.export.readme import usage_files
from maskconv.export.trained import TrainedRun
from maskconv.models import build_model
from maskconv.runs.checkpoints import read_checkpoint, save_checkpoint
from maskconv.runs.results import RunResult

CLASSES = ("apple", '"""; <b>bär</b>', "cloud")
NETWORK = {"input_size": (3, 8, 8), "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.2, 0.3), "classes": CLASSES}


def write_run(folder, transform=None, **method):
    """A finished run of an untrained ResNet20. Returns its model."""
    model = build_model("resnet20", len(CLASSES))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.bias.detach().uniform_(-0.2, 0.2)
    if method:
        maskconv.prune(model, 0.5, **method)
    layers = {"exclude": [], "linear": False, "transform": transform, "quadratic": []} if method else None
    network = {"model_name": "resnet20", "stem": "cifar", "layers": layers, **NETWORK}
    steps = asdict(Preprocessing(8, NETWORK["mean"], NETWORK["std"]))
    save_checkpoint(folder, {"model": model.state_dict(), "network": network, "preprocessing": steps})
    RunResult("test", 0, "synthetic", 0.0, 0.0, 0.5, 1, 1.0, "cpu").save(folder)
    return model.eval()


def code_blocks(readme):
    return re.findall(r"```python\n(.*?)```", readme, re.DOTALL)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def without_onnx(monkeypatch):
    """The slowest format, for tests that are about the others."""
    monkeypatch.setattr("maskconv.export.writing._EXACT_FORMATS", ["state_dict", "compact", "shrunk"])


def test_the_readme_loads_every_file_and_gets_the_runs_logits(tmp_path, monkeypatch):
    model = write_run(tmp_path, budget="uniform", pattern="channel", example_input=torch.zeros(1, 3, 8, 8))
    assert main(["export", str(tmp_path)]) == 0
    output = tmp_path / "export"
    manifest = json.loads((output / "model.json").read_bytes())
    sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
    assert names_in(output) == {*sizes, "model.json", "README.md", "cifar_resnet.py"}
    assert manifest["classes"] == list(CLASSES)
    assert max(sizes["compact.pt"], sizes["shrunk.pt"], sizes["shrunk.onnx"]) < 0.4 * sizes["state_dict.pt"]
    assert b"cifar_resnet.py" not in (output / "model.onnx").read_bytes()

    monkeypatch.chdir(output)
    monkeypatch.syspath_prepend(output)
    namespace, loaded = {}, 0
    for block in code_blocks((output / "README.md").read_text(encoding="utf-8")):
        with monkeypatch.context() as patch:
            if "import maskconv" not in block:
                patch.setitem(sys.modules, "maskconv", None)
            exec(block, namespace)
        if "logits" in namespace:
            torch.testing.assert_close(
                torch.as_tensor(namespace.pop("logits")), model(namespace["images"]), rtol=1e-4, atol=1e-4
            )
            loaded += 1
    assert loaded == 5


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("resnet18", "cifar"),
        ("resnet18", "imagenet"),
        ("densenet121", "cifar"),
        ("mobilenet_v3_small", "cifar"),
        ("vgg11", "cifar"),
        ("googlenet", "imagenet"),
        ("timm/resnet18", "cifar"),
    ],
)
def test_the_readme_builds_the_network_without_maskconv(name, stem):
    namespace = {}
    with torch.device("meta"):
        model = build_model(name, len(CLASSES), stem)
        readme = usage_files(TrainedRun(model, name, stem, **NETWORK), ["state_dict.pt"])["README.md"]
        exec(code_blocks(readme)[1], namespace)
        assert repr(namespace["build"]()) == repr(model)


@pytest.mark.usefixtures("without_onnx")
@pytest.mark.parametrize("method", [{}, {"budget": "global"}], ids=["stock", "unstructured"])
def test_what_does_not_apply_is_skipped_unless_asked_for(tmp_path, capsys, method):
    write_run(tmp_path, **method)
    assert main(["export", str(tmp_path)]) == 0
    assert re.search(r"skipped +shrunk.pt", capsys.readouterr().out)
    assert json.loads((tmp_path / "export/model.json").read_bytes())["files"].keys() == {"state_dict.pt", "compact.pt"}
    assert main(["export", str(tmp_path), "--format", "shrunk"]) == 1
    assert "channel_50" in capsys.readouterr().err


@pytest.mark.usefixtures("without_onnx")
def test_a_model_that_barely_shrinks_is_written_only_on_request(tmp_path, capsys):
    write_run(tmp_path, budget="uniform")
    checkpoint = read_checkpoint(tmp_path / "checkpoint.pt")
    checkpoint["model"]["layer1.0.conv2.mask"][:, 0] = False
    save_checkpoint(tmp_path, checkpoint)
    assert main(["export", str(tmp_path)]) == 0
    assert "only 0.1% smaller" in capsys.readouterr().out
    assert main(["export", str(tmp_path), "-f", "shrunk"]) == 0
    assert len(torch.load(tmp_path / "export/shrunk.pt", weights_only=True)["layer1.0.conv1.weight"]) == 15


def test_int8_is_made_from_images_and_read_back_like_any_file(tmp_path):
    model = write_run(tmp_path, budget="uniform")
    (photos := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(photos / f"{index}.png")
    assert main(["export", str(tmp_path), "--format", "int8", "--data", str(photos)]) == 0
    sizes = json.loads((tmp_path / "export/model.json").read_bytes())["files"]
    assert sizes["int8.onnx"]["bytes"] < 2 * sum(weight.numel() for weight in model.parameters())
    images = (torch.rand(3, 3, 8, 8) - 0.4) / 0.23
    logits, expected = open_classifier(tmp_path / "export/int8.onnx").logits(images), model(images)
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.1 * expected.abs().max().item())


def test_a_weight_transform_is_written_into_the_weights(tmp_path):
    write_run(tmp_path, transform="binary_scaled", budget="uniform")
    assert main(["export", str(tmp_path), "-f", "state_dict", "-f", "compact"]) == 0
    weight = torch.load(tmp_path / "export/state_dict.pt", weights_only=True)["conv1.weight"]
    assert len(weight[0].abs().unique()) == 2


def test_a_failed_check_leaves_no_file(tmp_path, monkeypatch, capsys):
    write_run(tmp_path, budget="uniform")

    def save_rounded(path, state):
        torch.save({key: value.bfloat16() for key, value in state.items()}, path)

    monkeypatch.setattr(export, "save_tensors", save_rounded)
    assert main(["export", str(tmp_path), "-f", "state_dict", "-f", "compact"]) == 1
    assert "state_dict.pt was not written. Its logits differ" in capsys.readouterr().err
    assert names_in(tmp_path / "export") == {"compact.pt", "model.json", "README.md", "cifar_resnet.py"}
    assert "state_dict.pt" not in (tmp_path / "export/README.md").read_text(encoding="utf-8")


def test_an_export_is_added_to_but_other_files_are_never_replaced(tmp_path, capsys):
    write_run(tmp_path / "first")
    write_run(tmp_path / "second")
    output = tmp_path / "out"
    for name in ("state_dict", "compact"):
        assert main(["export", str(tmp_path / "first"), "-o", str(output), "-f", name]) == 0
    assert len(json.loads((output / "model.json").read_bytes())["files"]) == 2
    (tmp_path / "README.md").write_text("mine")
    for folder in (output, tmp_path):
        before = (folder / "README.md").read_bytes()
        assert main(["export", str(tmp_path / "second"), "-o", str(folder)]) == 1
        assert "not from an export of this run" in capsys.readouterr().err
        assert (folder / "README.md").read_bytes() == before


def test_the_users_file_in_an_export_is_kept(tmp_path, capsys):
    write_run(tmp_path)
    assert main(["export", str(tmp_path), "-f", "state_dict"]) == 0
    (tmp_path / "export/compact.pt").write_text("mine")
    assert main(["export", str(tmp_path), "-f", "state_dict"]) == 0
    assert main(["export", str(tmp_path), "-f", "compact"]) == 1
    assert "already holds compact.pt" in capsys.readouterr().err
    assert (tmp_path / "export/compact.pt").read_text() == "mine"


def test_images_without_int8_are_refused(tmp_path, capsys):
    assert main(["export", str(tmp_path), "--data", "photos"]) == 1
    assert "Add --format int8" in capsys.readouterr().err


def test_a_folder_of_runs_is_not_a_run(tmp_path, capsys):
    write_run(tmp_path / "first")
    assert main(["export", str(tmp_path)]) == 1
    assert "first" in capsys.readouterr().err
    assert names_in(tmp_path) == {"first"}
