"""Bounds on the pairwise error: Theorems 5 and 6, their assumptions, and Cantelli's bound.

The paper leaves every constant unnamed, so none has a default here.
"""

from typing import NamedTuple

import numpy as np

from isotropy_icl import _checks
from isotropy_icl._checks import Array, Numbers, real_number, whole_array, whole_number
from isotropy_icl.errors import InputError
from isotropy_icl.tasks.spectra import stable_rank


class AssumptionCheck(NamedTuple):
    """One assumption, checked for a given constant."""

    holds: bool
    """Whether it holds with the constant that was given."""
    largest_constant: float
    """The largest constant for which it would hold; 0 if there is none."""


def psi(query_count: Numbers, rival_count: Numbers) -> Array:
    r"""Theorem 6's imbalance factor :math:`\psi = S_{k^*} / \sqrt{S_k^2 + S_{k^*}^2}`.

    It is 0 when the query's class has no examples.

    >>> psi(3, [0, 4])
    array([1. , 0.6])
    """
    own = whole_array("query_count", query_count, 0)
    return own / np.maximum(np.hypot(own, whole_array("rival_count", rival_count, 0)), 1)


def xi(dim: Numbers, n_tasks: Numbers, n_classes: int, delta: float, *, constant: float) -> Array:
    r"""The penalty :math:`\xi`: ``constant`` times :math:`\max(d/B, \log^2(B^2K^2/\delta))`.

    >>> float(xi(dim=4000, n_tasks=2, n_classes=3, delta=0.1, constant=1))
    2000.0
    """
    dims, tasks = whole_array("dim", dim, 1), whole_array("n_tasks", n_tasks, 1)
    squared_log = _squared_log(tasks, whole_number("n_classes", n_classes, 2), delta)
    return real_number("constant", constant, above=True) * np.maximum(dims / tasks, squared_log)


def theorem5_bound(
    spectrum: Numbers, count: Numbers, dim: Numbers, xi: Numbers, *, c: float, c_prime: float
) -> Array:
    r"""Theorem 5's bound on the pairwise error, with ``count`` examples in every class.

    .. math::
        C' e^{-c \min\left(\frac{d\,r}{\xi^2 K}, \frac{\sqrt d}{\xi}, r\right) \frac{r}{K}}
        + 6 e^{-c \min\left(\frac{\lambda_1 r}{\xi K}, \frac{\sqrt S F}{\sqrt d\,\xi K}\right)}

    Here :math:`r` is the stable rank and :math:`F = \|\Lambda\|_F^2`. ``count``, ``dim`` and ``xi``
    broadcast. The value is not clipped, and says nothing where it exceeds 1.

    >>> theorem5_bound([8] * 4, count=[1, 100], dim=4096, xi=1, c=1, c_prime=1).round(3)
    array([2.226, 0.02 ])
    """
    return _bound(spectrum, 1.0, np.sqrt(whole_array("count", count, 1)), dim, xi, c, c_prime)


def theorem6_bound(
    spectrum: Numbers,
    query_count: Numbers,
    rival_count: Numbers,
    dim: Numbers,
    xi: Numbers,
    *,
    c: float,
    c_prime: float,
) -> Array:
    r"""Theorem 6's bound on the pairwise error, for any counts.

    It is :func:`theorem5_bound` with :math:`\psi r` for :math:`r` and
    :math:`S_{k^*}/\sqrt{S_k + S_{k^*}}` for :math:`\sqrt S`. The last denominator is
    :math:`\sqrt d\,\xi K`, as in the proof (appendix I); the statement has it all under the root.

    >>> theorem6_bound([8] * 4, 9, rival_count=[1, 81], dim=64, xi=1, c=1, c_prime=1).round(3)
    array([0.021, 3.433])
    """
    imbalance = psi(query_count, rival_count)
    own, rival = (_checks.finite_array("count", each) for each in (query_count, rival_count))
    root_count = own / np.sqrt(np.maximum(own + rival, 1))
    return _bound(spectrum, imbalance, root_count, dim, xi, c, c_prime)


def check_assumptions(
    spectrum: Numbers,
    dim: int,
    n_tasks: int,
    delta: float,
    *,
    c_s: float,
    c_sigma: float,
    c_log: float,
) -> dict[int, AssumptionCheck]:
    r"""Assumptions 2 to 4 on a training spectrum, keyed by the paper's numbers.

    They are :math:`\operatorname{sr}(\Sigma) \ge c_s K`, :math:`\sigma_1^2 \ge c_\sigma d`, and
    :math:`d \ge K \ge \max(3, C \log^2(B^2K^2/\delta))`, whose :math:`C` is ``c_log``.

    >>> checks = check_assumptions([6] * 4, 9, 100, delta=0.1, c_s=1, c_sigma=1, c_log=1)
    >>> checks[3], checks[4].holds
    (AssumptionCheck(holds=True, largest_constant=4.0), False)
    """
    values = _checks.as_spectrum(spectrum)
    n_classes = len(values)
    dim = _checks.as_dim(dim, n_classes)
    squared_log = _squared_log(whole_number("n_tasks", n_tasks), n_classes, delta)
    limits = {
        2: ("c_s", c_s, stable_rank(values) / n_classes),
        3: ("c_sigma", c_sigma, values.max() ** 2 / dim),
        4: ("c_log", c_log, n_classes / squared_log if n_classes >= 3 else 0.0),
    }
    # The slack forgives rounding, as when a stable rank of 6 is computed as 5.999….
    return {
        number: AssumptionCheck(
            bool(real_number(name, given, above=True) <= largest * (1 + 1e-12)), float(largest)
        )
        for number, (name, given, largest) in limits.items()
    }


