"""Measuring an effect: ratios of means, and a test that can answer that there is none."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from isotropy_icl._checks import Array
from isotropy_icl.stats.checks import Check, at_least, at_most
from isotropy_icl.stats.estimates import DECIDING, Estimate


def ratio_terms(numerators: ArrayLike, denominators: ArrayLike) -> Array:
    """One number for each sample, such that their mean is the ratio of two means.

    Their spread gives the ratio's uncertainty, to first order. So pass them to `Estimate.mean`.

    :param numerators: one for each independent sample.
    :param denominators: those of the same samples. If their mean is 0, the terms are NaN.
    :returns: an array as long as the two.

    >>> from isotropy_icl.stats import ratio_terms
    >>> ratio_terms([1, 3], [4, 4]).tolist()
    [0.25, 0.75]
    """
    above = np.asarray(numerators, dtype=float)
    below = np.asarray(denominators, dtype=float)
    whole = below.mean() or np.nan
    ratio = above.mean() / whole
    return ratio + (above - ratio * below) / whole


def shows_effect(measured: object, expected: float, what: str) -> Check:
    """Whether a value is clearly on one side of zero, or else clearly short of what was expected.

    A plain comparison with zero can never fail when the true value is zero. This one does, once
    the interval is narrow enough to rule out an effect as large as ``expected``.

    :param measured: one value with its uncertainty.
    :param expected: an effect worth finding, such as a paper's. Its sign gives the direction.
    :param what: the quantity's name.
    :returns: the outcome, and a sentence about it.

    >>> from isotropy_icl.stats import Estimate, shows_effect
    >>> [shows_effect(Estimate(gain, 0.01), 0.1, "the gain").passed for gain in (0.05, 0.0)]
    [True, False]
    >>> print(shows_effect(Estimate(0.05, 0.1), 0.1, "the gain").passed)
    None
    """
    beyond = at_least if expected > 0 else at_most
    against_zero = beyond(measured, 0, what)
    finding = against_zero.why.rpartition(" A value ")[0]

    # A comparison lets an interval touch its limit, but one that ends at 0 shows no effect.
    low, high = Estimate.of(measured).interval(DECIDING)
    if against_zero.passed and np.any((low == 0) | (high == 0)):
        against_zero = replace(against_zero, passed=None, why=f"{finding} The interval includes 0.")
    if against_zero.passed:
        side = "above" if expected > 0 else "below"
        return replace(against_zero, why=f"{finding} That is clearly {side} 0, as the claim needs.")
    if against_zero.passed is False:
        return against_zero

    against_expected = beyond(measured, expected, what)
    if against_expected.passed is not False:
        return against_zero

    why = f"{finding} The interval includes 0, and rules out an effect as large as {expected:.3g}."
    reading = f"{against_zero.reading}, clearly short of the expected {expected:.3g}"
    return replace(against_zero, passed=False, why=why, reading=reading)
