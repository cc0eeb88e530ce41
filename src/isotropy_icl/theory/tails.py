"""The pairwise error where it is far too small to count, by importance sampling.

In the basis of V's columns, the right class leads by Lᵀ(VᵀWV)R. Here R is the query, L is the
difference of the two signal vectors, and V is independent of both. So the lead depends on two
independent things: the Gram matrix of L and R (`Pair`), and how W turns a random unit vector
(`Turn`). Each is drawn from the Gaussian law that has given mean statistics and is nearest to
the true one, with unit vectors made by normalising.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import betainc, logsumexp, ndtri, softmax

from isotropy_icl import _checks
from isotropy_icl._checks import Array, Numbers, real_number, whole_number

_BATCH = 2000
_BLOCK_NUMBERS = 2**15
_Z = float(ndtri(0.975))
_TINY = float(np.finfo(float).tiny)
# Sampling stops once it would have sufficed for this variance, relative to the squared mean.
_LARGEST_VARIANCE = 500
_ENTRIES = ((0, 0), (0, 1), (1, 1))
# The noise in more coordinates than this acts as one Gaussian, so fewer and larger ones will do.
_LARGEST_TAIL = 10**9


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
    values = _checks.as_spectrum(spectrum)
    own, rival = whole_number("own", own, 0, 2**53), whole_number("rival", rival, 0, 2**53)
    dim = _checks.as_dim(dim, len(values))
    matrix = np.eye(1) if weight is None else _checks.as_weight(weight, dim)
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


class Pair:
    """L and R. A row holds a coordinate of the two classes' rows of U, and of the two noises.

    Coordinates with one singular value matter only through their 4 × 4 Gram matrix, so four rows
    stand for all of them (Bartlett's decomposition). The cost depends on neither K nor d, but on
    the number of distinct singular values.
    """

    def __init__(self, spectrum: Array, own: int, rival: int, dim: int, noise: float) -> None:
        self.n_classes = len(spectrum)
        tail = min(dim - self.n_classes, _LARGEST_TAIL)
        values, sizes = np.unique(spectrum, return_counts=True)
        sizes = np.append(sizes, tail)
        heights = np.minimum(sizes, 4)
        self.copies = np.repeat(sizes, heights) / np.repeat(heights, heights)
        starts = np.cumsum(heights) - heights
        self.groups = list(zip(starts[sizes > 4], sizes[sizes > 4], strict=True))
        singular = np.repeat(values / np.sqrt(self.n_classes), heights[:-1])
        self.n_inside, norm = len(singular), np.hypot(own, rival)

        frame = np.zeros((len(self.copies), 2, 4))  # from a row to its entries of U
        frame[: self.n_inside, :, :2] = np.eye(2)
        signal = np.array([[own / norm, -rival / norm], [1, 0]]) @ frame
        self.mix = signal.copy()  # and to its entries of L and R
        self.mix[: self.n_inside] *= singular[:, None, None]
        self.mix[:, :, 2:] = noise * np.diag([np.sqrt(own + rival) / norm, 1])
        self.mix[self.n_inside :] *= ((dim - self.n_classes) / max(tail, 1)) ** 0.25
        # The part that all singular values share is constant, and would drown the rest.
        self.constant = values[0] ** 2 * np.array([1, own / norm, 1])
        varying = _products(self.mix) - _products(singular[0] * signal)
        self.forms = np.concatenate([_products(frame), varying])
        self.precision = np.tile(np.eye(4), (len(self.copies), 1, 1))

    def tilt(self, gram: Array | None = None) -> None:
        """Aim at a mean of (L·L, L·R, R·R), or by default only at a mean L·R of 0."""
        used = [0, 1, 2, 4] if gram is None else slice(None)
        varying = (0 if gram is None else gram) - self.constant
        means = np.append([self.n_classes, 0, self.n_classes], varying)
        self.precision = _match(self.precision, self.forms[used], self.copies, means[used])

    def draw(self, n: int, random: Generator) -> tuple[Array, Array]:
        """``[3, n]`` of (L·L, L·R, R·R), and the logarithms of the likelihood ratios."""
        white = random.standard_normal((4, len(self.copies), n))
        for start, size in self.groups:
            for j in range(4):
                white[:j, start + j] = 0
                white[j, start + j] = np.sqrt(random.chisquare(size - j, n))

        # In a suitable basis of their plane, the two rows of U are tilted separately.
        n_inside, covariance = self.n_inside, np.linalg.inv(self.precision)
        marginal = np.linalg.inv(covariance[:n_inside, :2, :2])
        basis = np.linalg.eigh(marginal[-1] - marginal[0])[1]
        variances = np.einsum("ia,rij,ja->ar", basis, covariance[:n_inside, :2, :2], basis)
        frame, log_ratio = self._frame(white[:2, :n_inside], variances[..., None])
        rows = np.zeros((len(self.copies), 4, n))
        rows[:n_inside, :2] = np.sqrt(self.n_classes) * basis @ frame

        noise_covariance = np.linalg.inv(self.precision[:, 2:, 2:])
        root, kicks = np.linalg.cholesky(noise_covariance), white[2:].swapaxes(0, 1)
        rows[:, 2:] = root @ kicks - noise_covariance @ self.precision[:, 2:, :2] @ rows[:, :2]
        log_ratio += (kicks**2 - rows[:, 2:] ** 2).sum(axis=(0, 1)) / 2
        log_ratio += self.copies @ np.log(root[:, 0, 0] * root[:, 1, 1])
        vectors = self.mix @ rows
        return np.array([_dot(vectors[:, i], vectors[:, j]) for i, j in _ENTRIES]), log_ratio

    def _frame(self, white: Array, variances: Array) -> tuple[Array, Array]:
        """``[row, 2, n]``: a unit vector, and a second one conditioned to be orthogonal to it."""
        first, second = white * np.sqrt(variances)
        first /= np.sqrt(_dot(first, first))
        pulled = variances[1] * first
        second -= pulled * (_dot(first, second) / _dot(first, pulled))
        second /= np.sqrt(_dot(second, second))
        log_ratio = (
            self.n_classes * np.log(_dot(first, first / variances[0]))
            + (self.n_classes - 1) * np.log(_dot(second, second / variances[1]))
            + np.sum(np.log(variances[..., 0]) @ self.copies[: len(first)])
            - np.log(_dot(first, pulled))
        )
        return np.stack([first, second], axis=1), log_ratio / 2


class Turn:
    """A random unit vector e, and the excess X e, where X = W − (Tr W / d) I."""

    def __init__(self, weight: Array) -> None:
        self.dim = len(weight)
        self.diagonal = np.trace(weight) / self.dim
        self.excess = weight - self.diagonal * np.eye(self.dim)
        forms = [np.eye(self.dim), (self.excess + self.excess.T) / 2, self.excess.T @ self.excess]
        self.forms = np.array(forms)[:, None]
        self.precision, self.root = np.eye(self.dim)[None], np.eye(self.dim)

    def tilt(self, moments: Array) -> None:
        """Aim at a mean of (e·Xe, |Xe|²)."""
        means = self.dim * np.append(1, moments)
        self.precision = _match(self.precision, self.forms, np.ones(1), means)
        self.root = np.linalg.inv(np.linalg.cholesky(self.precision[0])).T

    def draw(self, n: int, random: Generator) -> tuple[Array, Array]:
        """``[2, n]`` of (e·Xe, |Xe|²), and the logarithms of the likelihood ratios."""
        white = random.standard_normal((self.dim, n))
        e = self.root @ white
        image, length = self.excess @ e, _dot(e, e)
        stretch = self.dim / 2 * np.log(length / _dot(white, white))
        moments = np.array([_dot(e, image), _dot(image, image)]) / length
        return moments, np.log(self.root.diagonal()).sum() - stretch


def _match(precision: Array, forms: Array, copies: Array, means: Array) -> Array:
    """Add multiples of ``forms`` to a block-diagonal precision until they have these means.

    This is Newton's method on a log-determinant, damped so that the blocks stay positive. Any
    result gives an unbiased estimate, so it need not be exact.
    """
    for _ in range(200):
        scaled = np.linalg.inv(precision) @ forms
        surplus = np.einsum("fbii,b->f", scaled, copies) - means
        hessian = np.einsum("fbij,gbji->fg", scaled * copies[:, None, None], scaled)
        size = np.sqrt(np.abs(hessian.diagonal())) + 1e-150
        step = np.linalg.lstsq(hessian / np.outer(size, size), surplus / size, 1e-14)[0] / size
        distance = np.sqrt(abs(step @ surplus))
        moved = precision + np.tensordot(step / (1 + distance), forms, 1)
        unit = np.sqrt(np.abs(np.einsum("bii->bi", moved)))
        smallest = np.linalg.eigvalsh(moved / unit[:, :, None] / unit[:, None]).min()
        if distance < 0.1 or smallest < 1e-12:
            break
        precision = moved
    return precision


def _products(maps: Array) -> Array:
    """``[3, row, 4, 4]``: the quadratic forms of the Gram matrix of two linear maps."""
    outer = np.array([maps[:, i, :, None] * maps[:, j, None] for i, j in _ENTRIES])
    return (outer + outer.swapaxes(-1, -2)) / 2


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("in,in->n", a, b)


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
