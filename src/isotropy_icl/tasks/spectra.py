"""What a task is drawn with: the centres' singular values, and Table 1's label counts."""

import numpy as np

from isotropy_icl._checks import Array, Numbers, finite_array, real_number, whole_number
from isotropy_icl.errors import InputError

# Appendix J.1's training spectra, as squared singular values divided by d = 20.
_TRAINING_SHAPES = {5: [4, 2, 2, 2, 2], 10: [4, 4, 4, 2.25, 2.25, 2.25, 2.25, 1, 1, 1]}

_PATTERNS = {
    5: [[3, 3, 3, 3, 3], [4, 3, 3, 3, 2], [5, 4, 3, 2, 1], [6, 4, 2, 2, 1], [7, 3, 2, 2, 1]],
    10: [
        [3, 3, 3, 3, 3, 3, 3, 3, 3, 3],
        # Our copy of the paper has nine entries. A tenth of 3 restores the length of 30.
        [4, 4, 4, 3, 3, 3, 3, 2, 2, 2],
        [6, 5, 4, 4, 3, 3, 2, 1, 1, 1],
        [8, 5, 4, 3, 3, 2, 2, 1, 1, 1],
        [9, 6, 4, 3, 2, 2, 1, 1, 1, 1],
    ],
}

# Appendix J.1 draws queries from these positions of a pattern: its smallest 3 of 5, or 7 of 10.
MINORITY_CLASSES = {5: (2, 3, 4), 10: (3, 4, 5, 6, 7, 8, 9)}


def stable_rank(spectrum: Numbers) -> float:
    r"""The stable rank :math:`\|A\|_F^2 / \|A\|^2` of a matrix, or of its singular values.

    >>> stable_rank([2, 1, 1])
    1.5
    >>> stable_rank([[3, 0], [0, 3]])
    2.0
    """
    values = finite_array("spectrum", spectrum)
    if values.ndim not in (1, 2) or values.size == 0:
        raise InputError(f"stable_rank takes a spectrum or a matrix, not shape {values.shape}.")
    if values.ndim == 2:
        values = np.linalg.svd(values, compute_uv=False).astype(np.float64)
    if values.min() < 0 or not values.any():
        raise InputError(f"Singular values must be at least 0, and not all 0, but are {values}.")
    return float(np.sum((values / values.max()) ** 2))


def spiked_spectrum(n_classes: int, stable_rank: float, energy: float) -> Array:
    r"""Appendix J.1's test spectrum: one large singular value above equal small ones.

    With :math:`F` the ``energy`` :math:`\|\Lambda\|_F^2` and :math:`r` the stable rank,
    :math:`\lambda_1^2 = F/r` and the other :math:`K-1` values share the rest.

    >>> spiked_spectrum(n_classes=3, stable_rank=1.5, energy=6.0)
    array([2., 1., 1.])
    """
    n_classes = whole_number("n_classes", n_classes, 2)
    rank = real_number("stable_rank", stable_rank)
    if not 1 <= rank <= n_classes:
        raise InputError(f"stable_rank must be from 1 to n_classes = {n_classes}, not {rank!r}.")
    squares = np.full(n_classes, (rank - 1) / (n_classes - 1))
    squares[0] = 1
    return _with_energy(squares, energy)


def flat_spectrum(n_classes: int, rank: int, energy: float) -> Array:
    """``rank`` equal singular values, then zeros. Its stable rank is ``rank``.

    >>> flat_spectrum(n_classes=3, rank=2, energy=8.0)
    array([2., 2., 0.])
    """
    n_classes = whole_number("n_classes", n_classes, 2)
    rank = whole_number("rank", rank, 1, n_classes)
    return _with_energy((np.arange(n_classes) < rank).astype(np.float64), energy)


def power_law_spectrum(n_classes: int, exponent: float, energy: float) -> Array:
    r"""Singular values :math:`\lambda_i \propto i^{-\text{exponent}}`.

    >>> power_law_spectrum(n_classes=3, exponent=1.0, energy=49.0)
    array([6., 3., 2.])
    """
    index = np.arange(1.0, whole_number("n_classes", n_classes, 2) + 1)
    return _with_energy(index ** (-2 * real_number("exponent", exponent)), energy)


def training_spectrum(n_classes: int) -> Array:
    """Appendix J.1's training spectrum for 5 or 10 classes. Its stable rank is 0.6 K.

    >>> round(stable_rank(training_spectrum(10)), 6)
    6.0
    """
    n_classes = whole_number("n_classes", n_classes, 2)
    if n_classes not in _TRAINING_SHAPES:
        raise InputError(f"The paper gives training spectra for 5 and 10 classes, not {n_classes}.")
    return np.sqrt(20.0 * np.array(_TRAINING_SHAPES[n_classes]))


def label_pattern(n_classes: int, pattern: int) -> list[int]:
    """Examples a class in Table 1, from pattern 1 (balanced) to pattern 5 (most imbalanced).

    >>> label_pattern(n_classes=5, pattern=5)
    [7, 3, 2, 2, 1]
    """
    n_classes = whole_number("n_classes", n_classes, 2)
    if n_classes not in _PATTERNS:
        raise InputError(f"Table 1 has patterns for 5 and 10 classes, not {n_classes}.")
    return list(_PATTERNS[n_classes][whole_number("pattern", pattern, 1, 5) - 1])


def _with_energy(squares: Array, energy: float) -> Array:
    return np.sqrt(squares / squares.sum() * real_number("energy", energy, above=True))
