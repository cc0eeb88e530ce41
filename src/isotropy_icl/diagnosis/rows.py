"""The reader's rows: checked, grouped into classes, split in two, and preprocessed."""

import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.covariance import ledoit_wolf_shrinkage

from isotropy_icl._checks import Array, as_counts, as_query_classes, finite_array, refuse_entries
from isotropy_icl._devices import require_memory
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.tasks.episodes import Indices

Rows = NDArray[np.floating]
PREPROCESSING = ("raw", "centred", "whitened")


class TooFewRows(InputError):
    """A class cannot fill the episodes."""


def as_embeddings(x: Any) -> Rows:
    """``[row, dim]``, in float32 where that loses nothing. A NumPy array is not copied."""
    if isinstance(x, torch.Tensor):
        x = x.detach().to("cpu", torch.promote_types(x.dtype, torch.float32)).to_dense().numpy()
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        listed = x if isinstance(x, list | tuple) else array.tolist() if array.ndim else []
        rows = [finite_array(f"x[{at}]", row) for at, row in enumerate(listed)]
        for at, row in enumerate(rows):
            if row.shape != rows[0].shape:
                raise InputError(
                    f"Row {at} of x has {row.size} numbers, but row 0 has {rows[0].size}."
                )
        array = np.array(rows)
    if array.ndim != 2 or not array.size:
        raise InputError(f"x must be numbers of shape [row, dim], not {reprlib.repr(x)}.")
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else float, copy=False)
    if not -1e30 < array.min() <= array.max() < 1e30:
        refuse_entries("x", array, ~(abs(array) < 1e30), "finite, and below 1e30 in size")
    return array


def class_members(y: Any, contents: Sequence[Hashable]) -> dict[Any, list[int]]:
    """Each label's rows, in order of appearance. Rows with equal ``contents`` count once."""
    members: dict[Any, dict[Hashable, int]] = {}
    try:
        labels = np.asarray(y.tolist() if isinstance(y, torch.Tensor) else y, dtype=object)
        for row, (each, content) in enumerate(zip(labels.ravel(), contents, strict=False)):
            label = each.item() if hasattr(each, "item") else each
            members.setdefault(None if pd.isna(label) else label, {}).setdefault(content, row)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"y must be numbers or text, not {reprlib.repr(y)}.") from error
    if labels.shape not in [(len(contents),), (len(contents), 1)]:
        raise InputError(
            f"y must have one label for each of the {len(contents):,} rows of x, "
            f"but its shape is {labels.shape}."
        )
    if None in members:
        raise InputError(f"Row {min(members[None].values())} has no label.")
    return {label: list(rows.values()) for label, rows in members.items()}


def split_classes(
    members: dict[Any, list[int]], counts: Any, query_class: Any, rng: np.random.Generator
) -> tuple[Indices, dict[Any, list[Indices]]]:
    """The counts, and for each class that they use, its rows for the fit and for the episodes."""
    named = isinstance(counts, Mapping)
    sizes = as_counts(list(counts.values()) if named else counts)
    if named:
        members = {label: members[label] for label in [_label(name, members) for name in counts]}
    if len(sizes) < 2:
        raise InputError(f"counts must be for at least 2 classes, not {sizes.tolist()}.")
    if len(members) < len(sizes):
        raise InputError(
            f"counts is for {len(sizes)} classes, but the data have only {len(members)}: "
            f"{reprlib.repr(list(members))}."
        )
    asked = np.isin(range(len(sizes)), as_query_classes(query_class, len(sizes)))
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


def _label(name: Any, members: dict[Any, list[int]]) -> Any:
    """The label that a name stands for. On the command line, a number arrives as text."""
    spelt = {str(label): label for label in members}
    for label in (name, spelt.get(str(name)), spelt.get(f"{name}.0")):
        if label in members:
            return label
    raise unknown_name("class", name, spelt)


def preprocessed(x: Rows, rows: Indices, others: Indices, how: str) -> Rows:
    """``x[rows]``, with a mean and covariance from ``x[others]``, as a new query would get them."""
    if not isinstance(how, str) or how not in (*PREPROCESSING, "centered"):
        raise unknown_name("preprocess", how, PREPROCESSING)
    require_memory(3 * x.nbytes, f"Preprocessing x, of shape {x.shape},")
    if how == "raw":
        return x[rows]
    mean = x[others].mean(axis=0, dtype=np.float64).astype(x.dtype)
    new = x[rows] - mean
    if how != "whitened" or not (seen := np.subtract(x[others], mean, dtype=np.float64)).any():
        return new
    squares, axes = principal_axes(seen)
    # Ledoit and Wolf's shrinkage keeps the directions that `others` missed from being blown up.
    weight = max(ledoit_wolf_shrinkage(seen, assume_centered=True), 1e-9)
    floor = weight * squares.sum() / seen.size
    scales = ((1 - weight) * squares / len(seen) + floor) ** -0.5
    stretch = axes.T * (scales - floor**-0.5)
    return (new @ stretch @ axes + new * floor**-0.5).astype(x.dtype)


def principal_axes(rows: Array) -> tuple[Array, Array]:
    """The positive squared singular values, and their axes as ``[axis, dim]``."""
    wide = len(rows) < rows.shape[1]
    squares, vectors = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    kept = squares > 1e-14 * len(squares) * squares[-1]
    squares, axes = squares[kept], vectors.T[kept]
    return squares, axes @ rows / np.sqrt(squares)[:, None] if wide else axes
