"""`mask.compress`: runs that start from a compressed model."""

import signal
import sys
from unittest import mock

import pytest
import torch

import maskconv
from maskconv.machine.world import World
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.training import arms
from maskconv.training.experiment import open_session, train_arms
from maskconv.utils.errors import UserError
from tests.training import workers
from tests.training.test_experiment import CPU, after_step, folders, weights
from tests.training.test_processes import free_port, processes, run_all  # noqa: F401


@pytest.fixture
def compressing(configure, tmp_path):
    """Configures runs of a small network. Its builder takes the weights from the seed, which the file repeats."""
    with workers.without_batch_norm():
        torch.save(arms.build_model("resnet20", 10).state_dict(), tmp_path / "dense.pth")
        yield lambda *more: configure("mask=compress_80", f"model.weights={tmp_path / 'dense.pth'}", *more)


@pytest.fixture
def calls():
    with mock.patch.object(maskconv, "compress", wraps=maskconv.compress) as spy:
        yield spy


def test_all_arms_share_one_compression_of_plain_training_images(compressing, calls):
    config = compressing("epochs=0", "reference=true", "twin_steps=1", "mask.linear=true", "mask.exclude=['0']")
    _, masked, reference = train_arms(config)
    assert calls.call_count == 1
    assert masked.top1 == reference.top1

    dataset = open_session(config, CPU, World()).dataset
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (dataset.mean, dataset.std))
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate((dataset.train.images[order] / 255 - mean) / std, 8, mode="bilinear")
    torch.manual_seed(0)
    model, batches = arms.build_model("resnet20", len(dataset.classes)), images.split(config.batch_size)
    expected = maskconv.compress(model, batches, 0.8, exclude="0", linear=True).state_dict()
    _, ours, theirs = map(weights, folders(config))
    torch.testing.assert_close(ours, expected, rtol=1e-2, atol=1e-3)
    assert torch.equal(theirs["2.weight_orig"], ours["2.weight"])
    assert torch.equal(theirs["2.weight_mask"].bool(), ours["2.mask"])


def test_training_keeps_the_masks_and_a_resumed_run_does_not_compress_again(compressing, calls):
    config = compressing("baseline=false")
    with pytest.raises(KeyboardInterrupt), after_step(6, lambda engine: signal.raise_signal(signal.SIGINT)):
        train_arms(config)
    (result,) = train_arms(config)
    assert (calls.call_count, result.epochs) == (1, 2)
    (folder,) = folders(config)
    start, end = read_checkpoint(folder / arms.COMPRESSED_FILE)["model"], weights(folder)
    assert torch.equal(end["2.weight"] != 0, start["2.mask"])
    assert not torch.equal(end["2.weight"], start["2.weight"])
    assert train_arms(compressing("mask.teacher=baseline"))[1].sparsity == result.sparsity


def test_a_mistake_in_the_mask_comes_before_the_baseline(compressing, tmp_path):
    with pytest.raises(UserError, match="matches no module"):
        train_arms(compressing("mask.exclude=[stem]"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_ranks_end_with_the_same_weights(compressing, processes, tmp_path):  # noqa: F811
    config, port, paths = compressing("baseline=false"), free_port(), [tmp_path / f"{rank}.pt" for rank in (0, 1)]
    ranks = [(config, rank, port, False, path) for rank, path in enumerate(paths)]
    assert run_all([processes.Process(target=workers.train_as_rank, args=each) for each in ranks]) == [0, 0]
    first, second = (torch.load(path, weights_only=True) for path in paths)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not first["2.mask"].all()
