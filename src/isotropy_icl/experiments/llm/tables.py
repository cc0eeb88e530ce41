"""Tidy tables from the records of the language-model experiment.

A record holds, for each pattern, classes as indices into its ``classes``:

- for each context, ``order`` (the class that got each of the pattern's descending counts) and
  ``prior`` (each class's probability after the content-free query, in thousandths);
- for each prompt, the ``answer``, the ``predicted`` class, and the one ``corrected``.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl.experiments.llm.settings import LlmUnit
from isotropy_icl.language.geometry import Subsets
from isotropy_icl.language.trends import Trend, mean_and_error, trend
from isotropy_icl.runs.experiment import Record

Records = Sequence[Record[LlmUnit]]

_LABELLED = ("answer", "predicted", "corrected")
_ACCURACY_COLUMNS = [
    *("model", "subset", "pattern", "stable_rank", "n_prompts", "accuracy", "accuracy_se"),
    *("corrected_accuracy", "n_wrong", "n_wrong_to_majority", "frobenius_norm", "classes"),
    *("counts", "n_contexts", "dtype"),
]
_CHECK_COLUMNS = [
    *("model", "check", "subset", "pattern", "n_prompts", "n_right", "n_right_again", "n_same")
]
_TREND_COLUMNS = ["model", "pattern", "n_subsets", "mean", *Trend._fields]


def short_name(model: str) -> str:
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1]


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Names that fit a legend, unless two models would then share one.

    >>> short_names(["HuggingFaceTB/SmolLM2-135M-Instruct"])
    {'HuggingFaceTB/SmolLM2-135M-Instruct': 'SmolLM2-135M'}
    """
    names = {model: short_name(model).removesuffix("-Instruct") for model in models}
    return names if len(set(names.values())) == len(names) else {model: model for model in names}


def _patterns(
    records: Records, check: str | None
) -> Iterator[tuple[Record[LlmUnit], int, dict[str, Any]]]:
    """Each pattern of each record: its lists as arrays, with ``context`` and each class's rank."""
    for record in records:
        if record.unit.check == check:
            for number, lists in enumerate(record.data.get("patterns", []), start=1):
                found = {name: np.array(values) for name, values in lists.items()}
                found["context"] = (
                    np.arange(len(found["answer"])) // record.unit.queries_per_context
                )
                found["rank"] = found["order"].argsort(axis=1)
                yield record, number, found


def accuracy_table(records: Records, check: str | None = None) -> pd.DataFrame:
    """One row a model, subset and pattern. Majority labels are those that are never queried."""
    rows = []
    for record, number, found in _patterns(records, check):
        unit, data = record.unit, record.data
        right = found["predicted"] == found["answer"]
        rank = found["rank"][found["context"], found["predicted"]]
        accuracy, error = mean_and_error(right, found["context"])
        rows.append(
            {
                "model": unit.model,
                "subset": unit.subset,
                "pattern": number,
                "stable_rank": data["stable_rank"],
                "n_prompts": len(right),
                "accuracy": accuracy,
                "accuracy_se": round(error, 5),
                "corrected_accuracy": np.mean(found["corrected"] == found["answer"]),
                "n_wrong": np.sum(~right),
                "n_wrong_to_majority": np.sum(rank < unit.n_classes - unit.n_queried),
                "frobenius_norm": data["frobenius_norm"],
                "classes": "|".join(data["classes"]),
                "counts": " ".join(map(str, unit.patterns[number - 1])),
                "n_contexts": unit.n_contexts,
                "dtype": record.provenance["precision"],
            }
        )
    return pd.DataFrame(rows, columns=_ACCURACY_COLUMNS)


