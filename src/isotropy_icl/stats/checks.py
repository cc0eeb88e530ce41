"""The comparisons that decide a claim. Each passes, fails, or is undecided.

They use intervals much wider than the 95% ones in figures, so that chance alone overturns fewer
than one comparison in a thousand.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from isotropy_icl._checks import Array
from isotropy_icl.stats.estimates import Estimate

_RISK = 1e-3
_NOTHING = "There is no measurement to compare."


@dataclass(frozen=True)
class Check:
    """``passed`` is ``None`` when the evidence cannot decide. Combine checks with ``&``."""

    passed: bool | None
    """The outcome."""
    why: str = field(default="", compare=False)
    """The worst case, with the interval that decided it."""
    room: float = field(default=np.inf, compare=False, repr=False)  # in interval widths

    def __post_init__(self) -> None:
        if self.passed is not None:  # NumPy's false `is` not False
            object.__setattr__(self, "passed", bool(self.passed))

    def __and__(self, other: "Check") -> "Check":
        return every([self, other])

    def __bool__(self) -> bool:
        raise TypeError("A Check has three outcomes. Read .passed, or combine checks with &.")


def every(checks: Iterable[Check]) -> Check:
    """Passes if all pass, and fails if one fails."""
    order = {False: 0, None: 1, True: 2}
    nothing = Check(None, _NOTHING)
    return min(checks, key=lambda check: (order[check.passed], check.room), default=nothing)


def at_most(measured: Any, limit: ArrayLike) -> Check:
    """Passes if every value is clearly at or below its limit; fails if one is clearly above."""
    return _one_sided(measured, limit, 1, "at most")


def at_least(measured: Any, limit: ArrayLike) -> Check:
    """Passes if every value is clearly at or above its limit; fails if one is clearly below."""
    return _one_sided(measured, limit, -1, "at least")


def agrees(measured: Any, expected: ArrayLike, within: ArrayLike) -> Check:
    """Passes if every value is clearly ``within`` its target. Noisy data leaves it undecided."""
    target, slack = np.asarray(expected), np.asarray(within)
    return at_least(measured, target - slack) & at_most(measured, target + slack)


def falls(measured: Any) -> Check:
    """Along the last axis: passes if it ends clearly lower, and fails if it ever clearly rises."""
    return _trend(measured, 1, "fall")


def rises(measured: Any) -> Check:
    """Along the last axis: passes if it ends clearly higher, and fails if it ever clearly falls."""
    return _trend(measured, -1, "rise")


@np.errstate(invalid="ignore")  # an exact value may be infinite
def _one_sided(measured: Any, limit: ArrayLike, sign: int, side: str) -> Check:
    points = np.broadcast_arrays(*_decision_points(measured, sign), sign * np.asarray(limit, float))
    value, low, high, ceiling = (part.ravel() for part in points)
    if not value.size:
        return Check(None, _NOTHING)
    passed = False if np.any(low > ceiling) else True if np.all(high <= ceiling) else None
    end = low if passed is False else high
    worst, room = _tightest(ceiling, end, high - low)
    if np.all(ceiling == ceiling[0]):  # then all are on one scale, and the largest is the worst
        worst = int(end.argmax())
    digits = _digits(ceiling[worst], low[worst], high[worst])
    shown = _shown(value[worst], low[worst], high[worst], sign, digits)
    case = "The value" if value.size == 1 else f"The worst of {value.size:,} values"
    why = f"{case} is {shown}, and should be {side} {sign * ceiling[worst] + 0:.{digits}g}."
    if passed is None:
        why += " Its interval reaches both sides of that."
    return Check(passed, why if np.isfinite(value[worst] + ceiling[worst]) else _NOTHING, room)


def _trend(measured: Any, sign: int, verb: str) -> Check:
    points = _decision_points(measured, sign)
    if not points[0].size:
        return Check(None, _NOTHING)
    value, low, high = (part.reshape(-1, part.shape[-1]) for part in points)
    passed: bool | None
    lowest = np.minimum.accumulate(high, axis=1)
    if np.any(low > lowest):
        worst, room = _tightest(lowest.ravel(), low.ravel(), (high - low).ravel())
        row, end = divmod(worst, low.shape[1])
        passed, start = False, int(high[row, :end].argmin())
    elif np.isnan(low).any():
        return Check(None, _NOTHING)
    else:
        row, room = _tightest(low[:, 0], high[:, -1], (high - low)[:, [0, -1]].sum(axis=1))
        passed, start, end = True if np.all(high[:, -1] < low[:, 0]) else None, 0, -1
    digits = _digits(value[row, start], value[row, end])
    first, last = (
        _shown(value[row, at], low[row, at], high[row, at], sign, digits) for at in (start, end)
    )
    case = "The curve" if len(value) == 1 else f"The worst of {len(value):,} curves"
    why = f"{case} should {verb}, and goes from {first} to {last}."
    return Check(passed, why + (" The two overlap." if passed is None else ""), room)


def _decision_points(measured: Any, sign: int) -> tuple[Array, ...]:
    """Values and their wide intervals, mirrored for a ``sign`` of -1."""
    estimate = Estimate.of(measured)
    low, high = estimate.interval(1 - _RISK / max(np.size(estimate.value), 1))
    ends = (low, high) if sign > 0 else (-high, -low)
    return tuple(np.broadcast_arrays(sign * np.asarray(estimate.value), *ends))


def _tightest(ceiling: Array, end: Array, width: Array) -> tuple[int, float]:
    """Where ``end`` has least room below ``ceiling``. Exact numbers are measured by their size."""
    with np.errstate(all="ignore"):
        scale = np.where(width > 0, width, 1e-3 * np.maximum(np.abs(ceiling), np.abs(end)) + 1e-300)
        room = (ceiling - end) / scale
    room = np.where(np.isnan(room), np.where(end <= ceiling, np.inf, -1e-300), room)
    return int(room.argmin()), float(room.min())


def _digits(reference: float, *others: float) -> int:
    """Enough to tell the others from the reference."""
    differing = [other for other in others if other != reference]
    apart = (
        n for n in range(3, 13) if all(f"{x:.{n}g}" != f"{reference:.{n}g}" for x in differing)
    )
    return next(apart, 3)


def _shown(value: float, low: float, high: float, sign: int, digits: int) -> str:
    value, (low, high) = sign * value + 0, sorted([sign * low + 0, sign * high + 0])
    if not np.isfinite(high - low):
        return f"{value:.{digits}g}, from too few samples for an interval"
    return f"{value:.{digits}g}" + (f" [{low:.{digits}g}, {high:.{digits}g}]" if low < high else "")
