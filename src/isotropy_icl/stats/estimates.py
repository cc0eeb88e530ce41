"""Measured values with their uncertainty, as arrays and as columns of a table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.stats.numerals import format_number

# The level at which checks decide.
DECIDING = 0.999
# An interval that comes alone says nothing of its tails. Student's law with this many degrees of
# freedom widens it enough for a rate near 0, and for a mean of a dozen groups.
_CAUTIOUS_FREEDOM = 10


def binomial_interval(hits: ArrayLike, n: ArrayLike, level: float = 0.95) -> tuple[Array, Array]:
    """Clopper and Pearson's interval for a chance, which stays valid when nothing was seen.

    :param hits: how many trials were hits.
    :param n: the number of independent trials.
    :param level: how often the interval should hold the true chance.
    :returns: the lower and the upper end.

    >>> from isotropy_icl.stats import binomial_interval
    >>> [round(float(end), 4) for end in binomial_interval(0, 100)]
    [0.0, 0.0362]
    """
    seen = np.asarray(hits, dtype=np.float64)
    missed = np.asarray(n) - seen
    tail = (1 - level) / 2
    low = betaincinv(np.where(seen > 0, seen, 1), missed + 1, tail)
    high = betaincinv(seen + 1, np.where(missed > 0, missed, 1), 1 - tail)
    return np.where(seen > 0, low, 0.0), np.where(missed > 0, high, 1.0)


class _Fields(NamedTuple):
    """An estimate's fields, as arrays of one shape."""

    value: Array
    stderr: Array
    degrees_of_freedom: Array
    n_trials: Array
    skew: Array


