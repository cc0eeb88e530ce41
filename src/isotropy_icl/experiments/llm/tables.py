"""Tidy tables from the records of the language-model experiment.

A record holds, for each pattern, classes as indices into its ``classes``:

- for each context, ``order`` (the class that got each of the pattern's descending counts) and
  ``prior`` (each class's probability after the content-free query, in thousandths);
- for each prompt, the ``answer``, the ``predicted`` class, and the one ``corrected``.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special, stats

from isotropy_icl.experiments.llm.settings import LlmUnit
from isotropy_icl.runs.experiment import Record
from isotropy_icl.stats import Estimate

Records = Sequence[Record[LlmUnit]]

_CHOICES = ("answer", "predicted", "corrected")
_ACCURACY_COLUMNS = [
    *("model", "subset", "pattern", "stable_rank", "n_prompts", "accuracy", "accuracy_se"),
    *("corrected_accuracy", "n_wrong", "n_wrong_to_majority", "frobenius_norm", "classes"),
    *("counts", "n_contexts", "dtype"),
]


def short_name(model: str) -> str:
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1]


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Names that fit a legend, unless two models would then share one.

    >>> short_names(["HuggingFaceTB/SmolLM2-135M-Instruct"])
    {'HuggingFaceTB/SmolLM2-135M-Instruct': 'SmolLM2-135M'}
    """
    names = {model: short_name(model).removesuffix("-Instruct") for model in models}
    return names if len(set(names.values())) == len(names) else {model: model for model in names}


def accuracy_table(records: Records) -> pd.DataFrame:
    """One row a model, subset and pattern. Majority labels are those that are never queried."""
    rows = [
        _accuracy_row(record, pattern, outcomes)
        for record in records
        if not record.unit.check
        for pattern, outcomes in enumerate(record.data.get("patterns", []), start=1)
    ]
    return pd.DataFrame(rows, columns=_ACCURACY_COLUMNS)


def _accuracy_row(
    record: Record[LlmUnit], pattern: int, outcomes: dict[str, list[Any]]
) -> dict[str, Any]:
    unit, data = record.unit, record.data
    answer, predicted, corrected = (np.array(outcomes[name]) for name in _CHOICES)
    right, context = predicted == answer, np.arange(len(answer)) // unit.queries_per_context
    accuracy = Estimate.share(np.bincount(context, right), np.bincount(context))
    place = np.argsort(outcomes["order"], axis=1)[context, predicted]
    return {
        "model": unit.model,
        "subset": unit.subset,
        "pattern": pattern,
        "stable_rank": data["stable_rank"],
        "n_prompts": len(right),
        "accuracy": float(accuracy.value),
        "accuracy_se": round(float(accuracy.stderr), 5) if unit.n_contexts > 1 else np.nan,
        "corrected_accuracy": np.mean(corrected == answer),
        "n_wrong": np.sum(~right),
        "n_wrong_to_majority": np.sum(place < unit.n_classes - unit.n_queried),
        "frobenius_norm": data["frobenius_norm"],
        "classes": "|".join(data["classes"]),
        "counts": " ".join(map(str, unit.patterns[pattern - 1])),
        "n_contexts": unit.n_contexts,
        "dtype": record.provenance["precision"],
    }


def prompt_table(record: Record[LlmUnit]) -> pd.DataFrame:
    """The prompts behind one record of a subset, one row each.

    ``pattern`` counts from 1, and ``prompt`` is the text, before any chat template. Three columns
    hold labels: the right ``answer``, the one ``predicted``, and the one ``corrected`` by the
    prompt's prior.
    """
    from isotropy_icl.experiments.llm.experiment import _labelled, sample_contexts

    words = _labelled(record.unit, record.inputs, record.data["classes"])
    labels, parts = np.array(list(words)), []
    for pattern, outcomes in enumerate(record.data["patterns"], start=1):
        contexts = sample_contexts(record.unit, words, pattern)
        texts = [context.text + query for context in contexts for query in context.queries]
        chosen = {name: labels[outcomes[name]] for name in _CHOICES}
        parts.append(pd.DataFrame({"pattern": pattern, "prompt": texts, **chosen}))
    return pd.concat(parts, ignore_index=True)


class Trend(NamedTuple):
    """A row of Table 2, with a 95% interval for the slope. What is undefined is NaN."""

    slope: float = np.nan
    low: float = np.nan
    high: float = np.nan
    r: float = np.nan
    p_slope: float = np.nan
    rho: float = np.nan
    p_rho: float = np.nan


def trend(x: ArrayLike, y: ArrayLike) -> Trend:
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if len(x) < 3 or min(np.ptp(x), np.ptp(y)) <= 1e-9:
        return Trend()
    line = stats.linregress(x, y)
    # Rounded, so that equal differences of accuracies stay ties.
    ranks = stats.spearmanr(x, y.round(9))
    margin = stats.t.ppf(0.975, len(x) - 2) * line.stderr
    interval = line.slope - margin, line.slope + margin
    # SciPy's approximation gives 0 for a perfect order, which 2 of the n! orders have by chance.
    p_rho = max(ranks.pvalue, 2 / special.factorial(len(x)))
    return Trend(line.slope, *interval, line.rvalue, line.pvalue, ranks.statistic, p_rho)


def gap_table(table: pd.DataFrame) -> pd.DataFrame:
    """Accuracy under pattern 1 less that under each other pattern, on the same subset."""
    first = table.loc[table["pattern"] == 1, ["model", "subset", "accuracy"]]
    rest = table.loc[table["pattern"] > 1].merge(first, on=["model", "subset"], suffixes=("", "_1"))
    return rest[["model", "subset", "stable_rank", "classes"]].assign(
        pattern=[f"1-{number}" for number in rest["pattern"]],
        gap=rest["accuracy_1"] - rest["accuracy"],
    )


def trend_table(table: pd.DataFrame, outcome: str) -> pd.DataFrame:
    """The paper's Table 2 from ``accuracy``, or its Table 3 from a gap table's ``gap``."""
    rows = [
        (
            model,
            pattern,
            len(part),
            part[outcome].mean(),
            *trend(part["stable_rank"], part[outcome]),
        )
        for model, own in table.groupby("model", sort=False)
        for pattern, part in own.groupby("pattern", sort=False)
    ]
    return pd.DataFrame(rows, columns=["model", "pattern", "n_subsets", "mean", *Trend._fields])


def summary(records: Records) -> str:
    table = accuracy_table(records)
    sections = {
        "Accuracy against stable rank (the paper's Table 2)": trend_table(table, "accuracy"),
        "Loss to imbalance against stable rank (its Table 3)": trend_table(gap_table(table), "gap"),
    }
    lines = []
    for title, trends in sections.items():
        if len(trends):
            lines += [
                title,
                trends.to_string(index=False, float_format="{:.3g}".format, na_rep="-"),
                "",
            ]
    lines.append(
        "low and high bound the slope at 95%. They and the p-values take the subsets as "
        "independent,\nbut subsets share classes, so they overstate the evidence."
    )
    if (table.groupby("model")["stable_rank"].nunique() < 3).any():
        lines.append(
            "A trend needs 3 different stable ranks. For those, patterns need 3 or more classes, "
            "and the table more classes than that."
        )
    if n_empty := sum(not record.data["classes"] for record in records if not record.unit.check):
        lines.append(f"{n_empty} units are empty, since no more subsets pass the Frobenius filter.")
    return "\n".join(lines)
