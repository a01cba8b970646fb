import hashlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from maskconv.config.schema import AugmentConfig
from maskconv.data import Dataset, Split
from maskconv.data.batches import Batches
from maskconv.data.batches.mixing import mix
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World

CPU, ALONE = Hardware(torch.device("cpu")), World()


@pytest.fixture
def dataset():
    """Each image is its own class, so that a label tells where an image came from."""
    split = Split(torch.randint(256, (35, 3, 32, 32), dtype=torch.uint8), torch.arange(35))
    return Dataset("synthetic", split, split, tuple(map(str, range(35))), (0.4, 0.5, 0.6), (0.2, 0.3, 0.1), "", True)


def normalised(dataset):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (dataset.mean, dataset.std))
    return (dataset.train.images / 255 - mean) / std


def test_each_image_is_a_shifted_and_perhaps_mirrored_original(configure, dataset):
    batches = Batches(dataset, configure("data.resize=null", "augment.crop=2", "augment.cutout=0"), CPU, ALONE)
    padded = F.pad(normalised(dataset), [2] * 4, mode="reflect")
    found = []
    for step in range(8):
        for image, label in zip(*batches.train(0, step), strict=True):
            (match,) = (
                (y, x, flip)
                for y in range(5)
                for x in range(5)
                for flip in (False, True)
                if torch.allclose(
                    image.flip(-1) if flip else image, padded[label, :, y : y + 32, x : x + 32], atol=1e-5
                )
            )
            found.append(match)
    assert [set(values) for values in zip(*found, strict=True)] == [set(range(5)), set(range(5)), {False, True}]


def test_cutout_erases_one_square(configure, dataset):
    config = configure("data.resize=null", "augment.crop=0", "augment.flip=false")
    images, labels = Batches(dataset, config, CPU, ALONE).train(0, 0)
    erased = (images == 0).all(1)
    rows, cols = erased.any(2).sum(1), erased.any(1).sum(1)
    assert torch.equal(erased.sum((1, 2)), rows * cols)
    assert 4 <= rows.min() <= rows.max() == 8
    torch.testing.assert_close(images, normalised(dataset)[labels] * ~erased[:, None])


def test_an_epoch_repeats_no_image_and_depends_on_seed_and_epoch_alone(configure, dataset):
    first, second = (Batches(dataset, configure(), CPU, ALONE) for _ in range(2))
    orders = [
        torch.cat([first.train(seed, step)[1] for step in steps]).tolist()
        for seed, steps in [(0, (0, 1)), (0, (2, 3)), (1, (0, 1))]
    ]
    assert all(len(set(order)) == 32 for order in orders)
    assert len(set(map(tuple, orders))) == 3
    torch.testing.assert_close(first.train(0, 3), second.train(0, 3), rtol=0, atol=0)


def test_processes_split_each_batch_and_see_each_test_image_once(configure, dataset):
    whole = Batches(dataset, configure(), CPU, ALONE)
    shares = [Batches(dataset, configure(), CPU, World(rank, 2)) for rank in range(2)]
    for rank, share in enumerate(shares):
        torch.testing.assert_close(share.train(0, 1)[0], whole.train(0, 1)[0][rank::2])
    assert sorted(label for share in shares for _, labels in share.test() for label in labels.tolist()) == [*range(35)]


def test_the_default_batches_are_those_of_the_first_release(configure, dataset):
    split = Split((torch.arange(35 * 3 * 32 * 32) * 7919 % 251).byte().view(35, 3, 32, 32), torch.arange(35))
    dataset = replace(dataset, train=split, mean=(0.5,) * 3, std=(0.25,) * 3)
    batches = Batches(dataset, configure("data.resize=null"), CPU, ALONE)
    values = b"".join(tensor.numpy().tobytes() for step in range(4) for tensor in batches.train(3, step))
    assert hashlib.sha256(values).hexdigest()[:16] == "5bd04745af6454b0"


MIXING = ("augment.mixup=1", "augment.cutmix=1")


def test_a_mixed_image_holds_as_much_of_each_class_as_its_target_says(configure, dataset):
    plain, mixed = (Batches(dataset, configure("data.resize=null", *keys), CPU, ALONE) for keys in ((), MIXING))
    kinds = set()
    for step in range(12):
        (originals, labels), (images, shares) = plain.train(0, step), mixed.train(0, step)
        partners, share = originals.roll(1, 0), shares[0, labels[-1]]
        expected = (1 - share) * F.one_hot(labels, 35) + share * F.one_hot(labels.roll(1), 35)
        torch.testing.assert_close(shares, expected)
        patch = (images != originals).any(1).any(0)
        if torch.equal(images, torch.where(patch, partners, originals)):
            kinds.add("cutmix")
            assert patch.sum() == patch.any(0).sum() * patch.any(1).sum() == 32 * 32 * share
        else:
            kinds.add("mixup")
            torch.testing.assert_close(images, (1 - share) * originals + share * partners)
    assert kinds == {"mixup", "cutmix"}


def shares_of(**alphas):
    config, images = AugmentConfig(0, False, 0, **alphas), torch.zeros(1, 32, 32, 1)
    return [mix(images, images.clone(), config, seed) for seed in range(1000)]


def test_the_share_of_mixup_follows_its_beta_distribution():
    assert stats.kstest(shares_of(mixup=0.4), stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def test_the_share_of_cutmix_is_distributed_as_torchvisions():
    from torchvision.transforms import v2

    cutmix, images = v2.CutMix(alpha=0.4, num_classes=2), torch.zeros(2, 1, 256, 256)
    theirs = [cutmix(images, torch.arange(2))[1][0, 1].item() for _ in range(1000)]
    assert stats.ks_2samp(shares_of(cutmix=0.4), theirs).statistic < 0.1  # whole pixels make ours coarser


def test_mixing_depends_on_seed_and_step_alone_and_processes_split_it(configure, dataset):
    whole, config = Batches(dataset, configure(*MIXING), CPU, ALONE), configure(*MIXING)
    expected = [whole.train(0, step) for step in range(6)]
    for rank in range(2):
        share = Batches(dataset, config, CPU, World(rank, 2))
        for step in reversed(range(6)):
            torch.manual_seed(step + rank)
            torch.testing.assert_close(share.train(0, step), [values[rank::2] for values in expected[step]])
    assert len({whole.train(seed, step)[1].max().item() for seed in (0, 1) for step in range(4)}) > 6


@pytest.mark.cuda
def test_mixing_never_waits_for_the_device(configure, dataset):
    config = configure(*MIXING, "batch_size=4")
    host, device = (Batches(dataset, config, Hardware(torch.device(name)), ALONE) for name in ("cpu", "cuda"))
    device.train(0, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = [device.train(0, step) for step in range(8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(batches, [host.train(0, step) for step in range(8)], check_device=False)
