import numpy as np
import pytest
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.stats import Check, Estimate, agrees, at_least, at_most, every, falls, rises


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
