"""Streams and transforms: what is fed to the device, and the preprocessing that it agrees with."""

import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from maskconv.config.data import AugmentConfig
from maskconv.data import Preprocessing, load_data, load_dataset
from maskconv.data.batches import Batches
from maskconv.data.batches.feed import Job, Reader, can_pin, feed
from maskconv.data.batches.transforms import Transforms
from maskconv.data.dataset import Stream
from maskconv.data.decoding import splits
from maskconv.data.sources.base import Tensors
from maskconv.machine import workers
from maskconv.machine.hardware import Hardware
from maskconv.machine.workers import start_workers
from maskconv.machine.world import World
from maskconv.utils.errors import UserError

PLAIN = "augment.crop=0", "augment.cutout=0", "augment.flip=false"
ALL = "augment.randaugment=9", "augment.transform=RandomErasing", "augment.mixup=1", "augment.cutmix=1"
ALONE = World()


@pytest.fixture
def root(class_folders):
    return class_folders({"a": 9, "b": 9}, size=(20, 30))


@pytest.fixture
def batches(configure, root):
    made = []

    def make(*overrides, world=ALONE):
        data = f"data=folder data.root={root} data.image_size=16 data.resize=null data.workers=0 batch_size=4"
        config = configure(*data.split(), "data.train_limit=null", "data.test_limit=null", *overrides)
        made.append(Batches(load_data(config), config, Hardware(torch.device("cpu")), world))
        return made[-1]

    yield make
    for one in made:
        one.close()


def joined(batches):
    return [torch.cat(values) for values in zip(*batches, strict=True)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_stream_without_its_crop_gives_the_batches_that_memory_gives(batches):
    same = "augment.crop=0", "augment.mixup=1", "data.validation=0.25"
    streamed, held = batches("data.stream=true", *same), batches(*same)
    for step in (0, 1, 4):
        assert_equal(streamed.train(3, step), held.train(3, step))
    for take in (Batches.test, Batches.validation, lambda one: one.sample(1, 7)):
        assert_equal(joined(take(streamed)), joined(take(held)))
    assert [len(joined(part)[1]) for part in (held.validation(), held.sample(1, 7))] == [4, 7]


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_batch_depends_on_seed_and_step_alone(batches, stream):
    first, second = (batches(f"data.stream={stream}", f"data.workers={workers}", *ALL) for workers in (0, 2))
    state = torch.get_rng_state()
    expected = [first.train(0, step) for step in range(6)]
    for step in (3, 4, 5, 0):  # resumed within an epoch and over its end, then the next arm
        assert_equal(second.train(0, step), expected[step])
    assert not torch.equal(first.train(1, 0)[0], expected[0][0])
    assert torch.equal(torch.get_rng_state(), state)


def test_processes_share_out_what_one_would_get(batches):
    whole, *parts = (batches("data.stream=true", *ALL, world=world) for world in (ALONE, World(0, 2), World(1, 2)))
    for rank, part in enumerate(parts):
        assert_equal(part.train(0, 5), tuple(values[rank::2] for values in whole.train(0, 5)))
        assert_equal(joined(part.test()), [values[rank::2] for values in joined(whole.test())])
        assert_equal(joined(part.sample(0, 6)), joined(whole.sample(0, 6)))


def test_random_resized_crops_vary_and_reach_beyond_the_central_square(batches, root):
    for path in root.rglob("*.png"):  # the value tells the column
        Image.fromarray(np.dstack([np.tile(np.arange(240, dtype=np.uint8), (120, 1))] * 3)).save(path)

    def columns(*overrides):
        made = batches("data.stream=true", "augment.cutout=0", "augment.flip=false", *overrides)
        red = joined(made.train(0, step) for step in range(12))[0][:, 0]
        red = 255 * (red * made.preprocessing.std[0] + made.preprocessing.mean[0])
        return red.amin((1, 2)), red.amax((1, 2))

    left, right = columns()
    assert left.min() < 30 < 210 < right.max()
    assert (right - left).min() < 60 < 120 < (right - left).max()
    left, right = columns("augment.transform=RandomResizedCrop", "+augment.arguments={scale:[0.45,0.5]}")
    assert (right - left).min() > 90


@pytest.mark.skipif(sys.platform == "win32", reason="needs kill")
def test_workers_end_with_close_and_not_with_a_signal_meant_for_the_run(batches, own):
    name = own(
        """
        import os, subprocess
        def interrupt(image):
            if get_worker_info():
                subprocess.run(f"kill -INT {os.getpid()}; kill -TERM {os.getpid()}", shell=True, check=True)
            return image
        """,
        "interrupt",
    )
    before, made = set(multiprocessing.active_children()), batches("data.workers=1", f"augment.transform='{name}'")
    for step in range(3):
        made.train(0, step)
    assert len(set(multiprocessing.active_children()) - before) == 1
    made.close()
    assert set(multiprocessing.active_children()) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs kill")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_is_still_starting_outlives_the_runs_signals(monkeypatch, method):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: method)
    before = set(multiprocessing.active_children())
    letters = start_workers("abc", [2, 0], workers=1, pin_memory=False)
    (worker,) = set(multiprocessing.active_children()) - before
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(worker.pid, number)
    assert list(letters) == ["c", "a"]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="only forks share open files")
