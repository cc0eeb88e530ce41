"""The statistics of appendix J.2, and tests that allow for subsets sharing their classes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from isotropy_icl._checks import Array
from isotropy_icl.language.geometry import Subsets, subset_geometry

_NAN = float("nan")


class Trend(NamedTuple):
    """A row of Table 2, with a 95% interval for the slope. What is undefined is NaN."""

    slope: float = _NAN
    low: float = _NAN
    high: float = _NAN
    r: float = _NAN
    p_slope: float = _NAN
    rho: float = _NAN
    p_rho: float = _NAN


def _varies(values: Array) -> bool:
    return len(values) >= 3 and bool(np.ptp(values) > 1e-9)


def mean_and_error(values: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """A mean and its standard error, when values are dependent within groups 0, 1, 2, ..."""
    values = np.asarray(values, dtype=np.float64)
    mean = values.mean()
    residuals = np.bincount(np.asarray(groups), values - mean)
    n = len(residuals)
    error = np.sqrt(n / (n - 1) * np.sum(residuals**2)) / len(values) if n > 1 else _NAN
    return float(mean), float(error)


def trend(x: ArrayLike, y: ArrayLike) -> Trend:
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if not (_varies(x) and _varies(y)):
        return Trend()
    line = stats.linregress(x, y)
    # Rounded, so that equal differences of accuracies stay ties.
    ranks = stats.spearmanr(x, y.round(9))
    margin = stats.t.ppf(0.975, len(x) - 2) * line.stderr
    interval = line.slope - margin, line.slope + margin
    # SciPy's approximation gives 0 for a perfect order, which 2 of the n! orders have by chance.
    p_rho = max(ranks.pvalue, 2 / special.factorial(len(x)))
    return Trend(line.slope, *interval, line.rvalue, line.pvalue, ranks.statistic, p_rho)


def permuted_stable_ranks(gram: Array, subsets: Subsets, n_permutations: int, seed: int) -> Array:
    """``[permutation, subset]``: the stable ranks if the centres were dealt to other classes."""
    rng = np.random.default_rng(seed)
    deals = np.array([rng.permutation(len(gram)) for _ in range(n_permutations)], dtype=np.int16)
    members = np.sort(deals[:, subsets].reshape(-1, subsets.shape[1]), axis=1)
    # With few classes the same sets come up again and again, so solve each once.
    rows = np.ascontiguousarray(members).view(f"V{members.itemsize * members.shape[1]}").ravel()
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    parts = np.array_split(members[first].astype(np.int64), len(first) // 10_000 + 1)
    ranks = np.concatenate([subset_geometry(gram, part)[0] for part in parts])
    return ranks[inverse].reshape(n_permutations, len(subsets))


def permutation_test(x: ArrayLike, y: ArrayLike, permuted: Array) -> tuple[float, Array]:
    """The two-sided p-value of Pearson's r among those that the ``permuted`` x give, and those."""
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if not (_varies(x) and _varies(y)):
        return _NAN, np.empty(0)
    observed, null = stats.pearsonr(x, y).statistic, stats.pearsonr(permuted, y, axis=1).statistic
    return float((1 + np.sum(np.abs(null) >= abs(observed) - 1e-6)) / (1 + len(null))), null


def adjusted_slope(x: ArrayLike, y: ArrayLike, subsets: Subsets) -> tuple[Any, Any, float]:
    """Slope, standard error and degrees of freedom, once each class has its own effect.

    ``y`` is ``[subset]``, or ``[subset, study]`` for a slope and an error a study.
    """
    present = (subsets[:, :, None] == np.unique(subsets)).any(axis=1).astype(np.float64)
    both = np.column_stack([x, y]).astype(np.float64)
    effects, _, rank, _ = np.linalg.lstsq(present, both)
    left = both - present @ effects
    x_left, y_left = left[:, 0], left[:, 1:].reshape(np.shape(y))
    freedom = len(both) - rank - 1
    if freedom < 1 or not _varies(x_left):
        return _NAN, _NAN, _NAN
    slope = x_left @ y_left / (x_left @ x_left)
    scatter = np.sum((y_left - np.multiply.outer(x_left, slope)) ** 2, axis=0) / freedom
    return slope, np.sqrt(scatter / (x_left @ x_left)), float(freedom)


def three_tests(x: ArrayLike, y: Array, subsets: Subsets, permuted: Array) -> dict[str, Array]:
    """Each test's two-sided p-values for the studies ``y[subset, study]``, negative if it falls.

    ``plain`` is the paper's test, ``dealt`` is `permutation_test`, and ``by_class`` tests
    `adjusted_slope`. What is undefined is NaN.
    """

    def unit(columns: Array) -> Array:
        centred = columns - columns.mean(axis=0)
        lengths = np.linalg.norm(centred, axis=0)
        return centred / np.where(lengths > 1e-9, lengths, _NAN)

    def signed(t: Array, freedom: float) -> Array:
        return np.copysign(2 * stats.t.sf(np.abs(t), freedom), t)

    x, freedom = np.asarray(x, dtype=np.float64), len(y) - 2 if len(y) > 2 else _NAN
    r, chance = (unit(x) @ unit(y)).clip(-1, 1), unit(permuted.T).T @ unit(y)
    as_large = np.sum(np.abs(chance) >= np.abs(r) - 1e-6, axis=0)
    slope, error, left = adjusted_slope(x, y, subsets)
    with np.errstate(divide="ignore", invalid="ignore"):
        plain = signed(r * np.sqrt(freedom / (1 - r**2)), freedom)
        by_class = signed(np.divide(slope, error), left)
    dealt = np.copysign((1 + as_large) / (1 + len(chance)), r)
    found = {"plain": plain, "dealt": dealt, "by_class": by_class}
    return {name: np.where(np.isnan(plain), _NAN, p) for name, p in found.items()}
