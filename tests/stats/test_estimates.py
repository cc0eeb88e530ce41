import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every, falls

HITS = np.random.default_rng(0).integers(0, 11, size=(6, 2, 3))


@pytest.mark.parametrize(
    "estimate",
    [Estimate.frequency(HITS[0], 10), Estimate.mean(HITS), Estimate.share(HITS, 10)],
    ids=["frequency", "mean", "share"],
)
def test_an_estimate_survives_a_table(estimate):
    table = pd.DataFrame(
        {"a": np.repeat(["x", "b"], 3), "b": [3, 1, 2] * 2, **estimate.columns("y")}
    )
    np.testing.assert_allclose(
        Estimate.read(table, "y", "a", "b").interval(0.999), estimate.interval(0.999)
    )
    np.testing.assert_array_equal(Estimate.read(table, "y", "b", "a").value, estimate.value.T)
    assert f"{Estimate.read(table, 'y', a='b', b=1)}" == f"{estimate[1, 1]}"
    with pytest.raises(icl.InputError, match="one row for each a"):
        Estimate.read(table, "y", "a")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=8))
def test_a_share_and_its_interval_lie_between_0_and_1(groups):
    hits, sizes = np.array([(min(pair), pair[1]) for pair in groups]).T
    share = Estimate.share(hits, sizes)
    low, high = share.interval(0.999)
    assert 0 <= low <= share.value <= high <= 1
    assert share.value == pytest.approx(hits.sum() / sizes.sum())


def test_a_share_covers_when_groups_differ_and_a_frequency_does_not():
    random = np.random.default_rng(0)
    hits = random.binomial(50, random.beta(6, 2, size=(12, 2000)))

    def coverage(estimate):
        low, high = estimate.interval()
        return np.mean((low <= 0.75) & (high >= 0.75))

    assert coverage(Estimate.share(hits, 50)) > 0.93
    assert coverage(Estimate.frequency(hits.sum(axis=0), 600)) < 0.7


def test_a_check_quotes_the_worst_case_and_the_interval_that_decided():
    measured = Estimate(np.array([1.0, 2.9]), 0.1)
    low, high = stats.norm.interval(1 - 0.001 / 2, 2.9, 0.1)
    undecided = at_most(measured, 3, "the ratio")
    assert undecided.why == (
        f"The ratio is 2.9 (99.9% interval {low:.3g} to {high:.3g}) in the least favourable "
        "of 2 cases. A value above 3 would fail, and is not ruled out."
    )
    assert every([at_most(measured, 9), undecided, at_least(measured, 0)]).why == undecided.why
    assert (undecided & at_least(measured, 2)).reading == "the value is 1"
    assert agrees(1.1, 1, within=0.25).why.endswith("outside 0.75 to 1.25 would have failed.")
    assert falls([3, 1, 2, 0]).reading == "the value goes from 1 to 2"


def test_a_list_of_any_estimates_keeps_each_interval():
    tail = icl.pairwise_error([3, 2], 1, 1, 4)
    parts = [Estimate.mean([1, 2, 4]), Estimate.frequency(0, 3), tail, 7]
    expected = [parts[0].interval(), (0, 1 - 0.025 ** (1 / 3)), (tail.low, tail.high), (7, 7)]
    table = pd.DataFrame(Estimate.of(parts).columns("y"))
    for found in (Estimate.of(parts), Estimate.of([parts, parts])[1], Estimate.read(table, "y")):
        np.testing.assert_allclose(np.transpose(found.interval()), expected)


def test_rare_errors_are_seen_to_fall():
    assert falls([icl.pairwise_error([size] * 3, 3, 3, 4) for size in (2, 3, 4, 5)]).passed


def test_a_column_without_uncertainty_is_refused():
    table = pd.DataFrame({"measured": [0.2], "low": [0.1], "high": [0.4], "predicted": [0.3]})
    assert f"{Estimate.read(table, 'measured')[0]}" == "0.2 [0.1, 0.4]"
    with pytest.raises(icl.InputError, match="'predicted' has no uncertainty"):
        Estimate.read(table, "predicted")


@pytest.mark.parametrize("n", [3, 30])
def test_a_difference_of_rates_covers_whatever_the_rates(n):
    hits = np.arange(n + 1)
    low, high = (Estimate.frequency(hits[:, None], n) - Estimate.frequency(hits, n)).interval()
    for first, second in np.random.default_rng(0).beta(0.5, 0.5, size=(50, 2)):
        chance = np.outer(stats.binom.pmf(hits, n, first), stats.binom.pmf(hits, n, second))
        assert chance[(low <= first - second) & (first - second <= high)].sum() >= 0.95


def test_a_percentage_stays_one_when_its_upper_limit_needs_more_digits():
    assert f"{Estimate.between(-0.05, -0.11, 0.003):+.0%}" == "-5.00% [-11.00%, +0.30%]"


def test_both_samplers_return_estimates_made_of_plain_numbers():
    counted = icl.error_rate([3, 2], [1, 1], 4, n_tasks=500)
    weighted = icl.pairwise_error([3, 2], 1, 1, 4)
    for error in (counted, counted.pairwise[1], counted.mistaken_for[1], weighted):
        assert isinstance(error, Estimate)
        assert {type(error.value), type(error.low), type(error.high)} == {float}
        assert f"{error:.3f}" == f"{error.value:.3f} [{error.low:.3f}, {error.high:.3f}]"
        assert f"low={error.low}, high={error.high}" in repr(error)
    assert isinstance(counted, icl.ErrorRate)
    assert counted.n_tasks == counted.pairwise[1].n_tasks == 500


def test_an_accuracy_from_an_error_rate_has_no_breakdown_of_errors():
    error = icl.error_rate([3, 2], [1, 1], 4, n_tasks=500)
    accuracy = error.complement()
    assert type(accuracy) is Estimate
    assert (accuracy.low, accuracy.high) == pytest.approx((1 - error.high, 1 - error.low))


def test_estimates_are_equal_when_their_numbers_are():
    three_in_ten = Estimate.frequency(3, 10)
    assert len({three_in_ten, Estimate.frequency(3, 10), Estimate.frequency(30, 100)}) == 2
    assert three_in_ten != 0.3
    assert Estimate.mean(HITS) == Estimate.mean(HITS) != Estimate.mean(HITS[1:])


@given(st.floats(1e-100, 1e100), st.sampled_from([-1, 1]))
def test_dividing_by_an_exact_number_divides_the_interval(size, sign):
    divisor = sign * size
    ratio = Estimate.between(2, 1, 5) / divisor
    expected = sorted(np.array([1, 2, 5]) / divisor)
    np.testing.assert_allclose([ratio.low, ratio.value, ratio.high], expected)


@pytest.mark.parametrize(("top", "bottom"), [(0.5, 0.5), (0.02, 0.3), (0.9, 0.1)])
def test_a_ratio_of_rates_covers_and_is_no_wider_than_it_must_be(top, bottom):
    hits = np.random.default_rng(0).binomial(2000, [[top], [bottom]], size=(2, 2000))
    ratio = Estimate.frequency(hits[0], 2000) / Estimate.frequency(hits[1], 2000)
    covered = (ratio.low <= top / bottom) & (top / bottom <= ratio.high)
    assert 0.94 < covered.mean() < 0.98
