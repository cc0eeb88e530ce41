"""The comparisons that decide a claim. Each passes, fails, or is undecided.

They use 99.9% intervals, widened further for the number of values, so that chance alone overturns
fewer than one comparison in a thousand. ``what`` names the quantity, as in ``"the error"``.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from isotropy_icl._checks import Array
from isotropy_icl.stats.estimates import DECIDING, Estimate

_UNNAMED = "the value"
_NOTHING = "There is no measurement to compare."


@dataclass(frozen=True)
class Check:
    """``passed`` is ``None`` when the evidence cannot decide. Combine checks with ``&``."""

    passed: bool | None
    """The outcome."""
    why: str = field(default="", compare=False)
    """The worst case, the interval that decided it, and what would have failed."""
    reading: str = field(default="", compare=False, repr=False)  # the worst case alone
    room: float = field(default=np.inf, compare=False, repr=False)  # in interval widths

    def __post_init__(self) -> None:
        if self.passed is not None:  # NumPy's false `is` not False
            object.__setattr__(self, "passed", bool(self.passed))

    def __and__(self, other: "Check") -> "Check":
        return every([self, other])

    def __bool__(self) -> bool:
        raise TypeError("A Check has three outcomes. Read .passed, or combine checks with &.")


def every(checks: Iterable[Check]) -> Check:
    """Passes if all pass, and fails if one fails. It reports the one with least room."""
    order = {False: 0, None: 1, True: 2}
    nothing = Check(None, _NOTHING)
    return min(checks, key=lambda check: (order[check.passed], check.room), default=nothing)


def at_most(measured: Any, limit: ArrayLike, what: str = _UNNAMED) -> Check:
    """Passes if every value is clearly at or below its limit; fails if one is clearly above."""
    return _inside(measured, -np.inf, limit, what)


def at_least(measured: Any, limit: ArrayLike, what: str = _UNNAMED) -> Check:
    """Passes if every value is clearly at or above its limit; fails if one is clearly below."""
    return _inside(measured, limit, np.inf, what)


def agrees(measured: Any, expected: ArrayLike, within: ArrayLike, what: str = _UNNAMED) -> Check:
    """Passes if every value is clearly ``within`` its target. Noisy data leaves it undecided."""
    target, slack = np.asarray(expected), np.asarray(within)
    return _inside(measured, target - slack, target + slack, what)


def falls(measured: Any, what: str = _UNNAMED) -> Check:
    """Along the last axis: passes if it ends clearly lower, and fails if it ever clearly rises."""
    return _trend(measured, 1, what)


def rises(measured: Any, what: str = _UNNAMED) -> Check:
    """Along the last axis: passes if it ends clearly higher, and fails if it ever clearly falls."""
    return _trend(measured, -1, what)


@np.errstate(invalid="ignore")  # an exact value may be infinite
def _inside(measured: Any, least: ArrayLike, most: ArrayLike, what: str) -> Check:
    points = np.broadcast_arrays(*_decision_points(measured), least, most)
    value, low, high, floor, ceiling = (part.astype(np.float64).ravel() for part in points)
    if not value.size:
        return Check(None, _NOTHING)
    passed: bool | None
    if np.any((low > ceiling) | (high < floor)):
        passed, slack = False, np.fmin(ceiling - low, high - floor)
    else:
        passed = True if np.all((high <= ceiling) & (low >= floor)) else None
        slack = np.fmin(ceiling - high, low - floor)
    worst, room = _tightest(slack, high - low, value)
    if np.all((floor == floor[0]) & (ceiling == ceiling[0])) and np.isfinite(slack).all():
        worst = int(slack.argmin())  # all are on one scale
    if np.isnan(value[worst] + ceiling[worst] - floor[worst]) and passed is None:
        return Check(None, _NOTHING)

    limits = [end for end in (floor[worst], ceiling[worst]) if np.isfinite(end)] or [np.inf]
    spec = _format_apart(limits, [low[worst], high[worst]])
    side = "outside" if len(limits) == 2 else "above" if floor[worst] == -np.inf else "below"
    failing = f"A value {side} {' to '.join(format(end + 0, spec) for end in limits)}"
    reading = f"{what} is {value[worst] + 0:{spec}}"
    found = reading + _interval(low[worst], high[worst], spec) + _worst_of(value.size, "cases")
    return _check(passed, found, failing, reading, room)


def _trend(measured: Any, sign: int, what: str) -> Check:
    points = [np.atleast_1d(part) for part in _decision_points(measured)]
    if not points[0].size:
        return Check(None, _NOTHING)
    value, low, high = (part.reshape(-1, part.shape[-1]) for part in points)
    # Mirrored, so that the curve should fall.
    under, over = (low, high) if sign > 0 else (-high, -low)
    lowest = np.minimum.accumulate(over, axis=1)
    passed: bool | None
    if np.any(under > lowest):
        worst, room = _tightest((lowest - under).ravel(), (high - low).ravel(), value.ravel())
        row, end = divmod(worst, low.shape[1])
        passed, start = False, int(over[row, :end].argmin())
    elif np.isnan(low).any():
        return Check(None, _NOTHING)
    else:
        slack = under[:, 0] - over[:, -1]
        row, room = _tightest(slack, (high - low)[:, [0, -1]].sum(axis=1), value[:, 0])
        passed, start, end = True if np.all(slack > 0) else None, 0, -1

    first, last = value[row, [start, end]] + 0
    spec = _format_apart([first], [last])
    reading = f"{what} goes from {first:{spec}} to {last:{spec}}"
    change = _interval(low[row, end] - high[row, start], high[row, end] - low[row, start], "+.3g")
    found = reading + (change and f", a change of {last - first:+.3g}{change}")
    failing = f"A {'rise' if sign > 0 else 'fall'} at any step"
    return _check(passed, found + _worst_of(len(value), "curves"), failing, reading, room)


def _decision_points(measured: Any) -> tuple[Array, ...]:
    estimate = Estimate.of(measured)
    level = 1 - (1 - DECIDING) / max(np.size(estimate.value), 1)
    return np.asarray(estimate.value), *estimate.interval(level)


def _tightest(slack: Array, width: Array, value: Array) -> tuple[int, float]:
    """Where the slack is least, in widths. Exact numbers are measured by their size."""
    with np.errstate(all="ignore"):
        room = slack / np.where(width > 0, width, 1e-3 * np.abs(value) + 1e-300)
    room = np.where(np.isnan(room), -1e-300, room)
    return int(room.argmin()), float(room.min())


def _check(passed: bool | None, found: str, failing: str, reading: str, room: float) -> Check:
    outcome = {True: "would have failed", False: "fails", None: "would fail, and is not ruled out"}
    why = f"{found[0].upper()}{found[1:]}. {failing} {outcome[passed]}."
    return Check(passed, why, reading, room)


def _format_apart(these: Iterable[float], those: Iterable[float]) -> str:
    """With enough digits to tell these from those."""
    pairs = [(one, other) for one in these for other in those if one != other]
    specs = (f".{digits}g" for digits in range(3, 13))
    return next((s for s in specs if all(format(a, s) != format(b, s) for a, b in pairs)), ".3g")


def _interval(low: float, high: float, spec: str) -> str:
    if not low < high:
        return ""
    if np.isinf(high - low):
        return " (from samples that give no interval)"
    return f" ({DECIDING:.1%} interval {low + 0:{spec}} to {high + 0:{spec}})"


def _worst_of(count: int, things: str) -> str:
    return f" in the worst of {count:,} {things}" if count > 1 else ""
