import numpy as np
import pytest
from scipy import stats

from atrpp_jax.analysis import inference
from atrpp_jax.interventions.attribution import binomial_interval


@pytest.mark.parametrize("seeds", [3, 5, 20])
def test_intervals_over_seeds_cover_at_about_their_rate(seeds):
    found = [inference.estimate(row) for row in 0.7 + np.random.RandomState(0).randn(1500, seeds)]
    assert np.mean([low < 0.7 < high for *_, low, high in found]) == pytest.approx(0.95, abs=0.02)


def test_two_seeds_give_no_interval():
    found = inference.estimate([1, 3, np.nan])
    assert found[:2] == (2, 1) and np.isnan(found.low)


@pytest.mark.parametrize(("events", "count"), [(0, 100_000), (3, 40), (7, 7)])
def test_the_binomial_interval_equals_scipys(events, count):
    expected = tuple(stats.binomtest(events, count).proportion_ci())
    assert tuple(map(float, binomial_interval(events, count))) == pytest.approx(expected, abs=1e-9)


def test_welchs_test_is_scipys():
    rng = np.random.default_rng(0)
    for size in range(3, 23):
        first, second = rng.normal(0, 1, 5), rng.normal(1, rng.uniform(0.1, 3), size)
        expected = stats.ttest_ind(first, second, equal_var=False)
        wanted = first.mean() - second.mean(), *expected.confidence_interval(), expected.pvalue
        assert inference.welch_test(first, second) == pytest.approx(wanted)
    assert inference.welch_test([1] * 5, [0] * 5) == (1, 1, 1, 0)
    assert inference.welch_test([1] * 5, [1] * 5) == (0, 0, 0, 1)


def test_cosines_use_the_components_that_both_define():
    vectors = np.array([[1, 0, np.nan], [2, 0, 9], [1, 1, 0], [np.nan] * 3])
    assert inference.cosines(vectors[:1], vectors)[0] == pytest.approx(
        [1, 1, 0.5**0.5, np.nan], nan_ok=True
    )


@pytest.mark.parametrize("size", [5, 12])
def test_the_permutation_test_finds_a_shift_and_nothing_in_noise(size):
    noise = np.random.RandomState(0).randn(300, 2, size, 6)
    assert np.mean(
        [inference.permutation_p_value(*pair)[1] <= 0.05 for pair in noise]
    ) == pytest.approx(0.05, abs=0.03)
    assert inference.permutation_p_value(noise[0, 0], noise[0, 1] + 2)[1] < 0.01


def test_three_seeds_against_three_cannot_reach_five_percent():
    assert inference.permutation_p_value(np.zeros((3, 2)), np.ones((3, 2)))[1:] == (0.1, 0.1)


def predictors(seed, from_signature, from_accuracy, architectures=10):
    random, groups = np.random.RandomState(seed), np.repeat(np.arange(architectures), 5)
    signatures, accuracy = (
        random.randn(architectures, 3)[groups],
        random.randn(architectures)[groups],
    )
    signatures += 0.3 * random.randn(*signatures.shape)
    noise = 0.1 * random.randn(architectures)[groups] + 0.05 * random.randn(len(groups))
    targets = from_signature * signatures[:, 0] + from_accuracy * accuracy + noise
    return inference.compare_predictors(signatures, accuracy, targets, groups)["conclusion"]


@pytest.mark.parametrize(
    ("effects", "low", "high"), [((0, 0), 0, 0.05), ((0, 1), 0, 0), ((1, 0), 0.7, 1)]
)
def test_sig_is_said_to_predict_better_only_when_it_does(effects, low, high):
    assert (
        low
        <= np.mean([predictors(seed, *effects) == "Sig predicts better" for seed in range(100)])
        <= high
    )


def test_too_few_architectures_are_said_to_be_so():
    assert predictors(0, 1, 0, architectures=3).startswith("too few")
