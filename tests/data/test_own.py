import json
import multiprocessing
import pickle
from contextlib import closing
from dataclasses import asdict

import pytest
import torch
from PIL import Image

from maskconv.config.names import resolve
from maskconv.data import Preprocessing, load_dataset
from maskconv.data.batches import Batches
from maskconv.data.decoding.splits import decode
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.utils.errors import UserError

PIXELS = torch.randint(256, (24, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TEMPLATE = """
PIXELS = torch.randint(256, (24, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
READ = []
class Mine:
    def __len__(self):
        return 24
    def __getitem__(self, i):
        READ.append(i)
        x, y = PIXELS[i], i % 3
        return {item}
    {more}
def load({parameters}):
    return {returned}
"""


@pytest.fixture
def named(own):
    def write(item="x, y", more="", returned="Mine(), Mine()", parameters=""):
        return own(TEMPLATE.format(item=item, more=more, returned=returned, parameters=parameters), "load")

    return write


@pytest.fixture
def batches(configure):
    def make(dataset, *overrides):
        plain = "data.resize=null", "augment.crop=0", "augment.cutout=0", "augment.flip=false", "data.workers=0"
        return Batches(dataset, configure(*plain, "batch_size=24", *overrides), Hardware(torch.device("cpu")), World())

    return make


@pytest.mark.parametrize(
    "item",
    [
        "x, y",
        "x / 255, torch.tensor(y)",
        "x.double(), np.array([y])",
        "x.long(), float(y), i",
        "x.permute(1, 2, 0).numpy(), np.int8(y)",
        "{'image': T.ToPILImage()(x).convert('RGBA'), 'label': y}",
        "v2.ToImage()(x), y",
    ],
)
def test_every_form_of_the_same_pixels_gives_them(named, item):
    dataset = load_dataset(named(item), image_size=12)
    assert (dataset.train.images.dtype, dataset.classes, dataset.is_pixels) == (torch.uint8, ("0", "1", "2"), True)
    assert torch.equal(dataset.train.images, PIXELS)
    assert dataset.test.labels.tolist() == [0, 1, 2] * 8


@pytest.mark.parametrize("image", ["x[0]", "x[:1] / 255", "x[0, ..., None].numpy()", "Image.fromarray(x[0].numpy())"])
def test_grey_becomes_three_equal_channels(named, image):
    assert torch.equal(load_dataset(named(f"{image}, y"), image_size=12).train.images, PIXELS[:, [0, 0, 0]])


def test_tensors_keep_their_size_unless_another_is_asked_for(named):
    sides = [load_dataset(named(), image_size=side).train.images.shape[-1] for side in (32, 16)]
    assert sides == [12, 16]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("visible", [False, True])
def test_normalised_tensors_reach_the_model_as_they_are(named, batches, stream, visible):
    steps = "T.Compose([T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])])"
    attribute = "transform" if visible else "steps"
    made = batches(
        load_dataset(named(f"self.{attribute}(T.ToPILImage()(x)), y", f"{attribute} = {steps}"), stream=stream)
    )
    expected = (PIXELS / 255 - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / torch.tensor([0.2, 0.3, 0.25]).view(
        3, 1, 1
    )
    for _ in range(2):
        torch.testing.assert_close(next(made.test())[0], expected)
    picture = Image.fromarray(PIXELS[0].permute(1, 2, 0).numpy())
    if visible:
        torch.testing.assert_close(made.preprocessing([picture]), expected[:1])
    else:
        with pytest.raises(UserError, match="not known how an image file becomes its input"):
            made.preprocessing([picture])


@pytest.mark.parametrize("image", ["(x / 255) ** 2", "x * 40.0 - 1000"])
def test_other_floats_are_standardised_without_rounding(named, batches, image):
    values = eval(image, {"x": PIXELS})
    std, mean = torch.std_mean(values, (0, 2, 3), correction=0, keepdim=True)
    images, _ = next(batches(load_dataset(named(f"{image}, y"))).test())
    torch.testing.assert_close(images, (values - mean) / std, atol=1e-4, rtol=0)


@pytest.mark.parametrize("draw", ["torch.rand(()).item()", "random.random()", "np.random.rand()"])
def test_the_datasets_own_augmentation_is_drawn_anew_each_epoch_and_alike_in_each_arm(named, batches, draw):
    name = named(f"x / 255 * {draw}, y")
    first, second = batches(load_dataset(name)), batches(load_dataset(name), "data.workers=1")
    epochs = [first.train(0, step)[0] for step in (0, 1)]
    assert not torch.allclose(epochs[0].sum(0), epochs[1].sum(0), atol=0.01)
    assert torch.equal(second.train(0, 1)[0], epochs[1])
    second.close()


def test_a_private_generator_is_warned_of(named, caplog):
    load_dataset(named("x / 255 * self.rng.random(), y", "rng = random.Random(0)"))
    assert "The same seed gives other images" in caplog.text


def test_an_image_folder_split_at_random_is_the_same_every_time(own, class_folders):
    root = class_folders({"a": 6, "b": 6}, [""])
    name = own("load = lambda root: random_split(datasets.ImageFolder(root, T.ToTensor()), [0.75, 0.25])", "load")
    state = torch.get_rng_state()
    first = load_dataset(name, str(root))
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert (first.classes, len(first.test), load_dataset(name, str(root)).fingerprint) == (
        ("a", "b"),
        3,
        first.fingerprint,
    )


def test_a_limit_reads_its_images_and_a_few_to_try(named):
    name = named(more="targets = [0, 1, 2] * 8")
    assert load_dataset(name, train_limit=3, test_limit=3).train.labels.bincount().tolist() == [1, 1, 1]
    assert len(set(resolve(name.replace(":load", ":READ")))) <= 3 + 8


def test_labels_of_the_items_win_over_stale_targets(named):
    dataset = load_dataset(named("x, i % 2", "targets, classes = [0, 1, 2] * 8, ['a', 'b', 'c']"))
    assert (dataset.classes, dataset.train.labels.tolist()) == (("0", "1"), [0, 1] * 12)


def test_a_worker_that_is_not_forked_needs_no_picklable_dataset(named):
    stream = load_dataset(named(returned="[type('Local', (Mine,), {})()] * 2"), stream=True).train
    assert torch.equal(decode(pickle.loads(pickle.dumps(stream)))[0][0].images, PIXELS)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"parameters": "root"}, r"gets `root` only if data.root is set, .*takes \(root\)"),
        ({"returned": "Mine()"}, "returns a Mine"),
        ({"returned": "Mine(), Mine(), Mine()"}, "returns 3 values"),
        ({"returned": "DataLoader(Mine()), Mine()"}, "returns a DataLoader"),
        ({"returned": "PIXELS, PIXELS"}, "returns a Tensor as a data set"),
        ({"returned": "Mine(), ChainDataset([])"}, "Give a Dataset with __len__"),
        ({"returned": "Mine(), []"}, "empty test set"),
        ({"returned": "Mine(), [(PIXELS[0], 3)]"}, "Item 0 in the test set .* has the label 3, .* has 3 classes"),
        ({"returned": "Mine(), [(PIXELS[0] / 128 - 1, 0)]"}, "are 8-bit, and its test images normalised"),
        ({"item": "x"}, "is no pair"),
        ({"item": "'a.png', y"}, "gives a str as its image"),
        ({"item": "x[:2], y"}, r"shape \(2, 12, 12\)"),
        ({"item": "x / 0, y"}, "NaN or infinite"),
        ({"item": "x, 'cat'"}, "has the label 'cat'"),
        ({"item": "x, torch.eye(3)[y]"}, r"label of shape \(3,\)"),
        ({"item": "x, -1 if i == 23 else y"}, "Item 23 .* has the label -1"),
        ({"item": "x, 255 if i == 23 else y"}, "run from 0 to 255"),
        ({"item": "x, y + 1"}, "run from 1 to 3, and none is 0"),
        ({"item": "x, 0"}, "at least 2 classes"),
        ({"more": "classes = ['a', 'b']"}, "has the label 2, but the training set has 2 classes"),
        ({"item": "x, {}[i]"}, r'(?s)Traceback .*\):\n  File "[^\n]*mine_\w+\.py", line \d+, in __getitem__.*KeyError'),
        ({"returned": "open('no such file')"}, r"(?s)line \d+, in load.*FileNotFoundError"),
    ],
)
def test_a_mistake_is_named_before_training(named, parts, message):
    with pytest.raises(UserError, match=message):
        load_dataset(named(**parts))


