"""What the command adds to the table: the cures, measured, and a figure."""

from collections.abc import Mapping
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from isotropy_icl.diagnosis.rows import PREPROCESSING, TooFewRows, as_classes
from isotropy_icl.diagnosis.table import RULES, Diagnosis, Trial
from isotropy_icl.stats import Estimate


def advise(x: Any, y: Any, counts: Any, queried: list[int], n_tasks: int, seed: int) -> list[str]:
    """Try each cure alone, from linear attention on the raw data, and then every combination."""
    x, members = as_classes(x, y)
    sizes = np.array(list(counts.values()) if isinstance(counts, Mapping) else counts)
    majority = np.flatnonzero(sizes == sizes.max())
    asked = [*queried, *np.setdiff1d(majority, queried)]

    def measure(counts: Any, how: str) -> Estimate:  # [all queries or the majority's, rule]
        trial = Trial(x, members, counts, asked, max(n_tasks, len(sizes) + len(asked)), seed, how)
        return Estimate.of([trial.errors(queried), trial.errors(majority)])

    def stated(errors: Estimate) -> str:
        cost = f", and {errors[1]:.2f} on the majority" if np.ptp(sizes) else ""
        return f"{errors[0]:.2f}{cost}"

    found = {how: measure(counts, how) for how in PREPROCESSING}
    start, cures = found["raw"][:, 0], {"averaging": found["raw"][:, 1]}
    cures |= {"centring": found["centred"][:, 0], "whitening": found["whitened"][:, 0]}
    twice = dict(zip(counts, 2 * sizes, strict=True)) if isinstance(counts, Mapping) else 2 * sizes
    try:
        cures["twice the examples"], untried = measure(twice, "raw")[:, 0], []
    except TooFewRows:
        untried = ["There are too few rows to try twice the examples."]
    how = min(found, key=lambda how: found[how].value[0].min())
    rule = found[how].value[0].argmin()
    return [
        f"Linear attention on the raw data errs {stated(start)}.",
        *(f"With {name}: {stated(errors)}." for name, errors in cures.items()),
        *untried,
        _most_helpful(start[0], {name: errors[0] for name, errors in cures.items()}),
        f"Of all rules and preprocessings, {RULES[rule]} on the {how} data erred least: "
        f"{stated(found[how][:, rule])}.",
    ]


def _most_helpful(start: Estimate, cures: dict[str, Estimate]) -> str:
    def clearly_below(one: Estimate, other: Estimate) -> bool:
        return bool((other - one).interval()[0] > 0)

    ranked = sorted(cures, key=lambda name: cures[name].value)
    helpful = [name for name in ranked if clearly_below(cures[name], start)]
    if not helpful:
        return "None of these clearly helps."
    close = [name for name in helpful if not clearly_below(cures[helpful[0]], cures[name])]
    tie = ", which are too close to tell apart" if close[1:] else ""
    return f"What would help most: {' or '.join(close)}{tie}."


def draw(found: Diagnosis, title: str) -> Figure:
    figure = Figure(figsize=(9, 2.4 + 0.3 * len(found)), dpi=150, layout="constrained")
    errors, spectrum = figure.subplots(1, 2, width_ratios=[3, 2])
    places = np.arange(len(found))
    reach = abs(found[["low", "high"]].to_numpy().T - found["measured"].to_numpy())
    errors.barh(places - 0.27, found["measured"], 0.27, xerr=reach, label="measured, 95% interval")
    errors.barh(places, found["predicted"], 0.27, label="predicted")
    errors.barh(places + 0.27, found["isotropic"], 0.27, label="isotropic")
    names = found.filter(["label", "rule"]).astype(str).agg(": ".join, axis=1)
    errors.set_yticks(places, names, parse_math=False)
    errors.set(xlabel="error rate", ylim=(len(found) - 0.5, -0.5))
    figure.legend(loc="outside lower left", ncols=3, frameon=False)
    spectrum.plot(np.arange(len(found.spectrum)) + 1, found.spectrum, ".-", clip_on=False)
    spectrum.set(xlabel=f"index (stable rank {found.stable_rank:.2f})", ylim=(0, None))
    spectrum.set(ylabel="singular value of the centres")
    spectrum.locator_params("x", integer=True)
    figure.suptitle(fill(title, 100), fontsize="medium", parse_math=False)
    return figure
