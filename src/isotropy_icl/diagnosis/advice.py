"""Four cures for linear attention, each measured alone, and which of them helps most."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from isotropy_icl.diagnosis.dataset import Dataset
from isotropy_icl.diagnosis.preprocessing import PREPROCESSING
from isotropy_icl.diagnosis.scores import RULES
from isotropy_icl.diagnosis.trial import TooFewRows, Trial
from isotropy_icl.stats import Estimate

_SUMS = RULES.index("linear_attention")
_AVERAGES = RULES.index("count_normalized")


class Errors(NamedTuple):
    """Errors on the queries that the user asks about, and on those of the largest class."""

    asked: Estimate
    majority: Estimate | None  # None if there is no majority, or no row left to ask it about

    def of_rule(self, rule: int) -> "Errors":
        majority = None if self.majority is None else self.majority[rule]
        return Errors(self.asked[rule], majority)

    def __str__(self) -> str:
        if self.majority is None:
            return f"{self.asked:.3f}"
        return f"{self.asked:.3f}, and {self.majority:.3f} on the majority"


def advise(data: Dataset, queried: list[int], n_tasks: int, seed: int) -> list[str]:
    """Start from linear attention on the raw data. Try each cure, and then every combination."""
    found = {how: _measure(data, queried, n_tasks, seed, how) for how in PREPROCESSING}
    start = found["raw"].of_rule(_SUMS)
    cures = {
        "averaging": found["raw"].of_rule(_AVERAGES),
        "centring": found["centred"].of_rule(_SUMS),
        "whitening": found["whitened"].of_rule(_SUMS),
    }

    untried = []
    try:
        doubled = _measure(replace(data, counts=2 * data.counts), queried, n_tasks, seed, "raw")
        cures["twice the examples"] = doubled.of_rule(_SUMS)
    except TooFewRows:
        untried.append("There are too few rows to try twice the examples.")

    return [
        f"With linear attention on the raw data: {start}.",
        *(f"With {name}: {errors}." for name, errors in cures.items()),
        *untried,
        _most_helpful(start.asked, {name: errors.asked for name, errors in cures.items()}),
        _best_of_all(found),
    ]


def _measure(data: Dataset, queried: list[int], n_tasks: int, seed: int, how: str) -> Errors:
    """The episodes are those of `diagnose`, so an error that both report is the same number."""
    trial = Trial(data, queried, n_tasks, seed, how)
    asked = trial.errors(queried)

    majority = np.flatnonzero(data.counts == data.counts.max())
    if len(majority) == len(data.counts):
        return Errors(asked, None)

    if not np.isin(majority, trial.episodes.query_label).all():
        del trial  # it holds a copy of the rows
        try:
            trial = Trial(data, majority, n_tasks, seed, how)
        except TooFewRows:
            return Errors(asked, None)
    return Errors(asked, trial.errors(majority))


def _most_helpful(start: Estimate, cures: dict[str, Estimate]) -> str:
    ranked = sorted(cures, key=lambda name: cures[name].value)
    helpful = [name for name in ranked if _clearly_below(cures[name], start)]
    if not helpful:
        return "None of these clearly helps."

    best = cures[helpful[0]]
    close = [name for name in helpful if not _clearly_below(best, cures[name])]
    if len(close) == 1:
        return f"What would help most: {close[0]}."
    return f"What would help most: {' or '.join(close)}, which are too close to tell apart."


def _clearly_below(one: Estimate, other: Estimate) -> bool:
    low, _ = (other - one).interval()
    return bool(low > 0)


def _best_of_all(found: dict[str, Errors]) -> str:
    how = min(found, key=lambda name: found[name].asked.value.min())
    rule = int(found[how].asked.value.argmin())
    return (
        f"Of all rules and preprocessings, {RULES[rule]} on the {how} data erred least: "
        f"{found[how].of_rule(rule)}."
    )
