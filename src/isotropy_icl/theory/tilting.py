"""Tasks drawn from a tilted law in which errors are common, each with its likelihood ratio.

In the basis of V's columns, the right class leads by Lᵀ(VᵀWV)R. Here R is the query, L is the
difference of the two signal vectors, and V is independent of both. So the lead depends on two
independent things: the Gram matrix of L and R (`Pair`), and how W turns a random unit vector
(`Turn`). Each is drawn from the Gaussian law that has given mean statistics and is nearest to
the true one, with unit vectors made by normalising.
"""

import numpy as np
from numpy.random import Generator

from isotropy_icl._checks import Array

_ENTRIES = ((0, 0), (0, 1), (1, 1))
# The noise in more coordinates than this acts as one Gaussian, so fewer and larger ones will do.
_LARGEST_TAIL = 10**9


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
