"""Measured values with their uncertainty, as arrays and as columns of a table."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtrit

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError, unknown_name


def binomial_interval(hits: ArrayLike, n: ArrayLike, level: float = 0.95) -> tuple[Array, Array]:
    """Clopper and Pearson's interval, which stays valid when nothing was seen.

    >>> [round(float(end), 4) for end in binomial_interval(0, 100)]
    [0.0, 0.0362]
    """
    seen = np.asarray(hits, dtype=np.float64)
    missed = np.asarray(n) - seen
    tail = (1 - level) / 2
    low = betaincinv(np.where(seen > 0, seen, 1), missed + 1, tail)
    high = betaincinv(seen + 1, np.where(missed > 0, missed, 1), 1 - tail)
    return np.where(seen > 0, low, 0.0), np.where(missed > 0, high, 1.0)


@dataclass(frozen=True, eq=False)
class Estimate:
    """Measured values: frequencies in ``n_trials``, or anything else with a standard error.

    In an f-string, a single one prints with its 95% interval.

    >>> f"{Estimate.frequency(35, 100):.2f}"
    '0.35 [0.26, 0.45]'
    """

    value: Any
    stderr: Any = 0.0
    degrees_of_freedom: Any = np.inf
    n_trials: Any = None

    @classmethod
    def of(cls, measured: Any) -> "Estimate":
        """From an estimate or a list of them, a `Rate` or nested lists of them, or numbers."""
        if isinstance(measured, Estimate):
            return measured
        if isinstance(measured, list | tuple) and measured and isinstance(measured[0], Estimate):
            parts = zip(*map(astuple, measured), strict=True)
            return cls(*(None if part[0] is None else np.array(part) for part in parts))
        items = np.asarray(measured)
        if items.dtype != object:
            return cls(items.astype(np.float64))
        value, n_trials = np.vectorize(lambda rate: (rate.value, rate.n_tasks))(items)
        return cls.frequency(value * n_trials, n_trials)

    @classmethod
    def frequency(cls, hits: ArrayLike, n_trials: ArrayLike) -> "Estimate":
        """The share of independent trials that were hits."""
        value = np.asarray(hits) / np.asarray(n_trials)
        return cls(value, np.sqrt(value * (1 - value) / n_trials), n_trials=np.asarray(n_trials))

    @classmethod
    def share(cls, hits: ArrayLike, n_trials: ArrayLike, axis: int = 0) -> "Estimate":
        """The share of hits, when only whole groups along ``axis`` are independent.

        A group is a seed, or the queries behind one context. The trials count for as many
        independent ones as the spread between groups allows (Korn and Graubard's method), so the
        interval stays between 0 and 1.

        >>> f"{Estimate.share([20, 0, 8], [20, 0, 8]):.2f}"
        '1.00 [0.00, 1.00]'
        >>> f"{Estimate.share([9, 7, 8, 10] * 10, 10):.2f}"
        '0.85 [0.81, 0.88]'
        """
        seen, sizes = np.broadcast_arrays(np.asarray(hits, dtype=np.float64), np.asarray(n_trials))
        total, freedom = sizes.sum(axis), (sizes > 0).sum(axis) - 1
        with np.errstate(divide="ignore", invalid="ignore"):
            value = seen.sum(axis) / total
            residuals = seen - sizes * np.expand_dims(value, axis)
            variance = (residuals**2).sum(axis) * (1 + 1 / freedom) / total**2
            effective = np.fmin(value * (1 - value) / variance, total)
        stderr = np.where(freedom > 0, np.sqrt(variance), np.inf)
        return cls(value, stderr, np.maximum(freedom, 1), np.where(freedom > 0, effective, 0.0))

    @classmethod
    def mean(cls, samples: ArrayLike, axis: int = 0) -> "Estimate":
        """The mean of independent samples. One sample alone has an unbounded interval."""
        values = np.asarray(samples, dtype=np.float64)
        n = values.shape[axis]
        if n < 2:
            return cls(values.mean(axis), np.inf)
        return cls(values.mean(axis), values.std(axis, ddof=1) / np.sqrt(n), n - 1)

    @classmethod
    def slope(cls, x: ArrayLike, y: ArrayLike) -> "Estimate":
        """The least-squares slope, with the error that the scatter about the line implies."""
        run, rise = (np.asarray(v, dtype=np.float64) - np.mean(np.asarray(v)) for v in (x, y))
        slope, freedom = run @ rise / (run @ run), len(run) - 2
        if freedom < 1:
            return cls(slope, np.inf)
        scatter = np.sum((rise - slope * run) ** 2) / freedom
        return cls(slope, np.sqrt(scatter / (run @ run)), freedom)

    @classmethod
    def read(cls, table: pd.DataFrame, name: str, /, *axes: str, **where: Any) -> "Estimate":
        """The inverse of `columns`, on the rows that match ``where``.

        Each of ``axes`` is a column that becomes an axis, with its values in the table's order.
        With none there is a value for each row, or a single value if one row matches.

        >>> table = pd.DataFrame({"rank": [1, 1, 2, 2], "count": [3, 9, 3, 9]})
        >>> table = table.assign(**Estimate.frequency([50, 40, 9, 5], 100).columns("error"))
        >>> Estimate.read(table, "error", "count", "rank").value
        array([[0.5 , 0.09],
               [0.4 , 0.05]])
        >>> f"{Estimate.read(table, 'error', rank=2, count=9):.2f}"
        '0.05 [0.02, 0.11]'
        """
        for column in (name, *axes, *where):
            if column not in table:
                raise unknown_name("column", column, map(str, table))
        for column, wanted in where.items():
            table = table[table[column] == wanted]
        shape = [] if where and len(table) == 1 else [len(table)]
        if axes:
            codes, levels = zip(*(pd.factorize(table[axis]) for axis in axes), strict=True)
            shape = [len(level) for level in levels]
            if len(table) != np.prod(shape) or table.duplicated(list(axes)).any():
                raise InputError(f"The table needs one row for each {' and '.join(axes)}.")
            table = table.iloc[np.lexsort(codes[::-1])]

        def part(suffix: str, default: Any) -> Any:
            if name + suffix not in table:
                return default
            return table[name + suffix].to_numpy(np.float64).reshape(shape)[()]

        return cls(part("", None), part("_se", 0.0), part("_df", np.inf), part("_n", None))

    def columns(self, name: str) -> dict[str, Any]:
        """Columns for a table: ``name``, and its 95% interval in ``name_low`` and ``name_high``.

        Beside them are the standard error ``name_se`` and, where they apply, the number of
        independent trials ``name_n`` and the degrees of freedom ``name_df``.
        """
        low, high = self.interval()
        parts = {"": self.value, "_low": low, "_high": high, "_se": self.stderr}
        if self.n_trials is None or np.isfinite(self.degrees_of_freedom).any():
            parts["_df"] = self.degrees_of_freedom
        if self.n_trials is not None:
            parts["_n"] = self.n_trials
        shape = np.shape(self.value)
        return {
            name + suffix: np.broadcast_to(part, shape).flatten() if shape else float(part)
            for suffix, part in parts.items()
        }

    def __getitem__(self, index: Any) -> "Estimate":
        def pick(part: Any) -> Any:
            return part if part is None else np.broadcast_to(part, np.shape(self.value))[index]

        freedom = self.degrees_of_freedom
        freedom = pick(freedom) if np.ndim(freedom) else freedom
        return Estimate(pick(self.value), pick(self.stderr), freedom, pick(self.n_trials))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference of two independent estimates."""
        freedom = np.minimum(self.degrees_of_freedom, other.degrees_of_freedom)
        return Estimate(self.value - other.value, np.hypot(self.stderr, other.stderr), freedom)

    def complement(self) -> "Estimate":
        """One minus the values: an accuracy from an error rate."""
        return Estimate(1 - self.value, self.stderr, self.degrees_of_freedom, self.n_trials)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends."""
        freedom = self.degrees_of_freedom
        student = stdtrit(np.minimum(freedom, 1e9), (1 + level) / 2)
        if self.n_trials is None:
            reach = student * self.stderr
            return np.asarray(self.value - reach), np.asarray(self.value + reach)
        if np.isinf(freedom).all():
            return binomial_interval(np.rint(self.value * self.n_trials), self.n_trials, level)
        n = self.n_trials * (ndtri((1 + level) / 2) / student) ** 2
        return binomial_interval(self.value * n, n, level)

    def __format__(self, spec: str) -> str:
        value, (low, high) = float(self.value), map(float, self.interval())
        spec = spec or ".3g"
        if low == high or np.isinf(high):
            return format_number(value, spec)
        if high > 0 and format(high, spec) == format(0.0, spec):
            spec = ".2g"  # an upper limit must not be rounded to 0
        return "{} [{}, {}]".format(*(format_number(each, spec) for each in (value, low, high)))


def format_number(value: float, spec: str) -> str:
    """
    >>> format_number(-0.0001, ".3f")
    '0.000'
    """
    text = format(value, spec)
    return text if any(digit in text for digit in "123456789i") else format(abs(value), spec)