def _bound(
    spectrum: Numbers,
    imbalance: Array | float,
    root_count: Array,
    dim: Numbers,
    xi: Numbers,
    c: float,
    c_prime: float,
) -> Array:
    values = _checks.as_spectrum(spectrum)
    n_classes = len(values)
    dims, penalty = whole_array("dim", dim, n_classes), _checks.finite_array("xi", xi)
    _checks.refuse_entries("xi", penalty, penalty <= 0, "positive")
    c, c_prime = real_number("c", c, above=True), real_number("c_prime", c_prime, above=True)

    rank = imbalance * stable_rank(values)
    alignment = np.sqrt(dims) / penalty
    geometry = np.minimum(np.minimum(alignment**2 * rank / n_classes, alignment), rank) * rank
    noise = (
        np.minimum(values.max() * rank, root_count * np.sum(values**2) / np.sqrt(dims)) / penalty
    )
    return c_prime * np.exp(-c * geometry / n_classes) + 6 * np.exp(-c * noise / n_classes)


def _squared_log(n_tasks: Array | int, n_classes: int, delta: float) -> Array:
    if real_number("delta", delta, above=True) >= 1 / 6:
        raise InputError(f"delta must lie between 0 and 1/6, not {delta!r}.")
    return np.log((n_tasks * float(n_classes)) ** 2 / delta) ** 2


class MarginMoments(NamedTuple):
    """The first two moments of the margin."""

    mean: float
    """The margin's expectation."""
    variance: float
    """The margin's variance."""

    @property
    def error_bound(self) -> float:
        """Cantelli's bound on the pairwise error: variance / (variance + mean²).

        It has no unknown constant. It is 1 when the mean is not positive.
        """
        return self.variance / (self.variance + self.mean**2) if self.mean > 0 else 1.0


def _bilinear_variance(matrix: Array, norms_squared: float, overlap_squared: float) -> float:
    """Variance of v₁ᵀVᵀAVv₂ for Haar V, given |v₁|²|v₂|² and ⟨v₁, v₂⟩²."""
    d = len(matrix)
    symmetric = np.sum(((matrix + matrix.T) / 2 - np.trace(matrix) / d * np.eye(d)) ** 2)
    skew = np.sum(((matrix - matrix.T) / 2) ** 2)
    from_symmetric = symmetric * (d * norms_squared + (d - 2) * overlap_squared) / (d + 2)
    return float(from_symmetric + skew * (norms_squared - overlap_squared)) / (d * (d - 1))


def margin_moments(
    spectrum: Numbers,
    counts: Numbers,
    dim: int,
    query_class: int = 0,
    rival_class: int = 1,
    weight: Numbers | None = None,
) -> MarginMoments:
    r"""Exact moments of :math:`T = (\hat\mu_{k^*} - \hat\mu_k)^\top W x` under Definition 1.

    The rival class :math:`k` outscores the query's class :math:`k^*` when :math:`T < 0`. The
    mean is :math:`\frac{\operatorname{Tr} W}{d} \frac{S_{k^*}}{M} \frac{\|\Lambda\|_F^2}{K}`.

    >>> moments = margin_moments([4, 4], counts=[1, 1], dim=8)
    >>> moments.mean, moments.variance, round(moments.error_bound, 3)
    (8.0, 20.0, 0.238)
    """
    values, sizes, dim = _checks.as_problem(spectrum, counts, dim)
    squares, n_classes = values**2, len(values)
    query_class = whole_number("query_class", query_class, 0, n_classes - 1)
    rival_class = whole_number("rival_class", rival_class, 0, n_classes - 1)
    if rival_class == query_class:
        raise InputError(f"rival_class must differ from query_class, but both are {query_class}.")

    own, rival, length = float(sizes[query_class]), float(sizes[rival_class]), float(sizes.sum())
    energy = squares.mean()  # a centre's expected squared length
    unevenness = squares.var() / ((n_classes - 1) * (n_classes + 2))
    count_norm, count_sum = own**2 + rival**2, own + rival
    from_geometry = unevenness * (n_classes * rival**2 + 2 * (n_classes - 1) * own**2)

    diagonal, weight_energy, from_rotation = 1.0, float(dim), 0.0
    if weight is not None:
        matrix = _checks.as_weight(weight, dim)
        diagonal, weight_energy = np.trace(matrix) / dim, np.sum(matrix**2)
        from_rotation = _bilinear_variance(
            matrix,
            count_norm * energy**2 + 2 * unevenness * (n_classes * own**2 - count_norm),
            own**2 * energy**2 + from_geometry,
        )
    from_noise = weight_energy * ((count_norm + count_sum) * energy / dim + count_sum)
    variance = diagonal**2 * from_geometry + from_rotation + from_noise
    return MarginMoments(float(diagonal * own * energy / length), float(variance / length**2))