class _Sides(NamedTuple):
    """Standard errors below and above a value."""

    below: Array
    above: Array

    def times(self, factor: ArrayLike) -> "_Sides":
        """The sides of a multiple of the value. A negative factor swaps them."""
        is_negative = np.asarray(factor) < 0
        below = np.where(is_negative, self.above, self.below)
        above = np.where(is_negative, self.below, self.above)
        return _Sides(np.abs(factor) * below, np.abs(factor) * above)

    def plus(self, other: "_Sides") -> "_Sides":
        """The sides of a sum of independent values."""
        return _Sides(np.hypot(self.below, other.below), np.hypot(self.above, other.above))


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A measured value with its uncertainty, or an array of them.

    Read ``value``, and its 95% interval from ``low`` to ``high``. In an f-string, a single
    estimate prints all three. Independent estimates can be subtracted and divided.

    The methods below make one from data. To make one by hand, give its fields:

    :param value: what was measured.
    :param stderr: its standard error.
    :param degrees_of_freedom: those of the standard error.
    :param n_trials: for a frequency, the number of independent trials.
    :param skew: how lopsided the interval is, from −1 to 1.

    >>> from isotropy_icl.stats import Estimate
    >>> f"{Estimate.frequency(35, 100):.2f}"
    '0.35 [0.26, 0.45]'
    """

    value: Any
    """What was measured: a number or an array."""
    stderr: Any
    """Its standard error."""
    degrees_of_freedom: Any = np.inf
    """Those of the standard error, if it was estimated from a few samples."""
    n_trials: Any = np.nan
    """For a frequency, the number of independent trials. It is NaN for any other value."""
    skew: Any = 0.0
    """The interval reaches 1 + skew times as far up, and 1 − skew times as far down."""

    @staticmethod
    def of(measured: object) -> "Estimate":
        """One estimate from several. Plain numbers are taken to be exact.

        :param measured: an estimate, a number, an array, or nested lists of them.
        :returns: an estimate with the shape of the lists.

        >>> from isotropy_icl.stats import Estimate
        >>> Estimate.of([Estimate.frequency(35, 100), 0.5]).low.round(2)
        array([0.26, 0.5 ])
        """
        if isinstance(measured, Estimate):
            return measured
        if isinstance(measured, pd.DataFrame) and "low" in measured:
            raise InputError("Name the table's column, as in Estimate.read(table, 'accuracy').")
        if not has_uncertainty(measured):
            return Estimate(np.asarray(measured, dtype=np.float64), 0.0)

        parts = [Estimate.of(part)._fields() for part in _items(measured)]
        by_field = zip(*parts, strict=True)
        return Estimate(*map(np.array, by_field))

    @staticmethod
    def between(value: ArrayLike, low: ArrayLike, high: ArrayLike) -> "Estimate":
        """A value that is known by its 95% interval, which need not be symmetric.

        :param value: what was measured.
        :param low: the interval's lower end.
        :param high: the interval's upper end.
        :returns: an estimate with that interval.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.between(2, 1, 5):.0f}"
        '2 [1, 5]'
        """
        return _reaching(np.asarray(value, dtype=np.float64), low, high, _CAUTIOUS_FREEDOM)

    @staticmethod
    def frequency(hits: ArrayLike, n_trials: ArrayLike) -> "Estimate":
        """The share of independent trials that were hits.

        :param hits: how many trials were hits.
        :param n_trials: how many trials there were.
        :returns: the share, with Clopper and Pearson's exact interval.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.frequency(0, 100):.3f}"
        '0.000 [0.000, 0.036]'
        """
        trials = np.asarray(n_trials)
        value = np.asarray(hits) / trials
        stderr = np.sqrt(value * (1 - value) / trials)
        return Estimate(value, stderr, n_trials=trials)

    @staticmethod
    def share(hits: ArrayLike, n_trials: ArrayLike, axis: int = 0) -> "Estimate":
        """The share of hits, when only whole groups of trials are independent.

        A group is a seed, or the queries behind one context. The trials count for as many
        independent ones as the spread between groups allows (Korn and Graubard's method), so the
        interval stays between 0 and 1.

        :param hits: the hits in each group.
        :param n_trials: the trials in each group.
        :param axis: the axis along which the groups lie.
        :returns: all hits divided by all trials.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.share([20, 0, 8], [20, 0, 8]):.2f}"
        '1.00 [0.00, 1.00]'
        >>> f"{Estimate.share([9, 7, 8, 10] * 10, 10):.2f}"
        '0.85 [0.81, 0.88]'
        """
        seen, sizes = np.broadcast_arrays(np.asarray(hits, dtype=np.float64), n_trials)
        total = sizes.sum(axis)
        freedom = (sizes > 0).sum(axis) - 1

        with np.errstate(divide="ignore", invalid="ignore"):
            value = seen.sum(axis) / total
            residuals = seen - sizes * np.expand_dims(value, axis)
            variance = (residuals**2).sum(axis) * (1 + 1 / freedom) / total**2
            effective_trials = np.fmin(value * (1 - value) / variance, total)

        has_spread = freedom > 0
        return Estimate(
            value,
            stderr=np.where(has_spread, np.sqrt(variance), np.inf),
            degrees_of_freedom=np.maximum(freedom, 1),
            n_trials=np.where(has_spread, effective_trials, 0.0),
        )

    @staticmethod
    def mean(samples: ArrayLike, axis: int = 0) -> "Estimate":
        """The mean of independent samples. That of truth values is a `frequency`.

        :param samples: numbers or truth values.
        :param axis: the axis along which the samples lie.
        :returns: the mean, with Student's interval. One sample, or several that are equal, show
            no spread, so their interval is unbounded.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.mean([1, 2, 3, 4, 5]):.1f}"
        '3.0 [1.0, 5.0]'
        """
        values = np.asarray(samples)
        n = values.shape[axis]
        if values.dtype == bool:
            return Estimate.frequency(values.sum(axis), n)

        values = values.astype(np.float64)
        if n < 2:
            return Estimate(values.mean(axis), np.inf)
        all_equal = np.ptp(values, axis) == 0
        stderr = np.where(all_equal, np.inf, values.std(axis, ddof=1) / np.sqrt(n))
        return Estimate(values.mean(axis), stderr[()], n - 1)

    @staticmethod
    def slope(x: ArrayLike, y: ArrayLike) -> "Estimate":
        """The slope of the least-squares line.

        :param x: where each point lies.
        :param y: what was measured there.
        :returns: the slope, with the error that the scatter about the line implies.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.slope([1, 2, 3, 4], [2.1, 3.9, 6.1, 7.9]):.1f}"
        '2.0 [1.7, 2.2]'
        """
        run = _centred(x)
        rise = _centred(y)
        slope = run @ rise / (run @ run)
        freedom = len(run) - 2
        if freedom < 1 or not np.ptp(rise):
            return Estimate(slope, np.inf)

        scatter = np.sum((rise - slope * run) ** 2) / freedom
        return Estimate(slope, np.sqrt(scatter / (run @ run)), freedom)

    @staticmethod
    def read(table: pd.DataFrame, name: str, /, *axes: str, **where: object) -> "Estimate":
        """An estimate from a table's columns: the inverse of `columns`.

        :param table: a tidy table. Columns ``low`` and ``high`` bound the column just before
            them, as in `evaluate`'s table.
        :param name: the column of values. One with no uncertainty is refused.
        :param axes: columns that become axes, with their values in the table's order.
        :param where: keep only the rows with these values.
        :returns: an estimate with those axes. With no axes it has a value for each row, or a
            single value if ``where`` matches one row.

        >>> import pandas as pd
        >>> from isotropy_icl.stats import Estimate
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
        grid = _Grid(table, axes, where)

        value = grid.column(name)
        trials = grid.column(f"{name}_n", default=np.nan)
        has_stderr = f"{name}_se" in table
        freedom = grid.column(f"{name}_df", default=np.inf if has_stderr else _CAUTIOUS_FREEDOM)
        freedom = np.where(np.isnan(freedom), np.inf, freedom)[()]

        if ends := interval_columns(table, name):
            low, high = map(grid.column, ends)
            spanned = _reaching(value, low, high, freedom)
            stderr = grid.column(f"{name}_se", default=spanned.stderr)
            return Estimate(value, stderr, freedom, trials, spanned.skew)
        if not has_stderr:
            raise InputError(
                f"The column {name!r} has no uncertainty: the table has neither {name}_low and "
                f"{name}_high, nor {name}_se. If its numbers are exact, use the column itself."
            )
        return Estimate(value, grid.column(f"{name}_se"), freedom, trials)

    def columns(self, name: str) -> dict[str, Any]:
        """The estimate as columns for a table.

        :param name: what to call the column of values.
        :returns: the values under ``name``, their 95% interval under ``name_low`` and
            ``name_high``, and their standard error under ``name_se``. Where they apply, the
            independent trials are under ``name_n``, and the degrees of freedom under ``name_df``.

        >>> from isotropy_icl.stats import Estimate
        >>> list(Estimate.frequency(35, 100).columns("error"))
        ['error', 'error_low', 'error_high', 'error_se', 'error_n']
        """
        fields = self._fields()
        low, high = self.interval()
        columns = {
            name: fields.value,
            f"{name}_low": low,
            f"{name}_high": high,
            f"{name}_se": fields.stderr,
        }

        has_trials = not np.isnan(fields.n_trials).all()
        if not has_trials or np.isfinite(fields.degrees_of_freedom).any():
            columns[f"{name}_df"] = fields.degrees_of_freedom
        if has_trials:
            columns[f"{name}_n"] = fields.n_trials

        if fields.value.ndim == 0:
            return {key: float(column) for key, column in columns.items()}
        return {key: column.flatten() for key, column in columns.items()}

    @property
    def low(self) -> Any:
        """The lower end of the 95% interval."""
        low, _ = self.interval()
        return low if low.ndim else float(low)

    @property
    def high(self) -> Any:
        """The upper end of the 95% interval. A frequency's is positive even if nothing was seen."""
        _, high = self.interval()
        return high if high.ndim else float(high)

    @np.errstate(invalid="ignore")  # an interval may be unbounded
    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The interval at any level.

        :param level: how often the interval should hold the true value.
        :returns: the lower and the upper end.

        >>> from isotropy_icl.stats import Estimate
        >>> [round(float(end), 2) for end in Estimate(0, stderr=1).interval(0.999)]
        [-3.29, 3.29]
        """
        fields = self._fields()
        student = _quantile(fields.degrees_of_freedom, level)
        reach = student * fields.stderr
        low = fields.value - reach * (1 - fields.skew)
        high = fields.value + reach * (1 + fields.skew)

        # A frequency gets the exact interval. Few degrees of freedom count as fewer trials.
        trials = fields.n_trials * (_quantile(np.inf, level) / student) ** 2
        exact_low, exact_high = binomial_interval(fields.value * trials, trials, level)
        is_frequency = ~np.isnan(trials)
        return np.where(is_frequency, exact_low, low), np.where(is_frequency, exact_high, high)

    def complement(self) -> "Estimate":
        """One minus the values: an accuracy from an error rate.

        :returns: an estimate whose interval is the mirror image of this one's.

        >>> from isotropy_icl.stats import Estimate
        >>> f"{Estimate.frequency(35, 100).complement():.2f}"
        '0.65 [0.55, 0.74]'
        """
        return Estimate(
            1 - self.value,
            self.stderr,
            self.degrees_of_freedom,
            self.n_trials,
            -self.skew,
        )

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(*(field[index] for field in self._fields()))

    def __sub__(self, other: object) -> "Estimate":
        """The difference of two independent estimates."""
        subtracted = Estimate.of(other)
        sides = self._sides().plus(subtracted._sides().times(-1))
        freedom = np.minimum(self.degrees_of_freedom, subtracted.degrees_of_freedom)
        return _lopsided(self.value - subtracted.value, sides, freedom)

    def __truediv__(self, other: object) -> "Estimate":
        """The ratio of two independent estimates, to first order in the divisor's error.

        So the divisor must be exact, or clearly apart from 0.
        """
        divisor = Estimate.of(other)
        ratio = np.divide(self.value, divisor.value)
        from_divisor = divisor._sides().times(-ratio)
        sides = self._sides().plus(from_divisor).times(np.divide(1, divisor.value))
        freedom = np.minimum(self.degrees_of_freedom, divisor.degrees_of_freedom)
        return _lopsided(ratio, sides, freedom)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Estimate):
            return NotImplemented
        return np.array_equal(self._fields(), other._fields(), equal_nan=True)

    def __hash__(self) -> int:
        values = np.nan_to_num(self._fields().value)
        return hash(tuple(values.flat))

    def __repr__(self) -> str:
        return f"Estimate(value={self.value}, low={self.low}, high={self.high})"

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        value = float(self.value)
        low, high = map(float, self.interval())
        if low == high or np.isinf(high):
            return format_number(value, spec)

        limit_rounds_to_zero = high > 0 and format(high, spec) == format(0.0, spec)
        if limit_rounds_to_zero:
            sign = "+" if "+" in spec else ""
            spec = sign + (".2%" if "%" in spec and high > 1e-4 else ".2g")
        ends = ", ".join(format_number(end, spec) for end in (low, high))
        return f"{format_number(value, spec)} [{ends}]"

    def _sides(self) -> _Sides:
        """Standard errors that span the intervals. A frequency's own is 0 at 0 and at 1."""
        spans = []
        for level in (0.95, DECIDING):
            distances = np.abs(np.array(self.interval(level)) - self.value)
            spans.append(distances / _quantile(self.degrees_of_freedom, level))
        return _Sides(*np.maximum(*spans))

    def _fields(self) -> _Fields:
        given = self.value, self.stderr, self.degrees_of_freedom, self.n_trials, self.skew
        arrays = [np.asarray(field, dtype=np.float64) for field in given]
        return _Fields(*np.broadcast_arrays(*arrays))


