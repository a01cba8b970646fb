"""`evaluate`, `predict` and the exported README, against what training measured and saw."""

import csv
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import maskconv
from maskconv.cli import main
from maskconv.config.compose import compose
from maskconv.config.names import resolve
from maskconv.data import load_dataset
from maskconv.evaluation import open_classifier
from maskconv.export.trained import load_trained
from maskconv.runs.checkpoints import read_checkpoint, save_checkpoint
from maskconv.training.experiment import train_arms
from tests.cli.test_export import code_blocks

CLASSES = ("=blue", "green", "red")
QUICK = ["batch_size=8", "device=cpu", "twin_steps=0", "kernel=dense", "baseline=false", "output=runs", "epochs=1"]
QUICK += ["augment.cutout=0", "augment.crop=0", "optimizer.lr=0.02", "data.image_size=12"]
OWN = """
import torch
from torch import nn
from torch.nn.functional import conv2d

open("imported", "w").close()


class Net(nn.Sequential):
    def __init__(self, num_classes, width=4):
        layers = nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))


def plain(input, weight, bias):
    return conv2d(input, weight, bias)


def doubled(input, weight, bias):
    return 2 * conv2d(input, weight, bias)


def load():
    return [torch.utils.data.TensorDataset(torch.randn(24, 3, 12, 12), torch.arange(24) % 3) for _ in range(2)]


def photos():
    from torchvision import datasets, transforms as T

    steps = T.Compose([T.Resize((14, 16)), T.CenterCrop(12), T.ToTensor(), T.Normalize(0.5, 0.25)])
    return torch.utils.data.random_split(datasets.ImageFolder("photos/train", steps), [0.75, 0.25])


class Transformed:
    def __init__(self, part, transform):
        self.part, self.transform, self.classes = part, transform, part.dataset.classes

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        image, label = self.part[index]
        return self.transform(image), label


def wrapped():
    from torchvision import datasets, transforms as T

    first, second = torch.utils.data.random_split(datasets.ImageFolder("photos/train"), [0.75, 0.25])
    return Transformed(first, T.RandomCrop(12)), Transformed(second, T.CenterCrop(12))
"""


def train(*overrides):
    """The run's folder and result."""
    before = set(Path("runs").glob("*"))
    (result,) = train_arms(compose([*QUICK, *overrides]))
    (folder,) = set(Path("runs").glob("*")) - before
    return folder, result


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Generated 2:1 photos whose class is the colour of their centre, and an exported run on them."""
    root, random = tmp_path_factory.mktemp("project"), np.random.RandomState(0)
    for split, count in (("train", 16), ("test", 5)):
        for label, name in enumerate(CLASSES):
            (root / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.randint(0, 130, (20, 40, 3), np.uint8)
                pixels[:, 10:30, 2 - label] += 120
                Image.fromarray(pixels).save(root / "photos" / split / name / f"{number}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("MASKCONV_CACHE", str(root / "cache"))
        folder, _ = train("model=resnet20", "data=folder", "data.root=photos", "data.resize=8", "mask=channel_50")
        folder.rename("run")
        assert main(["export", "run", "-f", "state_dict", "-f", "compact", "-f", "shrunk"]) == 0
    return root


@pytest.fixture(autouse=True)
def here(project, tmp_path, monkeypatch):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKCONV_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MASKCONV_DATA", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "nets", "nets.helper"):
        sys.modules.pop(name, None)


@pytest.fixture
def evaluated(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["evaluate", "--json", "--device", "cpu", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refused(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run


def assert_as_in_training(found, folder="run"):
    last = json.loads(Path(folder, "result.json").read_bytes())["history"][-1]
    expected = last["top1"], last["top5"], last["test_loss"]
    assert (found["top1"], found["top5"], found["loss"]) == pytest.approx(expected, rel=1e-5)


def run_readme(folder, image=None):
    """The README's input, and the logits of each file. Only what the README puts on the path can be imported."""
    names, logits, start = {}, [], Path.cwd()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [str(Path.cwd()), *(entry for entry in sys.path if entry != str(start))])
        sys.modules.pop("mine", None)
        for block in code_blocks(Path("README.md").read_text(encoding="utf-8")):
            exec(block.replace("image = Image.new", f"image = Image.open({str(image)!r}) #") if image else block, names)
            logits += [torch.as_tensor(names.pop("logits"))] if "logits" in names else []
    return names["images"], logits