def test_all_items_decide_the_scale(named):
    dataset = load_dataset(named("x.float() if i == 0 else (x > 128).float(), y"))  # the tried ones are all dark
    assert torch.equal(dataset.train.images[0], PIXELS[0])
    assert dataset.train.images[1:].max() == 1
    declared = load_dataset(named("(x > 128).float(), y"), pixel_range=[0, 255])
    assert declared.train.images.max() == 1


def test_tensors_that_are_not_square_are_cropped_only_when_asked(named):
    with pytest.raises(UserError, match=r"are 8×12.*data\.fit=crop"):
        load_dataset(named("x[:, :8], y"))
    assert torch.equal(load_dataset(named("x[:, :8], y"), fit="crop").train.images, PIXELS[:, :, :8, 2:10])


FOLDERS = """
class Own(datasets.ImageFolder):
    def __getitem__(self, i):
        return self.transform(Image.open(self.samples[i][0]).{}), self.targets[i]
def load(root):
    return [{}(f"{{root}}/{{split}}", T.Compose([{}])) for split in ("train", "test")]
"""


def folder_dataset(own, root, steps, first=None):
    source = FOLDERS.format(first or "copy()", "Own" if first else "datasets.ImageFolder", steps)
    return load_dataset(own(source, "load"), str(root), image_size=8, fit="crop")