def prompt_table(records: Records, check: str | None = None) -> pd.DataFrame:
    """One row a prompt. Each of ``answer``, ``predicted`` and ``corrected`` is a label, with its
    ``_count`` of demonstrations and its ``_rank`` in the pattern, 0 for the largest."""
    codes = _label_codes(records)
    parts = []
    for record, number, found in _patterns(records, check):
        context, counts = found["context"], np.array(record.unit.patterns[number - 1])
        labels = np.array([codes[label] for label in record.data["classes"]])
        part = {"prompt": np.arange(len(context)), "context": context}
        for name in _LABELLED:
            rank = found["rank"][context, found[name]]
            part |= {name: labels[found[name]], f"{name}_count": counts[rank], f"{name}_rank": rank}
        parts.append((record.unit, number, part))
    return _stack(parts, codes)


def check_table(records: Records) -> pd.DataFrame:
    """One row a repeated model, subset and pattern, on as many prompts as the check asked.

    Of ``n_prompts``, ``n_right`` were right in the run and ``n_right_again`` in the check, and
    ``n_same`` got one answer in both.
    """
    main = {
        (record.unit.model, record.unit.subset): record.data.get("patterns")
        for record in records
        if not record.unit.check
    }
    rows = []
    for record in records:
        unit = record.unit
        if unit.check and (first := main.get((unit.model, unit.subset))):
            for number, again in enumerate(record.data.get("patterns", []), start=1):
                n, before = unit.n_prompts, first[number - 1]
                pairs = [
                    (before["predicted"][:n], before["answer"][:n]),
                    (again["predicted"], again["answer"]),
                    (again["predicted"], before["predicted"][:n]),
                ]
                counts = [np.equal(*pair).sum() for pair in pairs]
                rows.append((unit.model, unit.check, unit.subset, number, n, *counts))
    return pd.DataFrame(rows, columns=_CHECK_COLUMNS)


def printed_tables() -> pd.DataFrame:
    """The values that the paper prints in its Tables 2 and 3, each from 500 subsets."""
    return pd.read_csv(Path(__file__).with_name("printed.csv"))


def _label_codes(records: Records) -> dict[str, int]:
    labels = sorted({label for record in records for label in record.data["classes"]})
    return {label: code for code, label in enumerate(labels)}


def _stack(parts: list[tuple[LlmUnit, int, dict[str, Any]]], codes: dict[str, int]) -> pd.DataFrame:
    """Joined as arrays and categories, since the full design has 600,000 prompts."""
    keys = pd.DataFrame(
        [(unit.model, unit.subset, number) for unit, number, _ in parts],
        columns=["model", "subset", "pattern"],
    )
    if not parts:
        return keys
    keys["model"] = pd.Categorical(keys["model"], keys["model"].unique())
    table = keys.loc[keys.index.repeat([len(part["context"]) for *_, part in parts])]
    columns: dict[str, Any] = {
        name: np.concatenate([part[name] for *_, part in parts]) for name in parts[0][2]
    }
    for name in _LABELLED:
        columns[name] = pd.Categorical.from_codes(columns[name], pd.Index(codes))
    return table.reset_index(drop=True).assign(**columns)


def centres(records: Records) -> dict[str, pd.DataFrame]:
    """Each model's inner products of the class centres, about their mean."""
    return {
        record.unit.model: pd.DataFrame(record.data["gram"], *[record.data["classes"]] * 2)
        for record in records
        if record.unit.subset is None and not record.unit.check
    }


def pooled_centres(records: Records) -> dict[tuple[str, str], Array]:
    """The same inner products for each checked model and each other way to pool a word's tokens."""
    return {
        (record.unit.model, pooling): np.array(gram)
        for record in records
        for pooling, gram in record.data.get("pooled", {}).items()
    }


def subset_members(records: Records, model: str) -> Subsets:
    """``[subset, class]`` in the order of the model's rows, as indices into its ``centres``."""
    return np.array(
        [
            [list(record.inputs).index(label) for label in record.data["classes"]]
            for record in records
            if record.unit.model == model and not record.unit.check and "patterns" in record.data
        ]
    )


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
    return pd.DataFrame(rows, columns=_TREND_COLUMNS)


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
