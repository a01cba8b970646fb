import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from maskconv.checks import verdict
from maskconv.checks.accuracy import paired_test


def rate(outcome, seeds, loss, noise, tolerance=1.0, trials=3000):
    draws = np.random.default_rng(0).normal(77, noise, (trials, 2, seeds))
    outcomes = [paired_test(first.tolist(), (second - loss).tolist(), tolerance).outcome for first, second in draws]
    return outcomes.count(outcome) / trials


@pytest.mark.parametrize("seeds", [3, 5])
def test_error_rates(seeds):
    assert rate("PASS", seeds, loss=1, noise=0.5) <= 0.05
    assert rate("REGRESSION", seeds, loss=0, noise=0.5) <= 0.01
    assert rate("REGRESSION", seeds, loss=0, noise=3, tolerance=0) <= 0.01
    assert rate("REGRESSION", seeds, loss=5, noise=0.5) >= 0.95


def test_the_seeds_needed_settle_it_four_times_in_five():
    needed = verdict(77, 76.8).seeds_needed
    assert 0.77 < rate("PASS", needed, loss=0.2, noise=0.5) < 0.88


@given(st.integers(2, 8), st.integers(0, 2**32 - 1))
def test_the_interval_is_scipys(seeds, seed):
    baseline, candidate = np.random.default_rng(seed).normal(70, 2, (2, seeds))
    assert verdict(baseline, candidate).interval == pytest.approx(
        stats.ttest_rel(candidate, baseline).confidence_interval()
    )


def test_pairing_removes_what_the_seeds_share():
    assert verdict([60, 70, 80], [59.9, 69.8, 79.9]).outcome == "PASS"
    assert verdict([60, 70, 80], [57.0, 67.1, 76.9]).outcome == "REGRESSION"
    assert verdict([60, 70, 80], [79.9, 69.8, 59.9]).outcome == "INCONCLUSIVE"


def test_one_seed_says_what_it_assumes():
    assert "assumes 0.5 points" in str(verdict([77], [76.8]))
    assert verdict([77], [76.8], noise=0.1).outcome == "PASS"
    assert verdict(77, 38).outcome == "REGRESSION"


def test_without_spread():
    assert verdict([77, 78], [77, 78], tolerance=0).outcome == "PASS"
    assert verdict([77, 77], [70, 70]).outcome == "REGRESSION"
    at_the_tolerance = verdict([77.1, 77.1], [76.1, 76.1])
    assert (at_the_tolerance.outcome, at_the_tolerance.seeds_needed) == ("INCONCLUSIVE", None)


def test_strict():
    assert verdict(77, 76.8)
    assert not verdict(77, 76.8, strict=True)


def test_takes_tensors_and_iterators():
    expected = verdict([77, 78], [76, 77.5])
    assert verdict(torch.tensor([77, 78]), (torch.tensor(value) for value in (76, 77.5))) == expected


def test_warns_of_fractions():
    with pytest.warns(UserWarning, match="fractions"):
        verdict([0.77], [0.38])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([77, 78], [77]), "paired"),
        (([], []), "one accuracy for each seed"),
        (([77], [float("nan")]), "not all finite"),
        (({0: 77}, {0: 77}), "sequence of accuracies"),
        ((["77"], [77]), "sequence of accuracies"),
        (([77], [77], -1), "tolerance must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        verdict(*arguments)


@pytest.mark.parametrize("baseline", [[1.0, 1.1, 0.9], [78.0, 1.0, 78.2], [2.0]])
def test_a_baseline_at_chance_never_passes(baseline):
    assert verdict(baseline, baseline, noise=0).outcome == "PASS"
    result = verdict(baseline, baseline, noise=0, chance=1)
    assert (result.outcome, result.ok, result.baseline_at_chance) == ("INCONCLUSIVE", False, True)
    assert "learnt nothing" in str(result)


def test_chance_changes_nothing_for_a_baseline_that_learnt():
    for candidate in ([77.9, 78.3], [76, 78], [1.0, 1.1]):
        assert verdict([78, 78.4], candidate, chance=1, test_images=10_000) == verdict([78, 78.4], candidate)


@pytest.mark.parametrize(("images", "classes"), [(30, 10), (500, 10), (200, 100), (1000, 2)])
def test_a_baseline_learnt_if_the_exact_binomial_test_says_so(images, classes):
    for right in range(images // classes, min(images, images // classes + 45)):
        top1 = torch.tensor(100 * right / images)
        result = verdict(top1, top1, tolerance=0, chance=100 / classes, test_images=images)
        is_luck = stats.binomtest(right, images, 1 / classes, alternative="greater").pvalue > 0.01
        assert result.baseline_at_chance == is_luck


@pytest.mark.parametrize("options", [{"chance": 101}, {"test_images": 100}, {"chance": 1, "test_images": 0}])
def test_bad_chance(options):
    with pytest.raises(ValueError, match="chance"):
        verdict(77, 77, **options)