@pytest.mark.parametrize(
    ("steps", "first"),
    [
        ("T.Resize((8, 8)), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)", None),
        ("T.Resize(10, T.InterpolationMode.BICUBIC), T.CenterCrop(8), T.ToTensor()", None),
        ("v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize((8, 8))", None),
        ("T.Resize((8, 8)), T.PILToTensor()", None),
        ("T.Resize((9, 12))", None),
        ("T.CenterCrop((9, 12)), T.ToTensor()", None),
        ("T.Resize(10), T.CenterCrop((13, 8)), T.PILToTensor()", None),
        ("T.Grayscale(), T.Resize((8, 8)), T.ToTensor()", None),
        ("T.Resize((8, 8)), T.ToTensor()", "convert('L')"),
        ("T.Lambda(lambda image: image.convert('RGB')), T.Resize((8, 8)), T.ToTensor()", "copy()"),
    ],
)
def test_files_get_the_datasets_own_resizing(own, class_folders, batches, steps, first):
    root = class_folders({"a": 12, "b": 12}, size=(14, 22))
    made = batches(folder_dataset(own, root, steps, first))
    stored = Preprocessing(**json.loads(json.dumps(asdict(made.preprocessing))))
    torch.testing.assert_close(stored(sorted(root.glob("test/*/*"))), next(made.test())[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("steps", "first"),
    [
        ("T.Lambda(lambda image: image.resize((14, 14))), T.ToTensor()", None),  # which leaves these files as they are
        ("T.Pad(1), T.ToTensor()", None),
        ("T.ToTensor(), T.Lambda(lambda image: image.flip(0))", None),
        ("T.RandomCrop(8), T.ToTensor()", None),
        ("T.ToTensor()", "resize((8, 8))"),
        ("T.ToTensor()", "point(lambda level: 255 - level)"),
        ("T.ToTensor()", "rotate(90)"),
    ],
)
def test_where_the_resizing_cannot_be_known_files_are_refused(own, class_folders, steps, first):
    root = class_folders({"a": 2, "b": 2}, size=(14, 14))
    with pytest.raises(UserError, match="not known how an image file becomes its input"):
        folder_dataset(own, root, steps, first).preprocessing()(root.glob("test/*/*"))


@pytest.mark.parametrize("steps", ["T.ToTensor()", ""])
def test_a_file_is_never_turned_otherwise_than_the_dataset_turned_it(own, class_folders, batches, steps):
    root = class_folders({"a": 2, "b": 2}, size=(8, 8))
    (tags := Image.Exif())[0x0112] = 6
    for file in root.rglob("*.png"):
        Image.open(file).copy().save(file, exif=tags)
    made = batches(folder_dataset(own, root, steps))
    assert made.preprocessing.from_files == (not steps)  # ImageFolder ignores the tag, and a tensor has lost it
    if not steps:
        torch.testing.assert_close(made.preprocessing(sorted(root.glob("test/*/*"))), next(made.test())[0])


def test_a_stored_step_names_nothing_else():
    with pytest.raises(ValueError, match="Lambda is no step"):
        Preprocessing(8, (0, 0, 0), (1, 1, 1), steps=[{"name": "Lambda"}])([Image.new("RGB", (8, 8))])


def test_calibration_images_are_free_of_the_datasets_augmentation(named, batches):
    more = "def __init__(self, transform): self.transform = transform"
    dataset = load_dataset(named("self.transform(x), y", more, "Mine(T.RandomInvert()), Mine(T.Compose([]))"))
    ((images, _),) = (made := batches(dataset)).sample(0, 24)
    order = torch.randperm(24, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(images, made.preprocessing.normalise(PIXELS[order]))
    with pytest.raises(UserError, match=r"mask\.compress needs images without augmentation"):
        batches(load_dataset(named("x / 255 * random.random(), y"))).sample(0, 24)


def test_a_streams_fingerprint_covers_every_item_or_the_stated_version(named, monkeypatch):
    monkeypatch.setattr("maskconv.data.decoding.splits._SAMPLED", (1, 1))
    items = "x, y", "x.flip(1) if i == 0 else x, y"
    assert len({load_dataset(named(item), stream=True).fingerprint for item in items}) == 2
    names = [named(more=f"targets, data_version = [0, 1, 2] * 8, {version}") for version in (1, 1, 2)]
    first, same, other = (load_dataset(name, stream=True).fingerprint for name in names)
    assert first == same != other
    assert len(set(resolve(names[0].replace(":load", ":READ")))) < 24


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="only forks share connections")
def test_a_worker_does_not_share_a_connection_that_the_first_reads_opened(named, batches):
    more = """def through_socket(self, x, opened=[]):
        import os, socket
        opened[:] = opened or [os.getpid(), socket.socketpair()]
        assert opened[0] == os.getpid(), "another process's connection"
        return x"""
    name = named("self.through_socket(x), y", more)
    dataset = load_dataset(name, stream=True)
    with closing(batches(dataset, "data.workers=1")) as made:
        assert torch.equal(made.train(0, 0)[0], batches(dataset).train(0, 0)[0])
    for end in resolve(name.replace(":load", ":Mine")).through_socket.__defaults__[0][1]:
        end.close()
