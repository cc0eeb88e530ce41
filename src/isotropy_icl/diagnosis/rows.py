"""The reader's rows: checked, grouped into classes, split in two, and preprocessed."""

import reprlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.covariance import ledoit_wolf_shrinkage

from isotropy_icl import _checks
from isotropy_icl._checks import Array, Indices
from isotropy_icl.errors import InputError, unknown_name

Rows = NDArray[np.floating]
Members = dict[Any, list[int]]  # each label's distinct rows
PREPROCESSING = ("raw", "centred", "whitened")


class TooFewRows(InputError):
    """A class cannot fill the episodes."""


def as_classes(x: Any, y: Any) -> tuple[Rows, Members]:
    """``[row, dim]``, in float32 where that loses nothing, and the rows of each label."""
    array = _checks.real_array("x", x)
    if array.ndim != 2 or not array.size:
        raise InputError(f"x must be numbers of shape [row, dim], not of shape {array.shape}.")
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else float, copy=False)
    if not -1e30 < array.min() <= array.max() < 1e30:
        _checks.refuse_entries("x", array, ~(abs(array) < 1e30), "finite, and below 1e30 in size")
    labels = np.asarray(_checks.without_tensors(y), dtype=object)
    if labels.shape not in [(len(array),), (len(array), 1)]:
        raise InputError(f"y has shape {labels.shape}, but needs a label a row: {len(array):,}.")
    members: dict[Any, dict[int, int]] = {}
    for row, each in enumerate(labels.ravel()):
        label = each.item() if getattr(each, "size", 0) == 1 else each
        if not isinstance(label, Hashable) or pd.isna(label):
            raise InputError(f"Row {row} has no label: y holds {reprlib.repr(label)} there.")
        # The hash only finds copies, and orders nothing. Adding 0 turns -0 into 0.
        members.setdefault(label, {}).setdefault(hash((array[row] + 0).tobytes()), row)
    return array, {label: list(rows.values()) for label, rows in members.items()}


def split_classes(
    members: Members, counts: Any, query_class: Any, rng: np.random.Generator
) -> tuple[Indices, dict[Any, list[Indices]]]:
    """The counts, and for each class that they use, its rows for the fit and for the episodes."""
    named = isinstance(counts, Mapping)
    sizes = _checks.as_counts(list(counts.values()) if named else counts)
    if named:
        members = {label: members[label] for label in [_label(name, members) for name in counts]}
    if not 2 <= len(sizes) <= len(members):
        raise InputError(
            f"counts must be for at least 2 classes, and is for {len(sizes)}. The data have "
            f"{len(members)}: {reprlib.repr(list(members))}."
        )
    asked = np.isin(range(len(sizes)), _checks.as_query_classes(query_class, len(sizes)))
    needs, halves = np.maximum(sizes + asked, 1), {}
    for at, (label, rows) in enumerate(members.items()):
        needed = needs[at] if named else needs.max()
        if len(rows) < needed + 2:
            raise TooFewRows(
                f"Class {reprlib.repr(label)} has too few distinct rows: {len(rows)}, where "
                f"{needed + 2} are needed ({needed} for an episode and 2 for the fit). Lower "
                "the counts, add rows, or name the classes to use, as in a=12,b=4."
            )
        # The interval can judge an example's effect only if some episodes leave it out.
        fitted = max(2, min(len(rows) // 2, len(rows) - needed - 1))
        halves[label] = np.split(rng.permutation(rows), [fitted])
    return sizes, halves


def _label(name: Any, members: Members) -> Any:
    """The label that a name stands for. On the command line, a number arrives as text."""
    spelt = {str(label): label for label in members}
    for label in (name, spelt.get(str(name)), spelt.get(f"{name}.0")):
        if label in members:
            return label
    raise unknown_name("class", name, spelt)


def preprocessed(x: Rows, rows: Indices, others: Indices, how: str) -> Rows:
    """``x[rows]``, with a mean and covariance from ``x[others]``, as a new query would get them."""
    if how not in (*PREPROCESSING, "centered"):
        raise unknown_name("preprocess", how, PREPROCESSING)
    new = x[rows]
    if how == "raw":
        return new
    mean = x[others].mean(axis=0, dtype=np.float64).astype(x.dtype)
    new -= mean
    if how != "whitened" or not (seen := np.subtract(x[others], mean, dtype=np.float64)).any():
        return new
    squares, axes = principal_axes(seen)
    # Ledoit and Wolf's shrinkage keeps the directions that `others` missed from being blown up.
    weight = max(ledoit_wolf_shrinkage(seen, assume_centered=True), 1e-9)
    floor = weight * squares.sum() / seen.size
    scales = ((1 - weight) * squares / len(seen) + floor) ** -0.5
    stretch = axes.T * (scales - floor**-0.5)
    return (np.linalg.multi_dot([new, stretch, axes]) + new * floor**-0.5).astype(x.dtype)


def principal_axes(rows: Array) -> tuple[Array, Array]:
    """The positive squared singular values, and their axes as ``[axis, dim]``."""
    wide = len(rows) < rows.shape[1]
    squares, vectors = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    kept = squares > 1e-14 * len(squares) * squares[-1]
    squares, axes = squares[kept], vectors.T[kept]
    return squares, axes @ rows / np.sqrt(squares)[:, None] if wide else axes
