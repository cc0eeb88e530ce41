"""Centring, whitening, and the principal axes that whitening and the noise model share."""

from collections.abc import Iterable, Iterator

import numpy as np

from isotropy_icl._checks import Array
from isotropy_icl._devices import require_memory
from isotropy_icl.diagnosis.inputs import Rows
from isotropy_icl.errors import unknown_name
from isotropy_icl.tasks.batch import BLOCK_NUMBERS

PREPROCESSING = ("raw", "centred", "whitened")


def blocks(length: int, numbers_each: int, size: int = BLOCK_NUMBERS) -> Iterator[slice]:
    step = max(1, size // numbers_each)
    return (slice(start, start + step) for start in range(0, length, step))


def preprocessed(x: Rows, how: str) -> Rows:
    """A new array. No label is used, so a practitioner could do the same before seeing any."""
    if not isinstance(how, str) or how not in (*PREPROCESSING, "centered"):
        raise unknown_name("preprocess", how, PREPROCESSING)
    require_memory(x.nbytes, f"A copy of x, of shape {x.shape},")
    x = np.array(x, order="C")
    if how != "raw":
        x -= x.mean(axis=0, dtype=np.float64)
    if how == "whitened" and x.any():
        _whiten(x)
    return x


def _whiten(x: Rows) -> None:
    """In place, with Ledoit and Wolf's shrinkage, so that unseen directions are not blown up."""
    n_rows, dim = x.shape
    parts = list(blocks(n_rows, dim))
    squares, axes = principal_axes((x[part].astype(np.float64) for part in parts), n_rows, dim)
    variances = squares / n_rows
    fourth = np.square(np.einsum("ij,ij->i", x, x, dtype=np.float64)).mean()
    average, second = variances.sum() / dim, variances @ variances
    scatter, unevenness = (fourth - second) / n_rows, second - dim * average**2
    weight = scatter / unevenness if scatter < unevenness else 1.0
    scaled = axes.T / np.sqrt((1 - weight) * variances + weight * average)
    for part in parts:
        x[part] = x[part] @ scaled @ axes


def principal_axes(parts: Iterable[Array], n_rows: int, dim: int) -> tuple[Array, Array]:
    """The positive squared singular values of stacked rows, and their axes as ``[axis, dim]``."""
    require_memory(40 * min(n_rows, dim) * dim, f"The covariance of {n_rows:,} rows in dim={dim}")
    if n_rows < dim:
        rows = np.concatenate(list(parts))
        squares, vectors = np.linalg.eigh(rows @ rows.T)
    else:
        squares, vectors = np.linalg.eigh(sum(part.T @ part for part in parts))
    kept = squares > 1e-12 * squares[-1]
    squares, axes = squares[kept], vectors.T[kept]
    return squares, axes @ rows / np.sqrt(squares)[:, None] if n_rows < dim else axes