class _Grid:
    """The rows of a table that match ``where``, laid out along ``axes``."""

    def __init__(
        self, table: pd.DataFrame, axes: tuple[str, ...], where: Mapping[str, object]
    ) -> None:
        for column, wanted in where.items():
            table = table[table[column] == wanted]
        is_single = bool(where) and len(table) == 1
        self.shape = [] if is_single else [len(table)]

        if axes:
            factors = [pd.factorize(table[axis]) for axis in axes]
            places, levels = zip(*factors, strict=True)
            self.shape = [len(level) for level in levels]
            if len(table) != np.prod(self.shape) or table.duplicated(list(axes)).any():
                raise InputError(f"The table needs one row for each {' and '.join(axes)}.")
            table = table.iloc[np.lexsort(places[::-1])]
        self.rows = table

    def column(self, name: str, default: ArrayLike = np.nan) -> ArrayLike:
        if name not in self.rows:
            return default
        return self.rows[name].to_numpy(np.float64).reshape(self.shape)[()]


def _reaching(value: ArrayLike, low: ArrayLike, high: ArrayLike, freedom: ArrayLike) -> Estimate:
    """The estimate whose 95% interval has these ends."""
    student = _quantile(freedom, 0.95)
    below = np.subtract(value, np.asarray(low)) / student
    above = np.subtract(np.asarray(high), value) / student
    return _lopsided(value, _Sides(below, above), freedom)


