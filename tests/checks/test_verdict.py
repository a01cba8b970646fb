import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from maskconv.checks import verdict
from maskconv.checks.accuracy import paired_test
from maskconv.checks.sampling import error_from_counts, error_from_pairs
from scripts.studies.verdict import rates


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


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(("images", "seeds"), [(50, 1), (200, 1), (200, 3), (2000, 2), (10_000, 1)])
def test_equally_good_models_rarely_fail_on_any_test_set(images, seeds, paired):
    assert rates(images, seeds, 0, paired, trials=300)[0] < 0.02


@pytest.mark.parametrize("paired", [True, False])
def test_one_seed_catches_three_points_on_ten_thousand_images(paired):
    assert rates(10_000, 1, 3, paired, trials=200)[0] >= 0.9
    assert verdict(70, 67, test_images=10_000).outcome == "REGRESSION"


@given(st.integers(1, 3), st.integers(0, 2**32 - 1))
def test_the_error_from_pairs_is_scipys_on_many_images(seeds, seed):
    hits = np.random.default_rng(seed).random((2, seeds, 2000)) < 0.7
    error = error_from_pairs(*(["".join(map(str, run.astype(int))) for run in arm] for arm in hits))
    assert error == pytest.approx([100 * stats.sem((hits[1] * 1.0 - hits[0]).mean(0))] * 2, rel=0.01)


def test_few_images_give_a_wide_interval_even_without_a_mistake():
    result = verdict(75, 75, test_images=64)
    assert result.interval == pytest.approx(stats.norm.interval(0.95, scale=100 * (2 * 49 * 17 / 66**3) ** 0.5))
    assert "more test images" in str(result)
    assert result.seeds_needed is None
    assert min(error_from_counts([100], [100], 64).typical, error_from_pairs(["1" * 64], ["1" * 64]).typical) > 2


def test_seeds_that_repeat_one_result_do_not_outvote_a_small_test_set():
    assert verdict([75] * 9, [65] * 9).outcome == "REGRESSION"
    assert verdict([75] * 9, [65] * 9, test_images=100).outcome == "INCONCLUSIVE"


def test_more_seeds_are_not_advised_where_the_test_set_could_explain_the_loss():
    result = verdict([75] * 10, [66, 72] * 5, test_images=400)
    assert (result.outcome, result.seeds_needed, result.limited_by_images) == ("INCONCLUSIVE", None, True)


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
        assert verdict([78, 78.4], candidate, chance=1) == verdict([78, 78.4], candidate)
        without = verdict([78, 78.4], candidate, test_images=10_000)
        assert verdict([78, 78.4], candidate, chance=1, test_images=10_000) == without


@pytest.mark.parametrize(("images", "classes"), [(30, 10), (500, 10), (200, 100), (1000, 2)])
def test_a_baseline_learnt_if_the_exact_binomial_test_says_so(images, classes):
    for right in range(images // classes, min(images, images // classes + 45)):
        top1 = torch.tensor(100 * right / images)
        result = verdict(top1, top1, tolerance=0, chance=100 / classes, test_images=images)
        is_luck = stats.binomtest(right, images, 1 / classes, alternative="greater").pvalue > 0.01
        assert result.baseline_at_chance == is_luck


@pytest.mark.parametrize("options", [{"chance": 101}, {"test_images": 0}])
def test_bad_chance(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        verdict(77, 77, **options)
