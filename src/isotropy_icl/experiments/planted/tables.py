"""Tidy tables from the records of the planted-geometry experiment.

A record holds, for each context, the model's ``predicted`` class of each query, as a place in the
pattern, and how many queries each classifier got right.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from isotropy_icl.experiments.planted.settings import PlantedUnit
from isotropy_icl.runs.experiment import Record
from isotropy_icl.stats.estimates import Estimate

Records = Sequence[Record[PlantedUnit]]

CLASSIFIERS = ("language_model", "linear_attention", "nearest_mean")

_CELL = ["model", "spectrum", "stable_rank", "pattern", "scale", "study"]
_CELL_COLUMNS = [
    *(*_CELL, "n_prompts", "accuracy", "accuracy_low", "accuracy_high"),
    *("linear_attention_accuracy", "nearest_mean_accuracy", "n_wrong", "n_wrong_to_majority"),
    *("n_contexts", "counts", "precision"),
]


def cell_table(records: Records) -> pd.DataFrame:
    """One row a cell. Its 95% interval takes only the contexts to be independent."""
    rows = []
    for record in records:
        unit, data = record.unit, record.data
        predicted, right = np.array(data["predicted"]), data["language_model"]
        accuracy = Estimate.share(right, unit.queries_per_context)
        low, high = accuracy.interval()
        rows.append(
            {
                **unit.model_dump(),
                "n_prompts": predicted.size,
                "accuracy": float(accuracy.value),
                "accuracy_low": round(float(low), 5),
                "accuracy_high": round(float(high), 5),
                **{f"{name}_accuracy": sum(data[name]) / predicted.size for name in CLASSIFIERS},
                "n_wrong": predicted.size - sum(right),
                "n_wrong_to_majority": np.sum(predicted < len(unit.counts) - unit.n_queried),
                "counts": " ".join(map(str, unit.counts)),
                "precision": record.provenance["precision"],
            }
        )
    return pd.DataFrame(rows, columns=_CELL_COLUMNS)


def context_table(records: Records) -> pd.DataFrame:
    """One row a cell and context, with each classifier's accuracy on that context's queries.

    The cell is named as in ``export planted``. The classifiers are ``language_model``,
    ``linear_attention`` and ``nearest_mean``. Rows with the same ``context`` come from the same
    draws, so their differences are paired.
    """
    rows = [
        [*(getattr(record.unit, name) for name in _CELL), context]
        + [record.data[name][context] / record.unit.queries_per_context for name in CLASSIFIERS]
        for record in records
        for context in range(record.unit.n_contexts)
    ]
    return pd.DataFrame(rows, columns=[*_CELL, "context", *CLASSIFIERS])


def summary(records: Records) -> str:
    main = cell_table(records).query("study == 'main'")
    grid = main.pivot(index=["model", "spectrum", "stable_rank"], columns="pattern")["accuracy"]
    shown = grid.to_string(float_format="{:.2f}".format)
    return f"Accuracy, on {main['n_prompts'].min():,} prompts a cell:\n{shown}"
