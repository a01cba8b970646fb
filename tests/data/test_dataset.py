import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskconv.data import Split, load_dataset
from maskconv.data.dataset import balanced_sample, hold_out
from maskconv.utils.errors import UserError


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 45))
def test_a_sample_is_as_balanced_as_the_classes_allow(labels, limit):
    whole = Split(torch.arange(len(labels)), torch.tensor(labels))
    sample = balanced_sample(whole, limit)
    assert len(sample.images.unique()) == len(sample) == min(limit, len(whole))
    assert torch.equal(whole.labels[sample.images], sample.labels)
    taken, available = (split.labels.bincount(minlength=5) for split in (sample, whole))
    assert ((taken >= taken.max() - 1) | (taken == available)).all()
    assert torch.isin(sample.images, balanced_sample(whole, limit + 1).images).all()


def test_generated_data_is_labelled_balanced_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    dataset = load_dataset("synthetic", image_size=16)
    assert torch.equal(torch.get_rng_state(), state)
    assert dataset.generated
    assert (dataset.train.images.shape, dataset.train.images.dtype) == ((2000, 3, 16, 16), torch.uint8)
    assert dataset.test.labels.bincount().tolist() == [50] * len(dataset.classes) == [50] * 10
    assert load_dataset("synthetic", image_size=16).fingerprint == dataset.fingerprint


def test_generated_data_is_learnable_under_flips_but_not_from_colour_alone():
    dataset = load_dataset("synthetic", image_size=16, train_limit=300, test_limit=200)
    train, test = (split.images / 64 - 2 for split in (dataset.train, dataset.test))

    def accuracy(*features):
        model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(10))
        model(train)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(train), dataset.train.labels).backward()
            optimizer.step()
        return (model(test.flip(3)).argmax(1) == dataset.test.labels).float().mean()

    assert accuracy() < 0.6
    assert 0.8 < accuracy(nn.Conv2d(3, 16, 3, stride=2), nn.ReLU()) < 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mnist", {}, "Choose from cifar100, cifar10, folder, synthetic"),
        ("folder", {}, r"needs data\.root"),
        ("synthetic", {"train_limit": 0}, "train_limit must be at least 1"),
        ("cifar10", {"image_size": -1}, "image_size must be at least 1"),
        ("synthetic", {"train_limit": 10**10}, "limit is half of this machine"),
        ("synthetic", {"validation": 10}, "for 10%, write 0.1"),
        ("synthetic", {"train_limit": 10, "validation": 0.1}, "no class has two"),
    ],
)
def test_a_bad_setting_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        load_dataset(name, **options)


@given(st.lists(st.integers(0, 4), min_size=6, max_size=60), st.floats(0.01, 0.5))
def test_a_hold_out_takes_its_share_of_each_class_and_leaves_each_an_image(labels, share):
    whole = Split(torch.arange(len(labels)), torch.tensor(labels))
    rest, held = hold_out(whole, share)
    assert sorted(rest.images.tolist() + held.images.tolist()) == whole.images.tolist()
    assert set(rest.labels.tolist()) == set(labels)
    assert len(held) == min(max(1, round(share * len(labels))), len(labels) - len(set(labels)))
    taken, available = (split.labels.bincount(minlength=5) for split in (held, whole))
    assert ((taken - share * available).abs() < 1 + (available == 1).sum() + 1).all()


def test_validation_comes_out_of_the_training_images_and_is_part_of_the_identity():
    plain, held = (load_dataset("synthetic", train_limit=100, test_limit=10, validation=share) for share in (0, 0.2))
    assert plain.validation is None
    assert held.validation.labels.bincount().tolist() == [2] * 10
    both = torch.cat([held.train.images, held.validation.images])
    assert torch.equal(both.unique(dim=0), plain.train.images.unique(dim=0))
    assert torch.equal(held.test.images, plain.test.images)
    assert held.fingerprint != plain.fingerprint


def test_generating_takes_little_more_memory_than_the_images():
    tracemalloc.start()
    images = load_dataset("synthetic", train_limit=2000, test_limit=1).train.images
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * images.numel()
