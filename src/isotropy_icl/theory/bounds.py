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
    """One assumption, checked for a given constant.

    :func:`check_assumptions` returns one for each assumption.

    >>> import isotropy_icl as icl
    >>> icl.check_assumptions([6] * 4, 9, 100, delta=0.1, c_s=1, c_sigma=5, c_log=1)[3]
    AssumptionCheck(holds=False, largest_constant=4.0)
    """

    holds: bool
    """Whether it holds with the constant that was given."""
    largest_constant: float
    """The largest constant for which it would hold; 0 if there is none."""


def psi(query_count: Numbers, rival_count: Numbers) -> Array:
    r"""Theorem 6's imbalance factor :math:`\psi = S_{k^*} / \sqrt{S_k^2 + S_{k^*}^2}`.

    :param query_count: the examples of the query's class, :math:`S_{k^*}`.
    :param rival_count: the examples of the rival class, :math:`S_k`. The two counts broadcast.
    :returns: a number from 0, for a query's class with no examples, to 1, for a rival with none.

    >>> import isotropy_icl as icl
    >>> icl.psi(3, [0, 4])
    array([1. , 0.6])
    """
    own = whole_array("query_count", query_count, 0)
    rival = whole_array("rival_count", rival_count, 0)
    return own / np.maximum(np.hypot(own, rival), 1)


def xi(dim: Numbers, n_tasks: Numbers, n_classes: int, delta: float, *, constant: float) -> Array:
    r"""The factor :math:`\xi` in Theorems 5 and 6: the price of training on few tasks.

    :param dim: the input dimension d.
    :param n_tasks: the number of training tasks B. It broadcasts with ``dim``.
    :param n_classes: the number of classes K.
    :param delta: the theorems' δ, between 0 and 1/6. They may fail with chance 6δ.
    :param constant: the constant that the paper leaves unnamed.
    :returns: ``constant`` times :math:`\max(d/B, \log^2(B^2K^2/\delta))`.

    >>> import isotropy_icl as icl
    >>> float(icl.xi(dim=4000, n_tasks=2, n_classes=3, delta=0.1, constant=1))
    2000.0
    """
    dims = whole_array("dim", dim, 1)
    tasks = whole_array("n_tasks", n_tasks, 1)
    n_classes = whole_number("n_classes", n_classes, 2)
    constant = real_number("constant", constant, above=True)
    squared_log = _squared_log(tasks, n_classes, delta)
    return constant * np.maximum(dims / tasks, squared_log)


