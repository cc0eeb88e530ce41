"""The pairwise error where it is far too small to count, by importance sampling."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import betainc, logsumexp, ndtri, softmax

from isotropy_icl._checks import (
    Array,
    Numbers,
    as_dim,
    as_spectrum,
    as_weight,
    real_number,
    whole_number,
)
from isotropy_icl.theory.tilting import Pair, Turn

_BATCH = 2000
_BLOCK_NUMBERS = 2**15
_Z = float(ndtri(0.975))
_TINY = float(np.finfo(float).tiny)
# Sampling stops once it would have sufficed for this variance, relative to the squared mean.
_LARGEST_VARIANCE = 500


class TailProbability(NamedTuple):
    """An estimated probability, with a 95% interval that is symmetric in its logarithm."""

    value: float
    """The estimate."""
    low: float
    """The interval's lower end."""
    high: float
    """The interval's upper end. It is 0 only if the event is known to be impossible."""


def pairwise_error(
    spectrum: Numbers,
    own: int,
    rival: int,
    dim: int,
    weight: Numbers | None = None,
    noise: float = 1.0,
    seed: int = 0,
    *,
    tolerance: float = 0.1,
) -> TailProbability:
    """The chance that a class with ``rival`` examples outscores the query's class with ``own``.

    This is the error that Theorems 5 and 6 bound. Tasks are drawn from a law tilted towards
    errors and weighted back, so 10⁻¹² costs little more than 10⁻². The interval rests on the
    central limit theorem. Ties are broken at random.

    :param weight: the d × d matrix W; ``None`` is the identity.
    :param noise: the standard deviation of the input noise; Definition 1 has 1.
    :param tolerance: the interval's half-width to aim for, as a share of the value. The work is
        limited, so a hard case may come back wider.

    >>> error = pairwise_error([10] * 20, own=100, rival=100, dim=50)
    >>> 1e-13 < error.low < error.value < error.high < 1e-11
    True
    """
    values = as_spectrum(spectrum)
    own, rival = whole_number("own", own, 0, 2**53), whole_number("rival", rival, 0, 2**53)
    dim = as_dim(dim, len(values))
    matrix = np.eye(1) if weight is None else as_weight(weight, dim)
    noise = real_number("noise", noise)
    random = np.random.default_rng(whole_number("seed", seed, 0))
    tolerance = real_number("tolerance", tolerance, 0.001)

    matrix = matrix / (np.abs(matrix).max() or 1)
    if not (own and values.any() and (matrix + matrix.T).any()):
        return TailProbability(0.5, 0.5, 0.5)  # the lead is as likely to have either sign
    if np.trace(matrix) < 0:
        opposite = None if weight is None else -matrix
        error = pairwise_error(values, own, rival, dim, opposite, noise, seed, tolerance=tolerance)
        return TailProbability(1 - error.value, 1 - error.high, 1 - error.low)
    turn = None if np.array_equal(matrix, np.eye(len(matrix))) else Turn(matrix)
    # Wielandt's inequality: without noise, W = I errs only on spectra more uneven than this.
    least_ratio = rival / (own + np.hypot(own, rival))
    if turn is None and not noise and values.min() >= least_ratio * values.max() * (1 - 1e-12):
        return TailProbability(0.0, 0.0, 0.0)

    scale = max(values.max(), noise)
    pair = Pair(values / scale, own, rival, dim, noise / scale)
    _aim(pair, turn, random)
    return _estimate(pair, turn, random, tolerance)


class _Batch:
    """Tasks whose lead is ``center + reach·w``. The coordinate w is integrated out, not drawn."""

    def __init__(self, pair: Pair, turn: Turn | None, random: Generator) -> None:
        size = int(np.clip(_BLOCK_NUMBERS // len(pair.copies), 1, _BATCH))
        grams, ratios = zip(*(pair.draw(size, random) for _ in range(_BATCH // size)), strict=True)
        self.gram, self.log_ratio, self.turn = np.hstack(grams), np.hstack(ratios), turn
        left, self.center, right = self.gram
        if turn is not None:
            self.moments, log_ratio = turn.draw(len(left), random)
            along, squared = self.moments
            self.log_ratio += log_ratio
            self.reach = np.sqrt(np.abs((left * right - self.center**2) * (squared - along**2)))
            self.center = self.center * (turn.diagonal + along)

    def chance(self, level: float) -> Array:
        """For each task, the chance that the lead is below ``level``."""
        if self.turn is None:
            return np.heaviside(level - self.center, 0.5)
        # w is one coordinate of a unit vector in d − 1 dimensions; for d = 2 it is a sign.
        shape, gap = max(self.turn.dim / 2 - 1, 1e-12), level - self.center
        w = gap / np.maximum(self.reach, np.abs(gap) + _TINY)
        return betainc(shape, shape, (1 + w) / 2)

    def log_weights(self, level: float) -> Array:
        with np.errstate(divide="ignore"):
            return self.log_ratio + np.log(self.chance(level))

    def level(self, share: float) -> float:
        """The lowest lead, down to 0, whose weights are worth this share of the tasks."""

        def common(level: float) -> bool:
            total, squares = _log_sums(self.log_weights(level))
            return bool(2 * total > squares + np.log(share * len(self.center)))

        levels = np.linspace(0, max(np.quantile(self.center, 5 * share), 0), 32)
        return float(levels[bisect_left(levels, True, hi=31, key=common)])


def _aim(pair: Pair, turn: Turn | None, random: Generator) -> None:
    """Tilt the two laws until errors are common."""
    if turn is None:
        return pair.tilt()
    # The cross-entropy method: imitate the tasks with the lowest leads, and repeat.
    for _ in range(30):
        batch = _Batch(pair, turn, random)
        level = batch.level(0.03)
        weights = softmax(batch.log_weights(level))
        pair.tilt(batch.gram @ weights)
        turn.tilt(batch.moments @ weights)
        if level == 0:
            break


def _estimate(
    pair: Pair, turn: Turn | None, random: Generator, tolerance: float
) -> TailProbability:
    sums, n = np.full(2, -np.inf), 0
    while n < _LARGEST_VARIANCE * (_Z / min(tolerance, 0.3)) ** 2:
        batch = _Batch(pair, turn, random)
        sums, n = np.logaddexp(sums, _log_sums(batch.log_weights(0))), n + len(batch.center)
        if sums[0] > -np.inf and _half_width(sums, n) <= np.log1p(tolerance):
            break
        if sums[0] == -np.inf and n > 5 * _BATCH:
            # No error was seen. Errors are rarer than leads that are merely small.
            near_misses = batch.log_weights(batch.level(0.003))
            return TailProbability(
                0.0, 0.0, _summary(_log_sums(near_misses), len(near_misses)).high
            )
    return _summary(sums, n)


def _log_sums(log_weights: Array) -> Array:
    """The logarithms of the weights' sum, and of the sum of their squares."""
    return logsumexp([log_weights, 2 * log_weights], axis=1)


def _half_width(sums: Array, n: int) -> float:
    # Equal weights have no variance, but they do have rounding error.
    return float(_Z * np.sqrt(max(np.exp(sums[1] - 2 * sums[0]) - 1 / n, 1e-18)))


def _summary(sums: Array, n: int) -> TailProbability:
    reach = _half_width(sums, n) * np.array([0, -1, 1])
    value, low, high = np.exp(np.minimum(sums[0] - np.log(n) + reach, 0)).tolist()
    return TailProbability(value, low, max(high, _TINY))
