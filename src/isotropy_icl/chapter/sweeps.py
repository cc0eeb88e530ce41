"""Running a measurement over a grid, into a tidy table."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from isotropy_icl.stats.estimates import Estimate, has_uncertainty


def sweep(
    measure: Callable[..., Any], axes: Mapping[str, Iterable[Any]], seed_of: Callable[[str], int]
) -> pd.DataFrame:
    seeded = "seed" in inspect.signature(measure).parameters and "seed" not in axes
    name = getattr(measure, "__name__", "value")
    rows: list[dict[str, Any]] = []
    for place in itertools.product(*map(enumerate, axes.values())):
        point = {axis: value for axis, (_, value) in zip(axes, place, strict=True)}
        label = f"{name} {list(axes)} {[_label(*step) for step in place]}"
        found = measure(**point, **({"seed": seed_of(label)} if seeded else {}))
        rows += [point | row for row in _rows(found, name)]
    return pd.DataFrame(rows)


def _label(position: int, value: Any) -> str:
    """The same on every machine, which an object's address or a float's last digit is not."""
    if isinstance(value, Real):
        return f"{position}: {float(value):.6g}"
    return f"{position}: {value if isinstance(value, str) else ''}"


def _rows(found: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(found, pd.DataFrame):
        return found.to_dict("records")
    if isinstance(found, list) and all(isinstance(row, Mapping) for row in found):
        return [row for part in found for row in _rows(part, name)]
    columns: dict[str, Any] = {}
    for key, value in (found if isinstance(found, Mapping) else {name: found}).items():
        value = value.tolist() if hasattr(value, "tolist") else value
        columns |= Estimate.of(value).columns(key) if has_uncertainty(value) else {key: value}
    several = any(np.ndim(value) for value in columns.values())
    return pd.DataFrame(columns).to_dict("records") if several else [columns]