def theorem5_bound(
    spectrum: Numbers, count: Numbers, dim: Numbers, xi: Numbers, *, c: float, c_prime: float
) -> Array:
    r"""Theorem 5's bound on the pairwise error, with ``count`` examples in every class.

    .. math::
        C' e^{-c \min\left(\frac{d\,r}{\xi^2 K}, \frac{\sqrt d}{\xi}, r\right) \frac{r}{K}}
        + 6 e^{-c \min\left(\frac{\lambda_1 r}{\xi K}, \frac{\sqrt S F}{\sqrt d\,\xi K}\right)}

    Here :math:`r` is the stable rank, and :math:`F` the sum of the squared singular values.

    :param spectrum: the K singular values of the test tasks.
    :param count: the examples in each class, S. It broadcasts with ``dim`` and ``xi``.
    :param dim: the input dimension d, at least K.
    :param xi: the price of training on few tasks, such as :func:`xi` gives.
    :param c: the constant in the exponents, which the paper leaves unnamed.
    :param c_prime: the constant C′ before the first term, likewise unnamed.
    :returns: the bound. It is not clipped, and says nothing where it exceeds 1.

    >>> import isotropy_icl as icl
    >>> icl.theorem5_bound([8] * 4, count=[1, 100], dim=4096, xi=1, c=1, c_prime=1).round(3)
    array([2.226, 0.02 ])
    """
    root_count = np.sqrt(whole_array("count", count, 1))
    return _bound(spectrum, 1.0, root_count, dim, xi, c, c_prime)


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

    :param spectrum: the K singular values of the test tasks.
    :param query_count: the examples of the query's class.
    :param rival_count: the examples of the rival class. Both broadcast with ``dim`` and ``xi``.
    :param dim: the input dimension d, at least K.
    :param xi: the price of training on few tasks, such as :func:`xi` gives.
    :param c: the constant in the exponents, which the paper leaves unnamed.
    :param c_prime: the constant C′ before the first term, likewise unnamed.
    :returns: the bound. It is not clipped, and says nothing where it exceeds 1.

    >>> import isotropy_icl as icl
    >>> icl.theorem6_bound([8] * 4, 9, rival_count=[1, 81], dim=64, xi=1, c=1, c_prime=1).round(3)
    array([0.021, 3.433])
    """
    imbalance = psi(query_count, rival_count)
    own = whole_array("query_count", query_count, 0)
    rival = whole_array("rival_count", rival_count, 0)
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
    r"""Whether a training set meets the paper's Assumptions 2, 3 and 4.

    They are :math:`\operatorname{sr}(\Sigma) \ge c_s K`, :math:`\sigma_1^2 \ge c_\sigma d`, and
    :math:`d \ge K \ge \max(3, C \log^2(B^2K^2/\delta))`.

    :param spectrum: the K singular values of the training tasks.
    :param dim: the input dimension d, at least K.
    :param n_tasks: the number of training tasks B.
    :param delta: the theorems' δ, between 0 and 1/6. They may fail with chance 6δ.
    :param c_s: the constant in Assumption 2, which the paper leaves unnamed.
    :param c_sigma: the constant in Assumption 3.
    :param c_log: the constant C in Assumption 4.
    :returns: for each assumption's number, whether it holds, and the largest constant for which
        it would.

    >>> import isotropy_icl as icl
    >>> checks = icl.check_assumptions([6] * 4, 9, 100, delta=0.1, c_s=1, c_sigma=1, c_log=1)
    >>> checks[3], checks[4].holds
    (AssumptionCheck(holds=True, largest_constant=4.0), False)
    """
    values = _checks.as_spectrum(spectrum)
    n_classes = len(values)
    dim = _checks.as_dim(dim, n_classes)
    squared_log = _squared_log(whole_number("n_tasks", n_tasks), n_classes, delta)
    largest_c_log = float(n_classes / squared_log) if n_classes >= 3 else 0.0
    return {
        2: _check_constant("c_s", c_s, stable_rank(values) / n_classes),
        3: _check_constant("c_sigma", c_sigma, values.max() ** 2 / dim),
        4: _check_constant("c_log", c_log, largest_c_log),
    }


def _check_constant(name: str, given: float, largest: float) -> AssumptionCheck:
    constant = real_number(name, given, above=True)
    # The slack forgives rounding, as when a stable rank of 6 is computed as 5.999….
    holds = constant <= largest * (1 + 1e-12)
    return AssumptionCheck(bool(holds), float(largest))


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
    dims = whole_array("dim", dim, n_classes)
    penalty = _checks.finite_array("xi", xi)
    _checks.refuse_entries("xi", penalty, penalty <= 0, "positive")
    c = real_number("c", c, above=True)
    c_prime = real_number("c_prime", c_prime, above=True)

    rank = imbalance * stable_rank(values)
    alignment = np.sqrt(dims) / penalty
    from_weight = np.minimum(alignment**2 * rank / n_classes, alignment)
    centres = np.minimum(from_weight, rank) * rank / n_classes

    query_noise = values.max() * rank
    example_noise = root_count * np.sum(values**2) / np.sqrt(dims)
    noise = np.minimum(query_noise, example_noise) / (penalty * n_classes)
    return c_prime * np.exp(-c * centres) + 6 * np.exp(-c * noise)


def _squared_log(n_tasks: Array | int, n_classes: int, delta: float) -> Array:
    if real_number("delta", delta, above=True) >= 1 / 6:
        raise InputError(f"delta must lie between 0 and 1/6, not {delta!r}.")
    return np.log((n_tasks * float(n_classes)) ** 2 / delta) ** 2


class MarginMoments(NamedTuple):
    """The first two moments of the margin.

    :func:`margin_moments` returns them.

    >>> import isotropy_icl as icl
    >>> icl.margin_moments([4, 4], counts=[1, 1], dim=8)
    MarginMoments(mean=8.0, variance=20.0)
    """

    mean: float
    """The margin's expectation."""
    variance: float
    """The margin's variance."""

    @property
    def error_bound(self) -> float:
        """Cantelli's bound on the pairwise error: variance / (variance + mean²).

        It has no unknown constant. It is 1 when the mean is not positive.
        """
        if self.mean <= 0:
            return 1.0
        return self.variance / (self.variance + self.mean**2)


