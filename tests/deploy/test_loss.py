"""estimate_loss, on generated classes whose true labels are known."""

import pytest
import torch
from torch import nn

from maskconv import estimate_loss
from maskconv.deploy.loss import loss_from_logits


def problem(classes, count=20_000, separation=3.0):
    """Calibrated logits, the answers of a noisier model, and the labels."""
    labels = torch.randint(classes, (count,))
    dense = separation * (torch.randn(count, classes) + separation * nn.functional.one_hot(labels, classes))
    return dense, dense + 1.5 * torch.randn_like(dense), labels


def true_loss(dense, smaller, labels):
    return 100 * float((dense.argmax(1) == labels).double().mean() - (smaller.argmax(1) == labels).double().mean())


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("confidence", [0.1, 1, 10])
def test_the_estimate_holds_however_confident_the_model_is(classes, confidence):
    dense, smaller, labels = problem(classes)
    found, truth = loss_from_logits(confidence * dense, smaller), true_loss(dense, smaller, labels)
    assert found.interval[0] < truth < found.interval[1]
    assert 0.6 * truth < found.loss < 1.6 * truth
    assert "estimated" in str(found)


def test_probabilities_are_read_as_such():
    dense, smaller, _ = problem(10, 2000)
    expected = loss_from_logits(dense, smaller).loss
    assert loss_from_logits(dense.softmax(1), smaller.softmax(1)).loss == pytest.approx(expected, rel=1e-4)


def test_two_classes_fall_back_to_the_share_of_changed_answers():
    dense, smaller, labels = problem(2)
    found = loss_from_logits(0.01 * dense, smaller)
    assert found.loss == pytest.approx(100 * float((dense.argmax(1) != smaller.argmax(1)).double().mean()))
    assert found.interval[0] < true_loss(dense, smaller, labels) < found.loss


def test_the_labelled_interval_covers_the_truth_19_times_in_20():
    whole = problem(10, 100_000)
    truth, parts = true_loss(*whole), zip(*(each.split(250) for each in whole), strict=True)
    intervals = [loss_from_logits(*part).interval for part in parts]
    assert 0.93 < sum(low < truth < high for low, high in intervals) / len(intervals) < 0.99


def test_no_changed_answer_in_few_samples_proves_little():
    dense, _, labels = problem(10, 50)
    for found in loss_from_logits(dense, dense), loss_from_logits(dense, dense, labels):
        assert found.loss == 0
        assert found.interval[1] > 5


@pytest.mark.parametrize("form", [lambda y: y, torch.Tensor.tolist, lambda y: y[:, None], lambda y: torch.eye(10)[y]])
def test_labels_give_the_true_difference_in_evaluation_mode(form):
    dense, _, labels = problem(10, 500)
    smaller = nn.Sequential(nn.Hardtanh(-6, 6), nn.Dropout())
    found = estimate_loss(nn.Identity(), smaller, zip(dense.split(64), map(form, labels.split(64)), strict=True))
    assert found.loss == pytest.approx(true_loss(dense, dense.clamp(-6, 6), labels))
    assert (found.samples, found.labelled, smaller.training) == (500, True, True)


def test_labels_that_mean_nothing_get_a_warning():
    dense, _, labels = problem(10, 500)
    with pytest.warns(UserWarning, match="chance"):
        estimate_loss(nn.Identity(), nn.Identity(), [(dense, torch.zeros_like(labels))])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        (torch.eye(4), r"\[images\]"),
        ([torch.ones(4, 3, 2)], "own metric"),
        ([(torch.eye(4), torch.arange(1, 5))], "from 0 to 3"),
        ([(torch.eye(4), list("abcd"))], "from 0 to 3"),
        ([(torch.eye(4), torch.arange(4)), torch.eye(4)], "some of the batches"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate_loss(nn.Identity(), nn.Identity(), batches)
