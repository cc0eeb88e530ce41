"""Turning users' arguments into clean arrays, or into an error that names the value."""

import numbers
import reprlib
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from isotropy_icl.errors import InputError

Array = NDArray[np.float64]
Numbers = ArrayLike | torch.Tensor

# Whole numbers beyond this are not exact in float64.
_LARGEST_COUNT = 2**53


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    value = _plain(value)
    within = _is_real(value) and low <= value <= (2**63 - 1 if high is None else high)
    if not within or value != int(value):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {allowed}, not {reprlib.repr(value)}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Text such as "false" would count as true, so only truth values, 0 and 1 are taken."""
    value = _plain(value)
    if not (isinstance(value, int) and value in (0, 1)):
        raise InputError(f"{name} must be True or False, not {reprlib.repr(value)}.")
    return bool(value)


def real_number(name: str, value: Any, low: float = 0.0, *, above: bool = False) -> float:
    value = _plain(value)
    finite = _is_real(value) and abs(value) <= sys.float_info.max
    if not (finite and (value > low if above else value >= low)):
        allowed = f"above {low:g}" if above else f"of at least {low:g}"
        raise InputError(f"{name} must be a finite number {allowed}, not {reprlib.repr(value)}.")
    return float(value)


def finite_array(name: str, value: Numbers) -> Array:
    """A float64 copy of a list, array or tensor."""
    try:
        array = np.asarray(value.detach().cpu().double() if torch.is_tensor(value) else value)
    except ValueError:  # rows of different lengths
        array = np.asarray(None)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must be an array of real numbers, not {reprlib.repr(value)}.")
    array = array.astype(np.float64)
    refuse_entries(name, array, ~np.isfinite(array), "finite")
    return array


def refuse_entries(name: str, array: Array, bad: NDArray[np.bool_], allowed: str) -> None:
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        place = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise InputError(f"{place} is {array[index]:g}, but {name} must be {allowed}.")


def as_spectrum(spectrum: Numbers, name: str = "spectrum") -> Array:
    values = finite_array(name, spectrum)
    if values.ndim != 1 or len(values) < 2:
        raise InputError(
            f"{name} must list one singular value a class, for at least 2 classes, "
            f"but its shape is {values.shape}."
        )
    refuse_entries(name, values, values < 0, "non-negative")
    # Margin variances hold eighth powers; beyond this they would overflow.
    refuse_entries(name, values, values > 1e15, "at most 1e15")
    return values


def as_counts(counts: Numbers, n_classes: int | None = None) -> NDArray[np.int64]:
    values = finite_array("counts", counts)
    if values.ndim != 1 or (n_classes is not None and len(values) != n_classes):
        size = len(values) if values.ndim == 1 else f"shape {values.shape}"
        raise InputError(
            f"counts must have one entry for each of the {n_classes or 'K'} classes, "
            f"but has {size}: {reprlib.repr(_plain(counts))}."
        )
    bad = (values < 0) | (values != np.floor(values)) | (values * len(values) > _LARGEST_COUNT)
    refuse_entries("counts", values, bad, "whole numbers of at least 0, with a sum below 2**53")
    if not values.any():
        raise InputError("counts are all 0, but a prompt needs at least one example.")
    return values.astype(np.int64)


def as_dim(dim: int, n_classes: int) -> int:
    dim = whole_number("dim", dim)
    if dim < n_classes:
        raise InputError(
            f"dim is {dim} but there are {n_classes} classes. Definition 1 needs K <= d, "
            f"so dim must be at least {n_classes}."
        )
    return dim


def as_query_classes(query_class: Numbers | None, n_classes: int) -> list[int]:
    """The classes from which the query is drawn uniformly: one, several, or all for ``None``."""
    if query_class is None:
        return list(range(n_classes))
    given = _plain(query_class)
    listed = list(given) if isinstance(given, list | tuple | range) else [given]
    if not listed:
        raise InputError("query_class is empty. Give a class, a list of classes, or None for all.")
    return [whole_number("query_class", k, 0, n_classes - 1) for k in listed]


def as_weight(weight: Numbers, dim: int) -> Array:
    matrix = finite_array("weight", weight)
    if matrix.shape != (dim, dim):
        raise InputError(f"weight has shape {matrix.shape}, but must be ({dim}, {dim}): dim × dim.")
    return matrix


def seeded_generator(seed: int, device: torch.device) -> torch.Generator:
    # Hashed, because torch's CPU generator reads only the low 32 bits of its seed.
    state = np.random.SeedSequence(whole_number("seed", seed, 0)).generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(state[0]))