def turned(source, target):
    """A copy as a camera on its side stores it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(source).transpose(Image.Transpose.ROTATE_90).save(target, "PNG", exif=exif)


@pytest.mark.parametrize("file", ["", "checkpoint.pt", "export", "export/compact.pt", "export/shrunk.pt", "onnx"])
def test_every_form_of_a_model_gives_the_runs_figures(evaluated, file):
    if file == "onnx":
        file = Path("run/export/shrunk.onnx").rename("run/export/BEST.ONNX").relative_to("run")
    assert_as_in_training(evaluated(Path("run", file), "--batch-size", 8))


def test_a_moved_export_holds_no_path_and_asks_for_one(evaluated, refused):
    Path("run/export").rename("release")
    assert "photos" not in Path("release/model.json").read_text(encoding="utf-8")
    assert "--root" in refused("evaluate", "release")
    assert_as_in_training(evaluated("release", "--root", "photos"))
    Path("release/compact.pt").rename("alone.pt")
    assert "no model.json beside it" in refused("evaluate", "alone.pt")


def test_other_images_are_matched_to_the_classes_by_name(evaluated, refused):
    assert_as_in_training(evaluated("run", "--data", "photos/test"))
    files = sorted(Path("photos/test").rglob("*.png"))
    columns = {"image": [{"bytes": file.read_bytes()} for file in files], "label": [f.parent.name for f in files]}
    pq.write_table(pa.table(columns), "test.PARQUET")
    assert_as_in_training(evaluated("run", "--data", "test.PARQUET"))
    for name in CLASSES:
        shutil.copytree(f"photos/test/{name}", f"only{name}/{name.upper()}")
    losses = [evaluated("run", "--data", f"only{name}")["loss"] for name in CLASSES]
    assert np.mean(losses) == pytest.approx(evaluated("run")["loss"], rel=1e-5)
    Path("photos/test/red").rename("photos/test/pink")
    assert "'pink'" in refused("evaluate", "run", "--data", "photos/test")


def write_listing(path, files):
    labels = [file.parent.name for file in files]
    if path.suffix == ".csv":
        path.write_text("file,label\n" + "".join(f"{f.parent.name}/{f.name},{f.parent.name}\n" for f in files))
    else:
        pq.write_table(pa.table({"image": [{"bytes": file.read_bytes()} for file in files], "label": labels}), path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_named_file_is_evaluated_whatever_lies_beside_it(evaluated, suffix):
    shutil.copytree("photos/train/red", "photos/val/red")
    for split in ("train", "test", "val"):
        write_listing(Path("photos", split + suffix), sorted(Path("photos", split).rglob("*.png")))
    for split in ("test", "val"):
        found, expected = (evaluated("run", "--data", f"photos/{split}{end}") for end in (suffix, ""))
        assert (found["images"], found["loss"]) == pytest.approx((expected["images"], expected["loss"]), rel=1e-5)
    assert evaluated("run", "--data", f"photos/train{suffix}")["images"] == 48


def test_a_copy_of_the_test_set_alone_is_evaluated_whole(evaluated):
    shutil.copytree("photos/test", "copy/test")
    assert_as_in_training(evaluated("run", "--root", "copy"))
    Path("shards").mkdir()
    for number, name in enumerate(CLASSES):
        write_listing(Path(f"shards/test-{number}-of-3.parquet"), sorted(Path("photos/test", name).iterdir()))
    assert_as_in_training(evaluated("run", "--data", "shards"))


def test_numbered_classes_match_without_their_leading_zeros(evaluated):
    for split in ("train", "test"):
        for number, name in enumerate(CLASSES):
            Path("photos", split, name).rename(Path("photos", split, f"{number:03}"))
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos")
    write_listing(Path("photos/test.csv"), sorted(Path("photos/test").rglob("*.png")))
    assert_as_in_training(evaluated(folder, "--run-code", "--data", "photos/test.csv"), folder)


def test_an_exact_class_name_wins_over_one_that_differs_by_zeros(evaluated):
    for split in ("train", "test"):
        for name, number in zip(CLASSES, ("1", "01", "2"), strict=True):
            Path("photos", split, name).rename(Path("photos", split, number))
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos")
    for number in ("1", "01", "2"):
        shutil.copytree(f"photos/test/{number}", f"only{number}/{number}")
    losses = [evaluated(folder, "--run-code", "--data", f"only{number}")["loss"] for number in ("1", "01", "2")]
    assert np.mean(losses) == pytest.approx(evaluated(folder, "--run-code")["loss"], rel=1e-5)


def test_data_without_a_test_set_is_held_out_as_in_training(evaluated):
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos/train", "data.test_limit=7")
    assert_as_in_training(evaluated(folder, "--run-code"), folder)
    assert evaluated(folder, "--run-code", "--data", "photos/train")["images"] == 10


def test_cifar_at_another_size_is_scaled_as_in_training_also_without_stored_steps(evaluated):
    for number in range(20):
        folder = Path("cifar", ("train", "test")[number // 10], f"class{number % 10}")
        folder.mkdir(parents=True)
        Image.fromarray(np.random.RandomState(number).randint(0, 256, (32, 32, 3), np.uint8)).save(folder / "0.png")
    folder, _ = train("model.name=mine:Net", "data=cifar10", "data.root=cifar", "data.resize=16")
    assert_as_in_training(evaluated(folder, "--run-code"), folder)
    checkpoint = read_checkpoint(folder / "checkpoint.pt")
    stored = checkpoint.pop("preprocessing")
    save_checkpoint(folder, checkpoint)
    preprocessing = load_trained(folder, run_code=True).preprocessing
    assert vars(preprocessing) == stored | {"background": None}
    assert main(["export", str(folder), "-f", "state_dict", "--run-code"]) == 0
    photo = Path("photos/test/red/0.png").resolve()
    torch.testing.assert_close(run_readme(folder / "export", photo)[0], preprocessing([photo]))


def test_what_the_first_release_stored_gives_its_figures(evaluated, refused):
    with zipfile.ZipFile(Path(__file__).parents[1] / "release_8f62922.zip") as archive:
        archive.extractall("old")
    (folder,) = Path("old/runs").glob("*erk*")
    for model in (folder, folder / "export/state_dict.pt"):
        assert_as_in_training(found := evaluated(model), folder)
        assert found["generated_data"]
    (folder / "export").rename("release")
    assert "--image-size" in refused("predict", "release", "photos/test/red/0.png")
    assert "--image-size" in refused("evaluate", "release", "--data", "synthetic")
    assert open_classifier("release", image_size=32).run.preprocessing == open_classifier(folder).run.preprocessing


def test_the_readme_prepares_the_pixels_that_training_saw():
    data = load_dataset("folder", "photos", image_size=12)
    mean, std = torch.tensor([data.mean, data.std]).view(2, 3, 1, 1)
    seen = torch.nn.functional.interpolate((data.test.images[:1] / 255 - mean) / std, 8, mode="bilinear")
    turned("photos/test/=blue/0.png", "turned.png")
    torch.testing.assert_close(run_readme("run/export", Path("turned.png").resolve())[0], seen)


def test_predict_reads_images_as_people_save_them(capsys):
    Path("new/deep").mkdir(parents=True)
    photo = Image.open(shutil.copy("photos/test/red/0.png", "new/plain.png"))
    turned("new/plain.png", "new/deep/turned.PNG")
    photo.convert("RGBA").save("new/alpha.TIFF")
    photo.convert("L").save("new/grey.png")
    photo.convert("L").convert("RGB").save("new/grey_rgb.bmp")
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save("new/grey_16.png")
    Path("new/cut.png").write_bytes(Path("new/plain.png").read_bytes()[:200])
    for stray in ("notes.txt", ".DS_Store", "._plain.png", "Thumbs.db"):
        Path("new", stray).write_text("not an image")

    assert main(["predict", "run", "new", "--top", "9", "-o", "labels.csv", "--batch-size", "1"]) == 1
    messages = capsys.readouterr().err
    assert all(text in messages for text in ("cut.png is not a readable", "1 of 7", "Skipping 1 files"))
    header, *rows = csv.reader(Path("labels.csv").read_text(encoding="utf-8").splitlines())
    assert header[:5] == ["file", "label", "probability", "label_2", "probability_2"]
    found = {Path(file).stem: cells for file, *cells in rows}
    assert found["plain"] == found["turned"] == found["alpha"] != found["grey"]
    assert found["grey"] == found["grey_rgb"] == found["grey_16"]
    shares = run_readme("run/export", Path("new/plain.png").resolve())[1][0].softmax(1)[0].tolist()
    expected = dict(zip(("'=blue", "green", "red"), shares, strict=True))
    names, probabilities = found["plain"][::2], list(map(float, found["plain"][1::2]))
    assert dict(zip(names, probabilities, strict=True)) == pytest.approx(expected, abs=1e-5)
    assert probabilities == sorted(probabilities, reverse=True)

    assert main(["predict", "run", "new/cut.png", "-o", "labels.csv"]) == 1
    assert len(Path("labels.csv").read_text(encoding="utf-8").splitlines()) == 7


def test_bad_input_gets_a_message(refused):
    assert "does not exist" in refused("evaluate", "nowhere")
    assert "Choose one of its runs: run" in refused("evaluate", ".")
    assert "Give a run's folder" in refused("predict", "photos/test/red/0.png", "photos")
    assert "holds no image" in refused("predict", "run", "run/export")
    assert ".csv" in refused("predict", "run", "photos", "-o", "photos/test/red/0.png")
    assert "maskconv predict" in refused("evaluate", "run", "--data", "photos/test/red")
    Path("photos/test/red/0.png").write_bytes(b"cut")
    assert "0.png is not a readable image" in refused("evaluate", "run")
    torch.save({"weight": torch.zeros(2)}, "run/export/other.pt")
    assert "does not fit resnet20" in refused("evaluate", "run/export/other.pt")
    Path("run/export/model.json").write_text("{}")
    assert "Export the run again" in refused("evaluate", "run/export")


def test_stored_files_run_no_code_unasked(evaluated, refused):
    folder, _ = train(
        "model.name=mine.py:Net", "model.arguments.width=6", "data.name=mine:load", "mask.conv=mine:plain"
    )
    assert main(["export", str(folder), "-f", "state_dict", "--run-code"]) == 0
    shutil.copy(folder / "config.yaml", "run")
    Path("imported").unlink()
    del sys.modules["mine"]
    assert "--run-code" in refused("export", folder)
    assert "--run-code" in refused("evaluate", "run")  # our network, and their data
    for model in (folder, folder / "export"):
        assert "--run-code" in refused("evaluate", model)
        assert "--run-code" in refused("predict", model, "photos")
    assert not Path("imported").exists()

    for model in (folder, folder / "export"):
        assert_as_in_training(evaluated(model, "--run-code"), folder)
    assert "its own Dataset prepared" in refused("predict", folder, "photos", "--run-code")
    images, (logits,) = run_readme(folder / "export")
    torch.testing.assert_close(logits, load_trained(folder, run_code=True).model(images))


def test_a_run_from_a_shrunk_model_exports_at_its_widths(evaluated):
    example = torch.zeros(1, 3, 12, 12)
    full = maskconv.prune(resolve("mine:Net")(3, 8), 0.5, budget="uniform", pattern="channel", example_input=example)
    torch.save(maskconv.shrink(full, example).state_dict(), "small.pt")
    own = "model.name=mine:Net", "model.arguments.width=8", "model.weights=small.pt"
    folder, _ = train(*own, "data=folder", "data.root=photos", "mask=channel_50")
    assert main(["export", str(folder), "--run-code", "-f", "state_dict", "-f", "compact"]) == 0
    assert len(torch.load(folder / "export/state_dict.pt", weights_only=True)["0.weight"]) == 4
    assert_as_in_training(evaluated(folder / "export/compact.pt", "--run-code"), folder)
    images, logits = run_readme(folder / "export")
    torch.testing.assert_close(logits, [open_classifier(folder, "cpu", run_code=True).run.model(images)] * 2)


def test_a_convolution_that_is_not_the_stock_one_is_exported_only_whole(evaluated):
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos", "mask.conv=mine:doubled", "audit=false")
    assert main(["export", str(folder), "--run-code"]) == 0
    assert list(json.loads((folder / "export/model.json").read_bytes())["files"]) == ["model.onnx"]
    assert_as_in_training(evaluated(folder / "export"), folder)


def without_roster(folder):
    """As an earlier release stored it."""
    checkpoint = read_checkpoint(folder / "checkpoint.pt")
    del checkpoint["roster"]
    for key in ("from_pixels", "background", "pixel_range", "steps"):
        del checkpoint["preprocessing"][key]
    save_checkpoint(folder, checkpoint)


def add_photo(path):
    Image.fromarray(np.random.RandomState(1).randint(0, 256, (20, 40, 3), np.uint8)).save(path)


@pytest.mark.parametrize("stream", ["false", "true"])
def test_the_held_out_images_stay_the_same_when_the_folder_changes(evaluated, refused, stream):
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos/train", f"data.stream={stream}")
    assert main(["export", str(folder), "-f", "state_dict", "--run-code", "--output", "release"]) == 0
    shutil.copytree("photos/train", "copy")
    Path("copy/red/0.png").rename("copy/red/renamed.png")
    add_photo("photos/train/green/00.png")
    for arguments in ([folder], ["release", "--root", "photos/train"], ["release", "--data", "copy"]):
        assert_as_in_training(found := evaluated(*arguments, "--run-code"), folder)
    assert found["data"] == "all of copy, without 38 training images"
    assert evaluated(folder, "--run-code", "--data", "photos/train")["images"] == 11
    shutil.rmtree("photos/train/red")
    assert "of the 10 images that this run held out" in refused("evaluate", folder, "--run-code")


def test_training_images_are_scored_only_when_they_alone_are_given(evaluated, refused):
    Path("photos/train/red/0.png").rename("photos/test/red/moved.png")
    assert_as_in_training(evaluated("run"))
    assert evaluated("run", "--data", "photos/train")["data"] == "the training images in photos/train"
    shutil.rmtree("photos/test")
    assert "only this run's training images" in refused("evaluate", "run")


def test_an_earlier_run_is_evaluated_only_while_its_hold_out_can_be_repeated(evaluated, refused):
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos/train")
    without_roster(folder)
    shutil.copytree("photos/train", "copy")
    for arguments in ([], ["--data", "copy"]):
        assert_as_in_training(evaluated(folder, "--run-code", *arguments), folder)
    add_photo("photos/train/green/00.png")
    assert_as_in_training(evaluated(folder, "--run-code", "--data", "copy"), folder)
    for arguments in ([], ["--data", "photos/train"]):
        assert "has changed since this run" in refused("evaluate", folder, "--run-code", *arguments)
    assert evaluated(folder, "--run-code", "--data", "photos/test")["images"] == 15


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_datasets_own_split_and_resizing_are_repeated(evaluated, refused, is_earlier):
    folder, _ = train("model.name=mine:Net", "data.name=mine:photos")
    if is_earlier:
        without_roster(folder)
    assert_as_in_training(evaluated(folder, "--run-code"), folder)
    assert main(["export", str(folder), "-f", "state_dict", "--run-code"]) == 0
    photo = Path("photos/train/=blue/0.png").resolve()
    expected = resolve("mine:photos")()[0].dataset[0][0][None]
    torch.testing.assert_close(open_classifier(folder, run_code=True).run.preprocessing([photo]), expected)
    torch.testing.assert_close(run_readme(folder / "export", photo)[0], expected)
    add_photo("photos/train/green/00.png")
    assert "no longer the one that this run was tested on" in refused("evaluate", folder, "--run-code")
    if not is_earlier:
        found = evaluated(folder, "--run-code", "--data", "mine:photos")
        assert "without" in found["data"]


def test_a_datasets_training_files_are_known_in_a_folder_and_under_another_transform(evaluated):
    folder, _ = train("model.name=mine:Net", "data.name=mine:wrapped", "data.workers=0")
    assert_as_in_training(evaluated(folder, "--run-code"), folder)
    assert_as_in_training(evaluated(folder, "--run-code", "--data", "photos/train"), folder)
    add_photo("photos/train/green/00.png")
    assert "without" in evaluated(folder, "--run-code", "--data", "mine:wrapped")["data"]


def test_evaluate_takes_the_folders_that_training_took(evaluated):
    for split in ("train", "test"):
        Path("photos", split, "train").mkdir()
        Path("photos", split, "red").rename(Path("photos", split, "train", "diesel"))
    for file in Path("photos/test/green").iterdir():
        file.unlink()
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos")
    assert_as_in_training(evaluated(folder, "--run-code", "--data", "photos/test"), folder)


def test_two_classes_are_not_merged_into_one_of_the_models(refused):
    if Path("photos/test/RED").exists():
        pytest.skip("the file system ignores letter case")
    shutil.copytree("photos/test/green", "photos/test/RED")
    assert "both 'RED' and 'red'" in refused("evaluate", "run", "--data", "photos/test")


def test_deep_images_are_read_as_in_training_or_refused(evaluated, refused):
    for file in Path("photos").rglob("*.png"):
        Image.fromarray(7000 + np.asarray(Image.open(file))[..., 0].astype(np.uint16)).save(file)
    assert "16-bit" in refused("evaluate", "run", "--data", "photos/test")
    assert "--pixel-range" in refused("predict", "run", "photos/test")
    assert evaluated("run", "--data", "photos/test", "--pixel-range", "7000,7255")["images"] == 15
    folder, _ = train("model.name=mine:Net", "data=folder", "data.root=photos", "data.pixel_range=[7000,7255]")
    assert main(["export", str(folder), "-f", "state_dict", "--run-code"]) == 0
    assert_as_in_training(evaluated(folder / "export", "--run-code", "--data", "photos/test"), folder)
    photo = Path("photos/test/red/0.png").resolve()
    expected = load_trained(folder, run_code=True).preprocessing([photo])
    torch.testing.assert_close(run_readme(folder / "export", photo)[0], expected, atol=1e-4, rtol=0)


def test_the_readme_lays_a_transparent_image_on_the_runs_ground():
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (20, 40, 4), np.uint8)).save(
        file := Path("a.png").resolve()
    )
    torch.testing.assert_close(run_readme("run/export", file)[0], open_classifier("run").run.preprocessing([file]))


@pytest.mark.parametrize("file", ["net_v1.2.py", "my nets/json.py", "nets/NET-2.PY"])
def test_the_readme_runs_for_any_file_name(file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(OWN + "\nfrom . import helper" * file.startswith("nets"))
    for name in ("__init__", "helper") if file.startswith("nets") else ():
        Path(f"nets/{name}.py").touch()
    folder, _ = train(f"model.name='{file}:Net'", "data=folder", "data.root=photos", "epochs=0")
    assert main(["export", str(folder), "-f", "state_dict", "--run-code"]) == 0
    images, (logits,) = run_readme(folder / "export")
    torch.testing.assert_close(logits, load_trained(folder, run_code=True).model(images))
