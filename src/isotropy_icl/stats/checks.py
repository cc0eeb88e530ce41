"""The comparisons that decide a claim. Each passes, fails, or is undecided.

They use 99.9% intervals, widened further for the number of values, so that chance alone overturns
fewer than one comparison in a thousand. ``what`` names the quantity, as in ``"the error"``.
``cases`` names each value or curve, so that a check can say which one was the worst.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError
from isotropy_icl.stats.estimates import DECIDING, Estimate
from isotropy_icl.stats.numerals import typeset

Names = Iterable[object] | None

_UNNAMED = "the value"
_NOTHING = "There is no measurement to compare."
_ENDINGS = {True: "would have failed", False: "fails", None: "would fail, and is not ruled out"}
_WORST_FIRST = (False, None, True)
# A value gets more digits so that it differs from its interval's ends, but no more than these.
_MOST_DIGITS_OF_A_VALUE = 5


@dataclass(frozen=True)
class Check:
    """The outcome of a test: passed, failed or undecided. Combine checks with ``&``.

    Comparisons such as :func:`at_most` return one, and fill in all its fields. For a fact that is
    exact, make one by hand from the first two.

    :param passed: ``True``, ``False``, or ``None`` when the evidence cannot decide.
    :param why: what was found, in whole sentences.
    :param reading: the worst value, as part of a sentence.
    :param room: how far that value lies inside its limit. Of several checks, the least is reported.
    :param case: the words that follow the reading, and say which case it is.
    :param quantity: the words that begin the reading.

    >>> from isotropy_icl.stats import Check, at_most
    >>> at_most(0.1, 0.5, "the error") & Check(False, "The loss diverged.")
    Check(passed=False, why='The loss diverged.')
    """

    passed: bool | None
    """The outcome."""
    why: str = field(default="", compare=False)
    """The worst case with its interval, and what would have failed."""
    reading: str = field(default="", compare=False, repr=False)  # the worst case alone
    room: float = field(default=np.inf, compare=False, repr=False)  # from its value to the limit
    case: str = field(default="", compare=False, repr=False)  # words that follow the reading
    quantity: str = field(default="", compare=False, repr=False)  # words that begin it

    def __post_init__(self) -> None:
        if self.passed is not None:  # NumPy's false `is` not False
            object.__setattr__(self, "passed", bool(self.passed))

    @property
    def found(self) -> str:
        """The worst value and its case, with no interval, as part of a sentence."""
        return self.reading + self.case

    def __and__(self, other: "Check") -> "Check":
        return every([self, other])

    def __bool__(self) -> bool:
        raise TypeError("A Check has three outcomes. Read .passed, or combine checks with &.")


def every(checks: Iterable[Check]) -> Check:
    """Passes if all pass, and fails if one fails. It reports the one with least room.

    :param checks: those to combine.
    :returns: the worst of them: a failure before an undecided one, and that before a pass. With no
        checks, it is undecided.

    >>> from isotropy_icl.stats import at_most, every
    >>> every(at_most(error, 0.5, "the error") for error in (0.1, 0.4)).why
    'The error is 0.4. A value above 0.5 would have failed.'
    """

    def standing(check: Check) -> tuple[int, float]:
        return _WORST_FIRST.index(check.passed), check.room

    return min(checks, key=standing, default=Check(None, _NOTHING))


def at_most(
    measured: object, limit: ArrayLike, what: str = _UNNAMED, *, cases: Names = None
) -> Check:
    """Passes if every value is clearly at or below its limit; fails if one is clearly above.

    :param measured: anything that `Estimate.of` takes. Plain numbers count as exact.
    :param limit: one limit for all values, or one for each.
    :param what: the quantity's name.
    :param cases: a name for each value.
    :returns: the outcome, and a sentence about the worst case.

    >>> from isotropy_icl.stats import at_most
    >>> check = at_most([0.1, 0.3], 0.5, "the error", cases=["K = 5", "K = 10"])
    >>> check.passed, check.found
    (True, 'the error is 0.3 in the least favourable of 2 cases (K = 10)')
    """
    return _inside(measured, -np.inf, limit, what, cases)


def at_least(
    measured: object, limit: ArrayLike, what: str = _UNNAMED, *, cases: Names = None
) -> Check:
    """Passes if every value is clearly at or above its limit; fails if one is clearly below.

    :param measured: anything that `Estimate.of` takes. Plain numbers count as exact.
    :param limit: one limit for all values, or one for each.
    :param what: the quantity's name.
    :param cases: a name for each value.
    :returns: the outcome, and a sentence about the worst case.

    >>> from isotropy_icl.stats import at_least
    >>> at_least(0.4, 0.5, "the recall").why
    'The recall is 0.4. A value below 0.5 fails.'
    """
    return _inside(measured, limit, np.inf, what, cases)


def agrees(
    measured: object,
    expected: ArrayLike,
    within: ArrayLike,
    what: str = _UNNAMED,
    *,
    cases: Names = None,
) -> Check:
    """Passes if every value is clearly ``within`` its target. Noisy data leaves it undecided.

    :param measured: anything that `Estimate.of` takes. Plain numbers count as exact.
    :param expected: one target for all values, or one for each.
    :param within: how far a value may lie from its target, on either side.
    :param what: the quantity's name.
    :param cases: a name for each value.
    :returns: the outcome, and a sentence about the worst case.

    >>> from isotropy_icl.stats import agrees
    >>> agrees(1.1, 1, 0.25, "the ratio").why
    'The ratio is 1.1. A value outside 0.75 to 1.25 would have failed.'
    """
    target = np.asarray(expected)
    slack = np.asarray(within)
    return _inside(measured, target - slack, target + slack, what, cases)


def falls(measured: object, what: str = _UNNAMED, *, cases: Names = None) -> Check:
    """Passes if every curve ends clearly lower, and fails if one ever clearly rises.

    :param measured: anything that `Estimate.of` takes. A curve runs along the last axis.
    :param what: the quantity's name.
    :param cases: a name for each curve.
    :returns: the outcome, and a sentence about the worst curve.

    >>> from isotropy_icl.stats import falls
    >>> falls([0.5, 0.2, 0.1], "the error").reading
    'the error goes from 0.5 to 0.1'
    """
    return _trend(measured, what, cases, should_fall=True)


def rises(measured: object, what: str = _UNNAMED, *, cases: Names = None) -> Check:
    """Passes if every curve ends clearly higher, and fails if one ever clearly falls.

    :param measured: anything that `Estimate.of` takes. A curve runs along the last axis.
    :param what: the quantity's name.
    :param cases: a name for each curve.
    :returns: the outcome, and a sentence about the worst curve.

    >>> from isotropy_icl.stats import rises
    >>> rises([0.5, 0.9, 0.7], "the accuracy").why
    'The accuracy goes from 0.9 to 0.7. A fall at any step fails.'
    """
    return _trend(measured, what, cases, should_fall=False)


class _Points(NamedTuple):
    """Values, with the intervals that decide."""

    value: Array
    low: Array
    high: Array


class _Step(NamedTuple):
    """Two places along a curve."""

    start: int
    end: int


class _Worst(NamedTuple):
    """The outcome of all cases, and the case to report."""

    passed: bool | None
    place: int
    room: float
    phrase: str


def _decision_points(measured: object) -> _Points:
    estimate = Estimate.of(measured)
    n_values = max(np.size(estimate.value), 1)
    low, high = estimate.interval(1 - (1 - DECIDING) / n_values)
    return _Points(np.asarray(estimate.value), low, high)


class _Case(NamedTuple):
    """One value, with its interval and its limits."""

    value: float
    low: float
    high: float
    floor: float
    ceiling: float


@np.errstate(invalid="ignore")  # an exact value may be infinite
def _inside(measured: object, least: ArrayLike, most: ArrayLike, what: str, cases: Names) -> Check:
    parts = np.broadcast_arrays(*_decision_points(measured), least, most)
    columns = np.array([part.ravel() for part in parts], dtype=float)  # [field of a case, case]
    value, low, high, floor, ceiling = columns
    if not value.size:
        return Check(None, _NOTHING)

    failing = (low > ceiling) | (high < floor)
    passing = (high <= ceiling) & (low >= floor)
    room = _room(value, floor, ceiling)
    worst = _worst(failing, passing, room, cases, "cases")
    case = _Case(*columns[:, worst.place])
    is_missing = np.isnan([case.value, case.floor, case.ceiling]).any()
    if is_missing and worst.passed is None:
        return Check(None, _NOTHING)

    limits = [end for end in (case.floor, case.ceiling) if np.isfinite(end)]
    ends = [case.low, case.high]
    limit_digits = _digits_apart(limits, ends)
    value_digits = min(_digits_apart([case.value], ends), _MOST_DIGITS_OF_A_VALUE)
    spec = f".{max(limit_digits, value_digits)}g"
    finding = f"is {typeset(case.value, spec)}"
    interval = _interval(case.low, case.high, spec)
    return _check(worst, what, finding, interval, _failing_value(case, spec))


def _failing_value(case: _Case, spec: str) -> str:
    floor = typeset(case.floor, spec)
    ceiling = typeset(case.ceiling, spec)
    if case.floor == -np.inf:
        return f"A value above {ceiling}"
    if case.ceiling == np.inf:
        return f"A value below {floor}"
    return f"A value outside {floor} to {ceiling}"


def _room(value: Array, floor: Array, ceiling: Array) -> Array:
    """How far each value lies inside its limits. As limits differ, it is a share of their size."""
    distance = np.fmin(ceiling - value, value - floor)
    nearer_limit = np.fmin(np.abs(floor), np.abs(ceiling))
    size = np.where(np.isfinite(ceiling - floor), ceiling - floor, nearer_limit)
    has_size = np.isfinite(size) & (size > 0)
    return distance / np.where(has_size, size, 1)


def _trend(measured: object, what: str, cases: Names, *, should_fall: bool) -> Check:
    parts = [np.atleast_1d(part) for part in _decision_points(measured)]
    if not parts[0].size:
        return Check(None, _NOTHING)
    value, low, high = (part.reshape(-1, part.shape[-1]) for part in parts)
    curves = _Points(value, low, high)
    falling = curves if should_fall else _Points(-value, -high, -low)

    # A curve that clearly turns back is judged by that turn, and any other by its two ends.
    turns = [_clearest_rise(_Points(*curve)) for curve in zip(*falling, strict=True)]
    failing = np.array([turn is not None for turn in turns])
    if np.isnan(low).any() and not failing.any():
        return Check(None, _NOTHING)
    passing = falling.low[:, 0] > falling.high[:, -1]
    steps = [turn or _Step(0, -1) for turn in turns]
    pairs = zip(falling.value, steps, strict=True)
    drops = np.array([curve[step.start] - curve[step.end] for curve, step in pairs])
    worst = _worst(failing, passing, drops, cases, "curves")

    worst_curve = _Points(*(part[worst.place] for part in curves))
    finding, change = _describe_step(worst_curve, steps[worst.place])
    turn = "rise" if should_fall else "fall"
    where = " at any step" if value.shape[1] > 2 else ""
    return _check(worst, what, finding, change, f"A {turn}{where}")


def _describe_step(curve: _Points, step: _Step) -> tuple[str, str]:
    """Where the step goes, and its size with an interval, unless the values are exact."""
    first = curve.value[step.start]
    last = curve.value[step.end]
    spec = f".{_digits_apart([first], [last])}g"
    finding = f"goes from {typeset(first, spec)} to {typeset(last, spec)}"

    least = curve.low[step.end] - curve.high[step.start]
    most = curve.high[step.end] - curve.low[step.start]
    interval = _interval(least, most, "+.3g")
    change = f", a change of {typeset(last - first, '+.3g')}{interval}" if interval else ""
    return finding, change


def _clearest_rise(curve: _Points) -> _Step | None:
    """A rise is clear if a point's whole interval lies above that of an earlier point.

    Of all such pairs, this is the one whose intervals are furthest apart.
    """
    # Both arrays have an entry for each point but the first.
    lower_ends = curve.low[1:]
    lowest_earlier_top = np.fmin.accumulate(curve.high)[:-1]

    clear = np.flatnonzero(lower_ends > lowest_earlier_top)
    if not clear.size:
        return None

    distances = lower_ends[clear] - lowest_earlier_top[clear]
    end = 1 + clear[distances.argmax()]
    start = np.nanargmin(curve.high[:end])
    return _Step(int(start), int(end))


def _worst(
    failing: NDArray[np.bool_], passing: NDArray[np.bool_], room: Array, cases: Names, things: str
) -> _Worst:
    """Among the cases that set the outcome, the one whose value has least room."""
    passed: bool | None = True
    deciding = np.arange(room.size)
    if failing.any():
        passed = False
        deciding = np.flatnonzero(failing)
    elif not passing.all():
        passed = None
        deciding = np.flatnonzero(~passing)

    room = np.where(np.isnan(room), np.inf, room)
    place = int(deciding[room[deciding].argmin()])

    name = "" if cases is None else f" ({_case_names(cases, room.size, things)[place]})"
    if room.size == 1:
        phrase = name
    elif room[place] == room.min():
        phrase = f" in the least favourable of {room.size:,} {things}{name}"
    else:
        kind = "undecided one" if passed is None else "clear failure"
        phrase = f" in the worst {kind} among {room.size:,} {things}{name}"
    return _Worst(passed, place, float(room[place]), phrase)


def _case_names(cases: Iterable[object], count: int, things: str) -> list[object]:
    """The names may be flat, or nested as the values are."""
    names: list[object] = [cases] if isinstance(cases, str) else list(cases)
    if len(names) != count:
        names = list(np.array(names, dtype=object).ravel())
    if len(names) != count:
        raise InputError(f"cases has {len(names)} names, but there are {count} {things}.")
    return names


def _check(worst: _Worst, what: str, finding: str, uncertainty: str, failing: str) -> Check:
    reading = f"{what} {finding}"
    sentence = reading[0].upper() + reading[1:] + uncertainty + worst.phrase
    why = f"{sentence}. {failing} {_ENDINGS[worst.passed]}."
    return Check(worst.passed, why, reading, worst.room, case=worst.phrase, quantity=what)


def _digits_apart(these: Iterable[float], those: Iterable[float]) -> int:
    """Enough significant digits to tell these from those."""
    pairs = [(one, other) for one in these for other in those if one != other]
    for digits in range(3, 13):
        spec = f".{digits}g"
        if all(format(one, spec) != format(other, spec) for one, other in pairs):
            return digits
    return 3


def _interval(low: float, high: float, spec: str) -> str:
    if not low < high:
        return ""
    if np.isinf(high - low):
        return " (from samples that give no interval)"
    return f" ({DECIDING:.1%} interval {typeset(low, spec)} to {typeset(high, spec)})"