@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_workers_have_their_own_positions_in_files_that_are_open_already(tmp_path, mode):
    class NextByte:
        def __getitem__(self, _):
            return file.read(1)

    (tmp_path / "archive").write_bytes(b"abcdef")
    with (tmp_path / "archive").open(mode, buffering=0) as file:
        file.read(1)
        assert list(start_workers(NextByte(), range(4), workers=2, pin_memory=False)) == [b"b", b"b", b"c", b"c"]
        assert file.read(1) == b"b"


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="the workers must inherit a patch")
def test_without_shared_memory_the_batches_are_the_same(batches, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("No space left on device")

    expected = batches("data.stream=true").train(0, 0)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", refuse)
    monkeypatch.setattr(workers, "DataLoader", partial(workers.DataLoader, timeout=60))  # a fault here is a hang
    assert_equal(batches("data.stream=true", "data.workers=1").train(0, 0), expected)


def test_where_workers_cannot_start_the_run_reads_by_itself(monkeypatch):
    def refuse(_):
        raise OSError("Function not implemented")

    monkeypatch.setattr(workers.DataLoader, "__iter__", refuse)
    assert list(start_workers("abc", iter([2, 0]), workers=1, pin_memory=False)) == ["c", "a"]


@pytest.mark.parametrize("end", ["raise KeyError", "os._exit(1)"])
def test_workers_do_not_outlast_a_program_that_fails_while_it_holds_them(end):
    program = f"""
import os, maskconv.machine.workers as module
held = module.start_workers([bytes(10**6)], [0] * 9, workers=1, pin_memory=False)
next(held)
{end}
"""
    # The output ends only when the worker, which shares it, has ended too.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode == 1


@pytest.mark.cuda
@pytest.mark.parametrize("count", [0, 1])
def test_a_fed_batch_reaches_the_gpu_without_a_wait(monkeypatch, count):
    images = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8)
    reader = Reader(Stream.of(Tensors(images), [0] * 4, 8))
    copies, to = [], torch.Tensor.to

    def watched(tensor, *arguments, **options):
        copies.append((tensor.is_pinned(), options.get("non_blocking")))
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    (batch,) = feed(reader, [Job([0, 1, 2, 3])], count, torch.device("cuda"))
    assert copies == [(can_pin(), True)]
    assert_equal(batch.cpu(), images.permute(0, 2, 3, 1))


def test_a_file_that_breaks_in_a_worker_is_named_in_one_line(batches, root):
    made = batches("data.stream=true", "data.workers=1")
    for path in root.glob("train/*/*"):
        os.truncate(path, 60)
    with pytest.raises(UserError, match=r"\A\S+\.png is not a readable image [^\n]*\Z"):
        made.train(0, 0)


def test_what_is_too_large_streams_and_its_fingerprint_follows_the_files(root, monkeypatch):
    monkeypatch.setattr(splits, "STREAM_ABOVE", 3 * 16 * 16 * 30)
    monkeypatch.setattr(splits, "_SAMPLED", (1, 1))

    def load(root, **options):
        return load_dataset("folder", str(root), image_size=16, stream=None, **options)

    assert [isinstance(load(root, train_limit=limit).train, Stream) for limit in (12, 13)] == [False, True]
    first, moved = load(root).fingerprint, root.rename(root.with_name("moved"))
    assert load(moved).fingerprint == first
    Image.new("RGB", (9, 9)).save(moved / "train/b/b_train_08.png")
    assert load(moved).fingerprint != first


