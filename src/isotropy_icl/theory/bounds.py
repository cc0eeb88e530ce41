"""Theorems 5 and 6, and their assumptions.

The paper leaves every constant unnamed, so none has a default here.
"""

from typing import NamedTuple

import numpy as np

from isotropy_icl._checks import (
    Array,
    Numbers,
    as_dim,
    as_spectrum,
    finite_array,
    real_number,
    refuse_entries,
    whole_number,
)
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
    own, rival = _whole("query_count", query_count, 0), _whole("rival_count", rival_count, 0)
    return own / np.maximum(np.hypot(own, rival), 1)


def xi(dim: Numbers, n_tasks: Numbers, n_classes: int, delta: float, *, constant: float) -> Array:
    r"""The penalty :math:`\xi`: ``constant`` times :math:`\max(d/B, \log^2(B^2K^2/\delta))`.

    >>> float(xi(dim=4000, n_tasks=2, n_classes=3, delta=0.1, constant=1))
    2000.0
    """
    dims, tasks = _whole("dim", dim, 1), _whole("n_tasks", n_tasks, 1)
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
    return _bound(spectrum, 1.0, np.sqrt(_whole("count", count, 1)), dim, xi, c, c_prime)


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
    own, rival = _whole("query_count", query_count, 0), _whole("rival_count", rival_count, 0)
    return _bound(
        spectrum, imbalance, own / np.sqrt(np.maximum(own + rival, 1)), dim, xi, c, c_prime
    )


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
    values = as_spectrum(spectrum)
    n_classes = len(values)
    dim = as_dim(dim, n_classes)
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
    values = as_spectrum(spectrum)
    n_classes = len(values)
    dims, penalty = _whole("dim", dim, n_classes), finite_array("xi", xi)
    refuse_entries("xi", penalty, penalty <= 0, "positive")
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


def _whole(name: str, value: Numbers, low: int) -> Array:
    array = finite_array(name, value)
    refuse_entries(name, array, (array < low) | (array % 1 != 0), f"whole and at least {low}")
    return array