def _lopsided(value: ArrayLike, sides: _Sides, freedom: ArrayLike) -> Estimate:
    width = sides.above + sides.below
    with np.errstate(invalid="ignore"):
        skew = np.nan_to_num((sides.above - sides.below) / width)
    return Estimate(value, width / 2, freedom, skew=skew)


def _quantile(freedom: ArrayLike, level: float) -> Array:
    """How many standard errors an interval reaches, by Student's law."""
    return stdtrit(np.minimum(freedom, 1e12), (1 + level) / 2)


def _centred(samples: ArrayLike) -> Array:
    values = np.asarray(samples, dtype=np.float64)
    return values - values.mean()


def _items(measured: object) -> list[object]:
    """The entries of a list, or of an array of objects. Anything else has none."""
    if isinstance(measured, list | tuple):
        return list(measured)
    if isinstance(measured, pd.Series | np.ndarray) and measured.dtype == object:
        return np.atleast_1d(measured).tolist()
    return []


def has_uncertainty(measured: object) -> bool:
    """Whether it is an estimate, or a list that holds one."""
    return isinstance(measured, Estimate) or any(map(has_uncertainty, _items(measured)))


def interval_columns(table: pd.DataFrame, name: str) -> list[str]:
    """The two columns that bound column ``name``, or none."""
    names = list(table)
    named_ends = [f"{name}_low", f"{name}_high"]
    if set(named_ends) <= set(names):
        return named_ends

    after = names.index(name) + 1
    following = names[after : after + 2]
    return following if following == ["low", "high"] else []
