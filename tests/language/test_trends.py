import numpy as np
import pytest
from scipy import stats

from isotropy_icl.language import geometry, trends

RNG = np.random.default_rng(0)
GRAM = geometry.gram_matrix(RNG.normal(size=(13, 20)) * RNG.uniform(0.5, 2, size=(13, 1)))
SUBSETS = geometry.sampled_subsets(GRAM, 7, seed=0)[:300]
RANKS = geometry.subset_geometry(GRAM, SUBSETS)[0]


def test_the_slope_interval_covers_the_true_slope():
    rng = np.random.default_rng(1)
    fits = [trends.trend(RANKS[:8], 2 * RANKS[:8] + rng.normal(size=8)) for _ in range(300)]
    assert np.mean([fit.low < 2 < fit.high for fit in fits]) == pytest.approx(0.95, abs=0.035)
    assert all((fit.p_slope < 0.05) == (fit.low * fit.high > 0) for fit in fits)


@pytest.mark.parametrize(("x", "y"), [([], []), ([1, 2], [1, 2]), ([1, 1, 1], [1, 2, 3])])
def test_too_little_data_has_no_trend(x, y):
    assert np.isnan(trends.trend(x, y)).all()
    assert np.isnan(trends.permutation_test(x, y, np.empty((9, len(x))))[0])


def test_the_error_by_context_is_that_of_the_contexts_means():
    values = np.random.default_rng(2).random((20, 10)) < 0.4
    found = trends.mean_and_error(values.ravel(), np.arange(200) // 10)
    assert found == pytest.approx((values.mean(), stats.sem(values.mean(axis=1))))


def test_permuted_ranks_are_those_of_a_permuted_gram_matrix():
    deal = np.random.default_rng(3).permutation(13)
    expected = geometry.subset_geometry(GRAM[np.ix_(deal, deal)], SUBSETS)[0]
    np.testing.assert_allclose(trends.permuted_stable_ranks(GRAM, SUBSETS, 4, 3)[0], expected)


def test_easy_and_hard_classes_fool_the_plain_test_but_not_the_two_others():
    rng, permuted = np.random.default_rng(4), trends.permuted_stable_ranks(GRAM, SUBSETS, 199, 0)
    alarms = []
    for _ in range(200):
        accuracy = rng.normal(size=13)[SUBSETS].mean(axis=1) + 0.1 * rng.normal(size=len(SUBSETS))
        slope, error, _ = trends.adjusted_slope(RANKS, accuracy, SUBSETS)
        p_values = (
            trends.trend(RANKS, accuracy).p_slope,
            trends.permutation_test(RANKS, accuracy, permuted)[0],
        )
        alarms.append([*np.less_equal(p_values, 0.05), abs(slope) > 1.97 * error])
    plain, permutation, adjusted = np.mean(alarms, axis=0)
    assert plain > 0.4
    assert 0.01 < min(permutation, adjusted) <= max(permutation, adjusted) < 0.1


def test_both_tests_find_a_real_effect():
    rng = np.random.default_rng(5)
    accuracy = RANKS + 0.2 * rng.normal(size=13)[SUBSETS].mean(axis=1) + 0.05 * rng.normal(size=300)
    permuted = trends.permuted_stable_ranks(GRAM, SUBSETS, 199, 0)
    assert trends.permutation_test(RANKS, accuracy, permuted)[0] == 1 / 200
    present = np.eye(13)[SUBSETS].sum(axis=1)
    expected = np.linalg.lstsq(np.c_[RANKS, present], accuracy)[0][0]
    slope, error, freedom = trends.adjusted_slope(RANKS, accuracy, SUBSETS)
    assert slope == pytest.approx(expected)
    assert abs(slope - 1) < 2 * error < 0.1
    assert freedom == 300 - 13 - 1
    assert np.isnan(trends.adjusted_slope(RANKS[:10], accuracy[:10], SUBSETS[:10])).all()


@pytest.mark.parametrize("n", [3, 4, 6])
def test_a_perfect_order_has_its_exact_p_value(n):
    x = np.arange(n)
    exact = stats.permutation_test([x], lambda y: y @ x, permutation_type="pairings").pvalue
    assert trends.trend(x, -(x**2)).p_rho == pytest.approx(exact)


def test_the_three_tests_of_many_studies_are_those_of_each():
    rng, permuted = np.random.default_rng(6), trends.permuted_stable_ranks(GRAM, SUBSETS, 99, 0)
    studies = RANKS[:, None] * [-0.3, 0, 0.3] + rng.normal(size=(300, 3))
    found = trends.three_tests(RANKS, studies, SUBSETS, permuted)
    for index, y in enumerate(studies.T):
        fit, adjusted = stats.linregress(RANKS, y), trends.adjusted_slope(RANKS, y, SUBSETS)
        expected = [
            np.sign(fit.slope) * fit.pvalue,
            np.sign(fit.slope) * trends.permutation_test(RANKS, y, permuted)[0],
            np.sign(adjusted[0]) * 2 * stats.t.sf(abs(adjusted[0]) / adjusted[1], adjusted[2]),
        ]
        assert [p[index] for p in found.values()] == pytest.approx(expected)
    for n, y in [(2, studies), (300, np.ones((300, 2)))]:
        undefined = trends.three_tests(RANKS[:n], y[:n], SUBSETS[:n], permuted[:, :n])
        assert np.isnan(list(undefined.values())).all()
