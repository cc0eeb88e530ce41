"""A few sentences on what would lower the error most."""

from typing import Any

from isotropy_icl._checks import Numbers
from isotropy_icl.diagnosis.geometry import PREPROCESSING
from isotropy_icl.diagnosis.table import diagnose
from isotropy_icl.stats import Estimate

_MORE = "twice the examples"


def advise(
    x: Any, y: Any, counts: Numbers, query_class: Numbers | None, n_tasks: int, seed: int
) -> list[str]:
    """Try each remedy alone, from linear attention on the raw data, and then every combination."""
    errors: dict[tuple[str, str], Estimate] = {}
    for how in PREPROCESSING:
        found = diagnose(x, y, counts, query_class, n_tasks, seed, preprocess=how)
        errors |= {(rule, how): found.errors[row] for row, rule in enumerate(found["rule"])}
        if how == "raw":
            doubling = found.predicted_with(2, seed)[0] - found.predicted_with(1, seed)[0]
        del found  # it holds a copy of the data
    start = errors["linear_attention", "raw"]
    alone = {
        "centring": errors["linear_attention", "centred"],
        "averaging": errors["count_normalized", "raw"],
        "whitening": errors["linear_attention", "whitened"],
    }
    measured = ", ".join(f"{name} gives {error:.2f}" for name, error in alone.items())
    alone[_MORE] = Estimate(min(max(start.value + doubling, 0), 1), start.stderr)
    rule, how = min(errors, key=lambda key: errors[key].value)
    return [
        f"Linear attention on the raw data errs {start:.2f}.",
        f"Taken alone, {measured}, and {_MORE} would give about {alone[_MORE].value:.2f}.",
        _most_helpful(start, alone),
        f"Of all rules and preprocessings, {rule} on the {how} data errs least: "
        f"{errors[rule, how]:.2f}.",
    ]


def _most_helpful(start: Estimate, remedies: dict[str, Estimate]) -> str:
    def clearly_below(one: Estimate, other: Estimate) -> bool:
        return bool((other - one).interval()[0] > 0)

    ranked = sorted(remedies, key=lambda name: remedies[name].value)
    helpful = [name for name in ranked if clearly_below(remedies[name], start)]
    if not helpful:
        return "None of these clearly helps."
    close = [name for name in helpful if not clearly_below(remedies[helpful[0]], remedies[name])]
    tie = ", which are too close to tell apart" if close[1:] else ""
    return f"What would help most: {' or '.join(close)}{tie}."
