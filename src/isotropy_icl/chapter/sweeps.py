"""Running a measurement over a grid, into a tidy table."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from isotropy_icl.stats import Estimate


def sweep(
    measure: Callable[..., Any], axes: Mapping[str, Iterable[Any]], fresh_seed: Callable[[], int]
) -> pd.DataFrame:
    seeded = "seed" in inspect.signature(measure).parameters and "seed" not in axes
    rows: list[dict[str, Any]] = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        found = measure(**point, **({"seed": fresh_seed()} if seeded else {}))
        rows += [point | row for row in _rows(found, getattr(measure, "__name__", "value"))]
    return pd.DataFrame(rows)


def _rows(found: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(found, pd.DataFrame):
        return found.to_dict("records")
    if isinstance(found, list) and all(isinstance(row, Mapping) for row in found):
        return [row for part in found for row in _rows(part, name)]
    columns: dict[str, Any] = {}
    for key, value in (found if isinstance(found, Mapping) else {name: found}).items():
        value = value.tolist() if hasattr(value, "tolist") else value
        first = value[0] if isinstance(value, list | tuple) and value else value
        uncertain = isinstance(first, Estimate) or hasattr(first, "n_tasks")
        columns |= Estimate.of(value).columns(key) if uncertain else {key: value}
    several = any(np.ndim(value) for value in columns.values())
    return pd.DataFrame(columns).to_dict("records") if several else [columns]
