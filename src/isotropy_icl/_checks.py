"""Turning users' arguments into clean arrays, or into an error that names the value."""

import math
import reprlib
from numbers import Real
from operator import length_hint
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from isotropy_icl.errors import InputError

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
Numbers = ArrayLike | torch.Tensor


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def whole_number(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    value, most = _plain(value), 2**63 - 1 if high is None else high
    if type(value) not in (int, float) or not low <= value <= most or value % 1:
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {allowed}, not {reprlib.repr(value)}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Text such as "false" would count as true, so only truth values, 0 and 1 are taken."""
    if _plain(value) not in (0, 1):
        raise InputError(f"{name} must be True or False, not {reprlib.repr(value)}.")
    return bool(value)


def real_number(name: str, value: Any, low: float = 0.0, *, above: bool = False) -> float:
    value = _plain(value)
    finite = type(value) in (int, float) and math.isfinite(value)
    if not (finite and (value > low if above else value >= low)):
        allowed = f"above {low:g}" if above else f"of at least {low:g}"
        raise InputError(f"{name} must be a finite number {allowed}, not {reprlib.repr(value)}.")
    return float(value)


def without_tensors(value: Any) -> Any:
    """A tensor, or a list of them, as NumPy's arrays. Anything else is left as it is."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    listed = isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor)
    return list(map(without_tensors, value)) if listed else value


def real_array(name: str, value: Any) -> NDArray[Any]:
    """Lists, tensors, a DataFrame or a column of vectors as one array. An array is not copied."""
    rule = f"{name} must be an array of real numbers"
    try:
        array = np.asarray(without_tensors(value))
        array = np.array(without_tensors(array.tolist())) if array.dtype == object else array
    except ValueError:
        sizes = np.array([*map(length_hint, value)])
        at = (sizes != sizes[0]).argmax()
        ragged = f" Row {at} has {sizes[at]} numbers, but row 0 has {sizes[0]}." if at else ""
        raise InputError(f"{rule}, with rows of one length.{ragged}") from None
    if array.dtype.kind not in "biuf":
        cells = np.ndenumerate(np.asarray(value, dtype=object))
        place, odd = next((cell for cell in cells if not isinstance(cell[1], Real)), ((), value))
        raise InputError(f"{rule}, but {name}{list(place) or ''} is {reprlib.repr(odd)}.")
    return array


def finite_array(name: str, value: Numbers) -> Array:
    """A float64 copy of a list, array or tensor."""
    array = real_array(name, value).astype(np.float64)
    refuse_entries(name, array, ~np.isfinite(array), "finite")
    return array


def whole_array(name: str, value: Numbers, low: int) -> Array:
    array = finite_array(name, value)
    refuse_entries(name, array, (array < low) | (array % 1 != 0), f"whole and at least {low}")
    return array


def refuse_entries(name: str, values: Any, bad: Any, allowed: str) -> None:
    """Name the first ``bad`` entry of an array or a tensor, if there is one."""
    if bad.any():
        index = np.unravel_index(without_tensors(bad).argmax(), bad.shape)
        place = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise InputError(f"{place} is {values[index]:g}, but {name} must be {allowed}.")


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


def as_counts(counts: Numbers, n_classes: int | None = None) -> Indices:
    values = whole_array("counts", counts, 0)
    if values.ndim != 1 or (n_classes is not None and len(values) != n_classes):
        size = len(values) if values.ndim == 1 else f"shape {values.shape}"
        raise InputError(
            f"counts must have one entry for each of the {n_classes or 'K'} classes, "
            f"but has {size}: {reprlib.repr(_plain(counts))}."
        )
    refuse_entries("counts", values, values > 2**53, "at most 2**53")  # exact in float64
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


def as_problem(spectrum: Numbers, counts: Numbers, dim: int) -> tuple[Array, Indices, int]:
    """The three arguments that Definition 1 needs, which must agree on the number of classes."""
    values = as_spectrum(spectrum)
    return values, as_counts(counts, len(values)), as_dim(dim, len(values))


def as_query_classes(query_class: Numbers | None, n_classes: int) -> list[int]:
    """The classes from which the query is drawn uniformly: one, several, or all for ``None``."""
    given = range(n_classes) if query_class is None else _plain(query_class)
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
