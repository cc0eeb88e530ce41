"""Checking a data set of embeddings and labels, and splitting it in two."""

import reprlib
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import finite_array, refuse_entries
from isotropy_icl.errors import InputError
from isotropy_icl.tasks.episodes import Indices

Rows = NDArray[np.floating]

# A class's centre and its spread cannot both be estimated from fewer rows.
_FEWEST_FITTED = 2


def as_embeddings(x: Any) -> Rows:
    """``[row, dim]``, in float32 where that loses nothing. A NumPy array is not copied."""
    if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta:
        x = x.detach().to("cpu", torch.promote_types(x.dtype, torch.float32)).numpy()
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        listed = isinstance(x, list | tuple)
        array = _row_by_row(x if listed else array.tolist() if array.ndim else [])
    if array.ndim != 2 or not array.size:
        raise InputError(f"x must be numbers of shape [row, dim], not {reprlib.repr(x)}.")
    array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else float, copy=False)
    if not -1e30 < array.min() <= array.max() < 1e30:
        refuse_entries("x", array, ~(abs(array) < 1e30), "finite, and below 1e30 in size")
    return array


def _row_by_row(x: Any) -> Rows:
    rows = [finite_array(f"x[{index}]", row) for index, row in enumerate(x)]
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise InputError(
                f"Row {index} of x has {row.size} numbers, but row 0 has {rows[0].size}."
            )
    return np.array(rows)


def class_members(y: Any, n_rows: int) -> dict[Any, Indices]:
    """The rows of each label. Classes are in order of appearance, so their names change nothing."""
    try:
        labels = np.asarray(y.tolist() if isinstance(y, torch.Tensor) else y, dtype=object)
        if labels.shape in [(n_rows,), (n_rows, 1)]:
            plain = [each.item() if hasattr(each, "item") else each for each in labels.ravel()]
            codes, names = pd.factorize(pd.Series(plain, dtype=object))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"y must be numbers or text, not {reprlib.repr(y)}.") from error
    if labels.shape not in [(n_rows,), (n_rows, 1)]:
        raise InputError(
            f"y must have one label for each of the {n_rows:,} rows of x, "
            f"but its shape is {labels.shape}."
        )
    if (codes < 0).any():
        raise InputError(f"Row {codes.argmin()} has no label: y is {plain[codes.argmin()]} there.")
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(names, groups, strict=True))


def split_rows(
    members: dict[Any, Indices], counts: Indices, queried: list[int], rng: np.random.Generator
) -> tuple[list[Indices], list[Indices]]:
    """Each class's rows for the fit, and for the episodes. Half each, if episodes need no more."""
    if len(counts) < 2:
        raise InputError(f"counts must be for at least 2 classes, not {counts.tolist()}.")
    if len(members) < len(counts):
        raise InputError(
            f"counts is for {len(counts)} classes, but the data have only {len(members)}: "
            f"{reprlib.repr(list(members))}."
        )
    needed = int(max(counts.max(), counts[queried].max() + 1))
    short = [name for name, rows in members.items() if len(rows) < needed + _FEWEST_FITTED]
    if short:
        others = f" The same goes for {len(short) - 1:,} more." if short[1:] else ""
        raise InputError(
            f"Class {reprlib.repr(short[0])} has too few rows: {len(members[short[0]])}, where "
            f"{needed + _FEWEST_FITTED} are needed ({needed} for an episode and {_FEWEST_FITTED} "
            f"for the prediction).{others} Lower the counts, add rows, or leave the class out."
        )
    shuffled = [rng.permutation(rows) for rows in members.values()]
    halves = [np.split(rows, [min(len(rows) // 2, len(rows) - needed)]) for rows in shuffled]
    return [fit for fit, _ in halves], [held_out for _, held_out in halves]
