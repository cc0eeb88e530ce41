import numpy as np
import pytest
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.stats import (
    Check,
    Estimate,
    agrees,
    at_least,
    at_most,
    every,
    falls,
    rises,
    shows_effect,
)


def measured(*values, stderr=0.01):
    return Estimate(np.array(values), stderr)


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (at_most(measured(0.1, 0.2), 0.5), True),
        (at_most(measured(0.1, 0.6), 0.5), False),
        (at_most(measured(0.1, 0.49), 0.5), None),
        (at_least(measured(0.6), 0.5), True),
        (at_least(measured(0.4), 0.5), False),
        (agrees(measured(1.01), 1, within=0.1), True),
        (agrees(measured(1.2), 1, within=0.1), False),
        (agrees(measured(1.0, stderr=1), 1, within=0.1), None),
        (falls(measured(0.9, 0.5, 0.51, 0.1)), True),
        (falls(measured(0.9, 0.3, 0.6, 0.1)), False),
        (falls(measured(0.1, 0.14, 0.18, 0.22)), False),
        (falls(measured(0.5, 0.5)), None),
        (falls(measured([0.9, 0.1], [0.1, 0.9])), False),
        (rises(measured(0.1, 0.9)), True),
        (rises(measured(0.9, 0.1)), False),
        (Check(None) & Check(False), False),
        (Check(True) & Check(None), None),
        # Absent evidence never passes.
        (at_most([], 1), None),
        (every([]), None),
        (at_most([0, np.nan], 1), None),
        (falls([3, np.nan, 1]), None),
        (at_most(Estimate.mean([0.0]), 1), None),
    ],
)
def test_outcome_follows_the_evidence(check, expected):
    assert check.passed is expected


def test_a_check_is_no_truth_value():
    with pytest.raises(TypeError, match="three outcomes"):
        bool(Check(False))


def test_chance_rarely_refutes_a_true_statement():
    draws = np.random.default_rng(0).normal(size=(400, 10, 20))
    assert sum(at_most(Estimate.mean(draw), 0).passed is False for draw in draws) <= 2


def test_means_and_slopes_match_scipy():
    x, y = np.random.default_rng(0).normal(size=(2, 12))
    expected = stats.ttest_1samp(x, 0).confidence_interval()
    np.testing.assert_allclose(Estimate.mean(x).interval(), expected)
    fit, slope = stats.linregress(x, y), Estimate.slope(x, y)
    assert (slope.value, slope.stderr) == pytest.approx((fit.slope, fit.stderr))


def test_rates_keep_their_intervals_and_print_an_upper_limit():
    rates = [icl.error_rate([strength] * 2, [1, 1], 2) for strength in (1, 50)]
    estimate = Estimate.of(rates)
    np.testing.assert_allclose(estimate.interval()[1], [rate.high for rate in rates])
    assert f"{estimate[1]:.3f}" == "0 [0, 3.7e-05]"
    assert f"{Estimate(-1e-5, 0.01):.3f}".startswith("0.000 [-0.020")  # no minus zero


@pytest.mark.parametrize(
    ("values", "stderrs", "reading"),
    [
        # The widest interval comes nearest the limit, but its value is the best.
        ([0.9, 0.2, 0.5], [0.2, 0.01, 0.01], "is 0.2 in the least favourable of 3 cases (b)"),
        ([0.9, 0.2, 0.5], [1, 0.01, 0.01], "is 0.9 in the worst undecided one among 3 cases (a)"),
        ([-3, -1, 0.5], [9, 0.01, 0.01], "is -1 in the worst clear failure among 3 cases (b)"),
        ([-3, -1, 0.5], [0.8, 0.01, 0.01], "is -3 in the least favourable of 3 cases (a)"),
    ],
)
def test_a_check_names_its_worst_value(values, stderrs, reading):
    gains = Estimate(np.array(values), np.array(stderrs))
    assert at_least(gains, 0, "the gain", cases=list("abc")).found == f"the gain {reading}"


def test_joined_checks_report_the_worst_value_too():
    wide = at_least(Estimate(0.9, 0.2), 0)
    low = at_least(Estimate(0.2, 0.001), 0)
    assert (wide & low).found == "the value is 0.2"


def test_values_with_limits_of_their_own_are_compared_by_share():
    check = at_most([0.0001, 0.9], [0.001, 1], cases=["rare", "common"])
    assert check.found == "the value is 0.9 in the least favourable of 2 cases (common)"


def test_the_worst_curve_is_the_one_that_moves_least():
    curves = Estimate(np.array([[0.9, 0.1], [0.5, 0.4]]), np.array([[0.1], [0.001]]))
    check = falls(curves, cases=["noisy", "slow"])
    assert (
        check.found == "the value goes from 0.5 to 0.4 in the least favourable of 2 curves (slow)"
    )


def test_cases_may_be_nested_but_must_name_every_value():
    assert at_most([[1, 2], [4, 3]], 5, cases=[["a", "b"], ["c", "d"]]).found.endswith("(c)")
    with pytest.raises(icl.InputError, match="1 names, but there are 2 cases"):
        at_most([1, 2], 5, cases=["a"])


@pytest.mark.parametrize(
    ("found", "expected"),
    [(0.0, False), (Estimate.frequency(0, 10_000), False), (Estimate.frequency(0, 10), None)],
)
def test_an_interval_that_ends_at_zero_shows_no_effect(found, expected):
    check = shows_effect(found, 0.1, "the gain")
    assert check.passed is expected
    assert "The interval includes 0" in check.why


@pytest.mark.parametrize("seed", range(20))
def test_a_curve_fails_to_fall_just_when_some_pair_of_points_clearly_rises(seed):
    values = np.linspace(1, 0, 12) + np.random.default_rng(seed).normal(0, 0.15, 12)
    curve = Estimate(values, 0.03)
    low, high = curve.interval(1 - 0.001 / 12)
    has_rise = any(high[i] < low[j] for j in range(12) for i in range(j))
    assert (falls(curve).passed is False) == has_rise


def test_a_curve_may_have_a_million_points():
    losses = np.linspace(2, 1, 1_000_000)
    losses[-2] = 1.5
    assert falls(losses, "the loss").found == "the loss goes from 1 to 1.5"
