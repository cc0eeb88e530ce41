"""Measured values with their uncertainty, as arrays and as columns of a table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError, unknown_name

# The level at which checks decide.
DECIDING = 0.999
# An interval that comes alone says nothing of its tails. Student's law with this many degrees of
# freedom widens it enough for a rate near 0, and for a mean of a dozen groups.
_CAUTIOUS_FREEDOM = 10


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
    stderr: Any
    degrees_of_freedom: Any = np.inf
    n_trials: Any = None  # NaN for a value that is no frequency
    skew: Any = 0.0  # the interval reaches 1 + skew times as far up, and 1 - skew times down

    @classmethod
    def of(cls, measured: Any) -> "Estimate":
        """From estimates, results of `error_rate` or `pairwise_error`, or nested lists of them.

        Plain numbers are taken to be exact.
        """
        if isinstance(measured, Estimate):
            return measured
        if isinstance(measured, pd.DataFrame) and "low" in measured:
            raise InputError("Name the table's column, as in Estimate.read(table, 'accuracy').")
        if not has_uncertainty(measured):
            return cls(np.asarray(measured, dtype=np.float64), 0.0)
        if hasattr(measured, "n_tasks"):
            return cls.frequency(round(measured.value * measured.n_tasks), measured.n_tasks)
        if hasattr(measured, "high"):
            return cls.between(measured.value, measured.low, measured.high)
        fields = zip(*(cls.of(part)._fields() for part in measured), strict=True)
        return cls(*map(np.array, fields))

    @classmethod
    def between(cls, value: ArrayLike, low: ArrayLike, high: ArrayLike) -> "Estimate":
        """A value that is known by its 95% interval, which need not be symmetric.

        >>> f"{Estimate.between(2, 1, 5):.0f}"
        '2 [1, 5]'
        """
        return cls._reaching(np.asarray(value, dtype=np.float64), low, high, _CAUTIOUS_FREEDOM)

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
        """The mean of independent samples. That of truth values is a `frequency`.

        One sample, or several that are equal, show no spread, so the interval is unbounded.
        """
        values = np.asarray(samples)
        n = values.shape[axis]
        if values.dtype == bool:
            return cls.frequency(values.sum(axis), n)
        values = values.astype(np.float64)
        if n < 2:
            return cls(values.mean(axis), np.inf)
        stderr = np.where(np.ptp(values, axis) == 0, np.inf, values.std(axis, ddof=1) / np.sqrt(n))
        return cls(values.mean(axis), stderr[()], n - 1)

    @classmethod
    def slope(cls, x: ArrayLike, y: ArrayLike) -> "Estimate":
        """The least-squares slope, with the error that the scatter about the line implies."""
        run, rise = (np.asarray(v, dtype=np.float64) - np.mean(np.asarray(v)) for v in (x, y))
        slope, freedom = run @ rise / (run @ run), len(run) - 2
        if freedom < 1 or not np.ptp(rise):
            return cls(slope, np.inf)
        scatter = np.sum((rise - slope * run) ** 2) / freedom
        return cls(slope, np.sqrt(scatter / (run @ run)), freedom)

    @classmethod
    def read(cls, table: pd.DataFrame, name: str, /, *axes: str, **where: Any) -> "Estimate":
        """The inverse of `columns`, on the rows that match ``where``.

        Each of ``axes`` is a column that becomes an axis, with its values in the table's order.
        With none there is a value for each row, or a single value if one row matches.
        Columns ``low`` and ``high`` bound the column just before them, as in `evaluate`'s table.
        A column with no uncertainty is refused.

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

        def part(column: str, default: Any = None) -> Any:
            if column not in table:
                return default
            return table[column].to_numpy(np.float64).reshape(shape)[()]

        value, stderr, trials = part(name), part(f"{name}_se"), part(f"{name}_n", np.nan)
        freedom = part(f"{name}_df", _CAUTIOUS_FREEDOM if stderr is None else np.inf)
        freedom = np.where(np.isnan(freedom), np.inf, freedom)[()]
        if ends := interval_columns(table, name):
            spanned = cls._reaching(value, part(ends[0]), part(ends[1]), freedom)
            stderr = spanned.stderr if stderr is None else stderr
            return cls(value, stderr, freedom, trials, spanned.skew)
        if stderr is None:
            raise InputError(
                f"The column {name!r} has no uncertainty: the table has neither {name}_low and "
                f"{name}_high, nor {name}_se. If its numbers are exact, use the column itself."
            )
        return cls(value, stderr, freedom, trials)

    def columns(self, name: str) -> dict[str, Any]:
        """Columns for a table: ``name``, and its 95% interval in ``name_low`` and ``name_high``.

        Beside them are the standard error ``name_se`` and, where they apply, the number of
        independent trials ``name_n`` and the degrees of freedom ``name_df``.
        """
        value, stderr, freedom, trials, _ = self._fields()
        low, high = self.interval()
        parts = {"": value, "_low": low, "_high": high, "_se": stderr}
        if np.isnan(trials).all() or np.isfinite(freedom).any():
            parts["_df"] = freedom
        if not np.isnan(trials).all():
            parts["_n"] = trials
        return {name + end: p.flatten() if value.ndim else float(p) for end, p in parts.items()}

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(*(field[index] for field in self._fields()))

    def __sub__(self, other: Any) -> "Estimate":
        """The difference of two independent estimates."""
        other = Estimate.of(other)
        (down, up), (other_down, other_up) = self._sides(), other._sides()
        freedom = np.minimum(self.degrees_of_freedom, other.degrees_of_freedom)
        below, above = np.hypot(down, other_up), np.hypot(up, other_down)
        return self._lopsided(self.value - other.value, below, above, freedom)

    def complement(self) -> "Estimate":
        """One minus the values: an accuracy from an error rate."""
        return replace(self, value=1 - self.value, skew=-self.skew)

    @np.errstate(invalid="ignore")  # an interval may be unbounded
    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends."""
        value, stderr, freedom, trials, skew = self._fields()
        student = _quantile(freedom, level)
        n = trials * (_quantile(np.inf, level) / student) ** 2
        low, high = binomial_interval(value * n, n, level)
        return (
            np.where(np.isnan(n), value - student * stderr * (1 - skew), low),
            np.where(np.isnan(n), value + student * stderr * (1 + skew), high),
        )

    def _sides(self) -> tuple[Array, Array]:
        """Standard errors down and up that span the intervals. A rate's own is 0 at 0 and 1."""
        spans = [
            np.abs(np.array(self.interval(level)) - self.value)
            / _quantile(self.degrees_of_freedom, level)
            for level in (0.95, DECIDING)
        ]
        down, up = np.maximum(*spans)
        return down, up

    def _fields(self) -> tuple[Array, ...]:
        trials = np.nan if self.n_trials is None else self.n_trials
        fields = self.value, self.stderr, self.degrees_of_freedom, trials, self.skew
        return np.broadcast_arrays(*(np.asarray(field, dtype=np.float64) for field in fields))

    @classmethod
    def _reaching(cls, value: Any, low: Any, high: Any, freedom: Any) -> "Estimate":
        student = _quantile(freedom, 0.95)
        below, above = value - np.asarray(low), np.asarray(high) - value
        return cls._lopsided(value, below / student, above / student, freedom)

    @classmethod
    def _lopsided(cls, value: Any, below: Any, above: Any, freedom: Any) -> "Estimate":
        with np.errstate(invalid="ignore"):
            skew = np.nan_to_num((above - below) / (above + below))
        return cls(value, (below + above) / 2, freedom, None, skew)

    def __format__(self, spec: str) -> str:
        value, (low, high) = float(self.value), map(float, self.interval())
        spec = spec or ".3g"
        if low == high or np.isinf(high):
            return format_number(value, spec)
        if high > 0 and format(high, spec) == format(0.0, spec):
            spec = ".2%" if "%" in spec and high > 1e-4 else ".2g"  # a limit must not round to 0
        return "{} [{}, {}]".format(*(format_number(each, spec) for each in (value, low, high)))


def _quantile(freedom: Any, level: float) -> Any:
    return stdtrit(np.minimum(freedom, 1e12), (1 + level) / 2)


def has_uncertainty(measured: Any) -> bool:
    """Whether it is an estimate or a result with an interval, or a list that holds one."""
    if isinstance(measured, pd.Series | np.ndarray):
        return measured.dtype == object and has_uncertainty(measured.tolist())
    if isinstance(measured, Estimate) or (hasattr(measured, "value") and hasattr(measured, "high")):
        return True
    return isinstance(measured, list | tuple) and any(map(has_uncertainty, measured))


def interval_columns(table: pd.DataFrame, name: str) -> list[str]:
    """The two columns that bound column ``name``, or none."""
    if {f"{name}_low", f"{name}_high"} <= set(table):
        return [f"{name}_low", f"{name}_high"]
    following = list(table)[list(table).index(name) + 1 :][:2]
    return following if following == ["low", "high"] else []


def format_number(value: float, spec: str) -> str:
    """
    >>> format_number(-0.0001, ".3f")
    '0.000'
    """
    text = format(value, spec)
    return text if any(digit in text for digit in "123456789i") else format(abs(value), spec)
