"""Published weights get the inputs that their makers give them. The weights here are stand-ins; nothing is fetched."""

import json

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import models

from maskconv.config.compose import compose
from maskconv.models import build_model
from maskconv.models.pretrained import load_pretrained, own_statistics
from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.training.experiment import train_arms

THEIRS = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
CONFIG = json.dumps({"pretrained_cfg": {"mean": THEIRS[0], "std": THEIRS[1]}})


def photo():
    return Image.fromarray(torch.randint(256, (70, 90, 3), dtype=torch.uint8).numpy())


@torch.no_grad()
def test_googlenet_computes_what_torchvision_does(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights, made = models.GoogLeNet_Weights.DEFAULT, models.googlenet(init_weights=False)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], made)
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(made.state_dict(), folder / weights.url.rpartition("/")[2])
    image = photo()
    expected = models.googlenet(weights=weights).eval()(inputs := weights.transforms()(image)[None])

    torch.testing.assert_close(build_model("googlenet", 1000, "imagenet", "DEFAULT").eval()(inputs), expected)
    model, preprocessing, classes = load_pretrained("googlenet")
    torch.testing.assert_close(model(preprocessing([image])), expected, rtol=0, atol=1e-3)
    assert classes[1] == "goldfish"
    assert own_statistics("googlenet", "DEFAULT", {}) == (preprocessing.mean, preprocessing.std)
    assert own_statistics("googlenet", "DEFAULT", {"transform_input": True})[0] == (0.485, 0.456, 0.406)


def test_a_timm_model_gets_timms_transform(monkeypatch):
    made = timm.create_model("test_resnet.r160_in1k")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: {"test_resnet.r160_in1k": made}[name])
    _, preprocessing, classes = load_pretrained("timm/test_resnet.r160_in1k")
    image, transform = photo(), timm.data.create_transform(**timm.data.resolve_model_data_config(made))
    torch.testing.assert_close(preprocessing([image])[0], transform(image))
    assert (preprocessing.input_size, classes[1]) == ((3, 160, 160), "goldfish")


def test_the_statistics_come_from_the_hub_or_from_beside_the_file(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(2, 2)}, file := tmp_path / "model.safetensors")
    assert own_statistics("resnet20", str(file), {}) is None
    (tmp_path / "config.json").write_text(CONFIG)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: tmp_path / name)
    assert own_statistics("resnet20", str(file), {}) == own_statistics("resnet20", "owner/with-config", {}) == THEIRS
    (tmp_path / "model.json").write_text(json.dumps({"files": {file.name: {}}, "mean": [0] * 3, "std": [1] * 3}))
    assert own_statistics("resnet20", str(file), {}) == ((0, 0, 0), (1, 1, 1))
    (tmp_path / "model.json").write_text(json.dumps({"mean": [0] * 3, "std": [1] * 3}))  # as `optimize` writes it
    assert own_statistics("resnet20", str(file), {}) == THEIRS
    assert own_statistics("resnet20", str(file.rename(tmp_path / "shrunk.pt")), {}) == ((0, 0, 0), (1, 1, 1))


def test_a_new_run_takes_the_weights_statistics_and_a_stored_run_keeps_its_own(tmp_path):
    def statistics(weights, output):
        data = ["data=synthetic", "data.image_size=16", "data.train_limit=20", "data.test_limit=10"]
        settings = ["model=resnet20", "mask=stock", "epochs=0", f"model.weights={weights}", f"output={output}"]
        train_arms(compose([*data, *settings]))
        (path,) = output.glob(f"*/{CHECKPOINT_FILE}")
        return path, tuple(read_checkpoint(path)["preprocessing"][key] for key in ("mean", "std"))

    save_file(build_model("resnet20", 10).state_dict(), file := tmp_path / "model.safetensors")
    stored = statistics(file, tmp_path / "stored")
    (tmp_path / "config.json").write_text(CONFIG)
    checkpoint, found = statistics(file, tmp_path / "new")
    assert found == THEIRS != stored[1]
    assert statistics(file, tmp_path / "stored") == stored
    assert statistics(checkpoint, tmp_path / "continued")[1] == THEIRS