@pytest.mark.parametrize("settings", [(), ("data.resize=24",), ("data.stream=true",)])
def test_preprocessing_gives_the_test_batches_from_the_files(batches, root, settings):
    made = batches(*settings)
    stored = Preprocessing(**json.loads(json.dumps(asdict(made.preprocessing))))
    assert stored == made.preprocessing
    images = stored(sorted(root.glob("test/*/*")))
    assert images.shape[1:] == stored.input_size
    torch.testing.assert_close(images, joined(made.test())[0], rtol=0, atol=1e-6)


def test_preprocessing_follows_cifar_to_another_size(batches, cifar10, tmp_path):
    made = batches("data=cifar10", f"data.root={cifar10.unpack(tmp_path)}")
    pictures = [Image.fromarray(image.transpose(1, 2, 0)) for image in cifar10.test[0]]
    assert_equal(made.preprocessing(pictures), joined(made.test())[0])


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"randaugment": 14}, v2.RandAugment(magnitude=14)),
        (
            {"transform": "autoaugment", "arguments": {"policy": "CIFAR10"}},
            v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        ),
        ({"transform": "v2.RandomCrop", "arguments": {"padding": 3}}, v2.RandomCrop(16, 3)),
        ({"transform": "RandomErasing", "arguments": {"p": 1, "inplace": True}}, v2.RandomErasing(1)),
        ({"transform": "Grayscale"}, v2.Grayscale(3)),
    ],
)
def test_a_named_transform_is_torchvisions(settings, reference):
    transforms = pickle.loads(pickle.dumps(Transforms(AugmentConfig(0, False, 0, **settings), 16, False, True)))
    image = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    for seed in range(4):
        torch.manual_seed(seed)
        actual = transforms(image)
        torch.manual_seed(seed)
        assert_equal(actual, reference(image))


@pytest.mark.parametrize(
    "source",
    [
        "def mine(image, top): return image.neg_().add_(top)",
        "def mine(top): return v2.RandomInvert(top)",
        "class mine(torch.nn.Module):\n def __init__(s, top): super().__init__()\n def forward(s, x): return 1 - x",
        "mine = lambda image, top: T.ToPILImage()((255 - 255 * image).round().byte())",
    ],
)
def test_the_users_transform_may_be_a_function_a_maker_or_a_class(batches, own, source):
    made = batches(*PLAIN, f"augment.transform='{own(source, 'mine')}'", "+augment.arguments.top=1")
    inverted = batches(*PLAIN, "augment.transform=RandomInvert", "+augment.arguments.p=1")
    torch.testing.assert_close(made.train(0, 0), inverted.train(0, 0), rtol=0, atol=1e-4)
    assert not torch.allclose(made.train(0, 0)[0], batches(*PLAIN).train(0, 0)[0])
    assert_equal(joined(made.test()), joined(batches().test()))


@pytest.mark.parametrize(
    ("transform", "more", "message"),
    [
        ("ColourJitter", (), r"Did you mean ColorJitter\?"),
        ("CutMix", (), "Use augment.cutmix"),
        ("RandomRotation", (), "missing a required argument: 'degrees'"),
        ("ColorJitter", ("+augment.arguments.hue=3",), "refuses augment.arguments"),
        ("Pad", ("+augment.arguments.padding=2",), "turns 16×16 pixels into 20×20"),
        ("mine = 3", (), "Name a function or a class"),
        ("def mine(image, label): pass", (), "missing a required argument: 'label'"),
        ("def mine(image): pass", (), "gives a NoneType"),
        ("def mine(image): return image * 255", (), "Give floats in 0..1"),
        ("mine = T.Compose([T.Normalize(0.5, 0.5)])", (), "holds a Normalize"),
        ("def mine(image): return 1 // 0", (), r"(?s)line \d+, in mine.*ZeroDivisionError"),
    ],
)
def test_a_wrong_transform_is_named_before_the_first_batch(batches, own, transform, more, message):
    name = own(transform, "mine") if " " in transform else transform
    with pytest.raises(UserError, match=message):
        batches(f"augment.transform='{name}'", *more)