def _bilinear_variance(matrix: Array, norms_squared: float, overlap_squared: float) -> float:
    """Variance of v₁ᵀVᵀAVv₂ for Haar V, given |v₁|²|v₂|² and ⟨v₁, v₂⟩²."""
    d = len(matrix)
    isotropic = np.trace(matrix) / d * np.eye(d)
    symmetric = (matrix + matrix.T) / 2 - isotropic
    skew = (matrix - matrix.T) / 2

    symmetric_gain = (d * norms_squared + (d - 2) * overlap_squared) / (d + 2)
    skew_gain = norms_squared - overlap_squared
    total = np.sum(symmetric**2) * symmetric_gain + np.sum(skew**2) * skew_gain
    return float(total) / (d * (d - 1))


def margin_moments(
    spectrum: Numbers,
    counts: Numbers,
    dim: int,
    query_class: int = 0,
    rival_class: int = 1,
    weight: Numbers | None = None,
) -> MarginMoments:
    r"""The exact mean and variance of the margin by which the right class leads a rival.

    The margin is :math:`T = (\hat\mu_{k^*} - \hat\mu_k)^\top W x`, on tasks from Definition 1.
    The rival class :math:`k` outscores the query's class :math:`k^*` when :math:`T < 0`. The
    mean is :math:`\frac{\operatorname{Tr} W}{d} \frac{S_{k^*}}{M} \frac{\|\Lambda\|_F^2}{K}`,
    where :math:`M` is the number of examples in the prompt.

    :param spectrum: the K singular values of the matrix of class centres.
    :param counts: how many examples of each class the prompt holds.
    :param dim: the input dimension d, at least K.
    :param query_class: the query's class, counted from 0.
    :param rival_class: the rival class.
    :param weight: the d × d matrix W; ``None`` is the identity.
    :returns: the ``mean`` and ``variance``, and an ``error_bound`` that follows from them.

    >>> import isotropy_icl as icl
    >>> moments = icl.margin_moments([4, 4], counts=[1, 1], dim=8)
    >>> moments.mean, moments.variance, round(moments.error_bound, 3)
    (8.0, 20.0, 0.238)
    """
    values, sizes, dim = _checks.as_problem(spectrum, counts, dim)
    n_classes = len(values)
    query_class = whole_number("query_class", query_class, 0, n_classes - 1)
    rival_class = whole_number("rival_class", rival_class, 0, n_classes - 1)
    if rival_class == query_class:
        raise InputError(f"rival_class must differ from query_class, but both are {query_class}.")

    own = float(sizes[query_class])
    rival = float(sizes[rival_class])
    count_sum = own + rival
    count_squares = own**2 + rival**2

    squares = values**2
    signal = squares.mean()  # a centre's expected squared length
    unevenness = squares.var() / ((n_classes - 1) * (n_classes + 2))
    from_geometry = unevenness * (n_classes * rival**2 + 2 * (n_classes - 1) * own**2)

    diagonal = 1.0
    weight_energy = float(dim)
    from_rotation = 0.0
    if weight is not None:
        matrix = _checks.as_weight(weight, dim)
        diagonal = np.trace(matrix) / dim
        weight_energy = np.sum(matrix**2)
        # The means over U for the two vectors on either side of W, without noise.
        uneven_lengths = 2 * unevenness * (n_classes * own**2 - count_squares)
        norms_squared = count_squares * signal**2 + uneven_lengths
        overlap_squared = own**2 * signal**2 + from_geometry
        from_rotation = _bilinear_variance(matrix, norms_squared, overlap_squared)

    from_one_noise = (count_squares + count_sum) * signal / dim
    from_noise = weight_energy * (from_one_noise + count_sum)
    variance = diagonal**2 * from_geometry + from_rotation + from_noise
    mean = diagonal * own * signal
    prompt_length = float(sizes.sum())
    return MarginMoments(float(mean / prompt_length), float(variance / prompt_length**2))
