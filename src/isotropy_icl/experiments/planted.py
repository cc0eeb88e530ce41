"""Geometry as a cause: a frozen language model classifies vectors whose spectrum we choose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, field_validator, model_validator

from isotropy_icl.experiments import _language
from isotropy_icl.experiments._language import Count, Name, Names, Precision, Seed
from isotropy_icl.language.prompts import Encoder
from isotropy_icl.runs import experiment
from isotropy_icl.runs.experiment import Comparison, Json, Record, Result, State
from isotropy_icl.stats import Estimate

if TYPE_CHECKING:  # reading records must not wait for torch
    import torch

    from isotropy_icl.language.pretrained import Tokenizer

REVISION = 1
CHAPTER = "planted"
CPU_WORKERS = 1  # each holds a whole model

_CELL = ("model", "spectrum", "stable_rank", "pattern", "scale", "study")
_CLASSIFIERS = ("language_model", "linear_attention", "nearest_mean")

Positive = Annotated[float, Field(gt=0, le=1e6)]
Pattern = Annotated[_language.Pattern, Field(max_length=26)]  # a letter a class


class _Design(experiment.Settings):
    """What the settings and a unit share."""

    dim: Count = 20
    signal: Positive = 48.0  # F/K, a centre's mean squared norm
    scale: Positive = 1.0  # the vectors' distance from the mean embedding, against the tokens'
    n_contexts: Count = 40
    queries_per_context: Annotated[int, Field(ge=1, le=500)] = 20
    n_minority: Count | None = None  # the smallest classes, which are queried; None is all but 2
    dtype: Precision = "bfloat16"
    seed: Seed = 0


class Settings(_Design):
    models: Names = _language.SMALL_MODELS + _language.LARGE_MODELS
    patterns: Annotated[tuple[Pattern, ...], Field(min_length=1)] = _language.PAPER_PATTERNS
    stable_ranks: Annotated[tuple[float, ...], Field(min_length=1)] = (1.2, 1.5, 2.0, 4.0, 7.0)
    flat_ranks: tuple[int, ...] = (1, 2, 3, 4, 5)
    spiked_only: tuple[Name, ...] = _language.LARGE_MODELS  # models that skip the flat spectra
    float32_models: tuple[Name, ...] = (_language.GPT2,)  # bfloat16 changes many of its answers
    # The side study: the first pattern at the lowest and highest stable rank, on fewer contexts.
    other_scales: tuple[Positive, ...] = (0.25, 0.5, 2.0, 4.0)
    n_scale_contexts: Count = 10

    @field_validator("stable_ranks", "flat_ranks", "other_scales")
    @classmethod
    def _ascending(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(values)))

    @model_validator(mode="after")
    def _fits_the_classes(self) -> Self:
        n_classes = _language.check_patterns(self.patterns, self.n_minority)
        for name in ("stable_ranks", "flat_ranks"):
            ranks = list(getattr(self, name))
            if not all(1 <= rank <= n_classes for rank in ranks):
                raise ValueError(
                    f"{name} is {ranks}, but with {n_classes} classes a rank "
                    f"is from 1 to {n_classes}"
                )
        if self.dim < n_classes:
            raise ValueError(f"dim is {self.dim}, but {n_classes} classes need at least as many")
        return self


PROFILES = {
    "paper": Settings(models=_language.PAPER_MODELS, n_contexts=200, n_scale_contexts=50),
    "recorded": Settings(),
    "smoke": Settings(
        models=(_language.GPT2,),
        patterns=((2, 2, 2), (4, 1, 1)),
        n_minority=2,
        stable_ranks=(1.2, 3.0),
        flat_ranks=(1, 3),
        other_scales=(2.0,),
        n_contexts=2,
        n_scale_contexts=2,
        queries_per_context=4,
    ),
}


class Unit(_Design):
    """One cell: a model, a spectrum, a pattern and a scale."""

    model: str
    fingerprint: str | None = None  # of a model folder
    study: Literal["main", "scale"] = "main"
    spectrum: Literal["spiked", "flat"] = "spiked"
    stable_rank: float
    pattern: int
    counts: tuple[int, ...]  # descending

    @property
    def n_queried(self) -> int:
        return _language.count_queried(len(self.counts), self.n_minority)


def units(settings: Settings, inputs: None) -> Iterator[Unit]:
    for model in settings.models:
        yield from _units_of(model, settings)


def _units_of(model: str, settings: Settings) -> Iterator[Unit]:
    """The extreme ranks come first, so that a partial run already shows the effect."""
    shared = _language.unit_fields(settings, _Design, model)
    if model in settings.float32_models:
        shared["dtype"] = "float32"

    def cell(rank: float, pattern: int, **changes: Json) -> Unit:
        counts = settings.patterns[pattern - 1]
        return Unit(**shared | changes, stable_rank=rank, pattern=pattern, counts=counts)

    ranks = settings.stable_ranks
    ends = (ranks[0], ranks[-1])
    patterns = range(1, len(settings.patterns) + 1)
    for rank, pattern in product([*ends, *ranks[1:-1]], patterns):
        yield cell(rank, pattern)

    n_contexts = min(settings.n_scale_contexts, settings.n_contexts)
    for scale, rank in product(settings.other_scales, ends):
        if scale != settings.scale:
            yield cell(rank, 1, study="scale", scale=scale, n_contexts=n_contexts)

    if model not in settings.spiked_only:
        for rank, pattern in product(settings.flat_ranks, patterns):
            yield cell(rank, pattern, spectrum="flat")


def label(unit: Unit) -> str:
    cell = f"{unit.spectrum}{unit.stable_rank:g} pattern{unit.pattern} scale{unit.scale:g}"
    return f"{_language.short_name(unit.model)} {cell}"


def check(missing: Sequence[Unit], inputs: None) -> dict[Unit, str]:
    from isotropy_icl.language.planting import Lines

    n_classes = len(missing[0].counts)
    n_examples = max(sum(unit.counts) for unit in missing)

    def longest_prompt(tokenizer: Tokenizer) -> int:
        encoder = Encoder(tokenizer, chat_template=False)
        return Lines(encoder, n_classes).length(n_examples)

    return _language.check_models(missing, longest_prompt)


def compute(
    unit: Unit, inputs: None, device: torch.device, saved: State | None
) -> Iterator[State | Result]:
    """For each context: the class ``predicted`` for each query, and each classifier's score."""
    from isotropy_icl.experiments._planted_tasks import class_logits, count_right

    model = _language.load_model(unit, device)
    n_tokens = 1 + 4 * sum(unit.counts) + 2 * unit.queries_per_context  # roughly, in a context
    step = max(1, model.runner.batch_tokens // n_tokens)

    predicted = saved.data if saved else []
    for start in range(len(predicted), unit.n_contexts, step):
        contexts = range(start, min(start + step, unit.n_contexts))
        predicted += class_logits(model, unit, contexts).argmax(axis=2).tolist()
        yield State(len(predicted) / unit.n_contexts, predicted)

    data = {"predicted": predicted, **count_right(unit, predicted)}
    yield _language.result(data, unit, model)


def verify(record: Record[Unit], device: torch.device) -> Iterator[Comparison]:
    from isotropy_icl.experiments._planted_tasks import class_logits, count_right

    unit = record.unit
    predicted = record.data["predicted"]
    for name, right in count_right(unit, predicted).items():
        yield Comparison(f"right answers of {name}", record.data[name], right, 0)

    first_contexts = range(min(2, unit.n_contexts))
    model = _language.load_model(unit, device)
    logits = np.concatenate(class_logits(model, unit, first_contexts))
    behind = _language.shortfall(logits, np.ravel(predicted[:2]), logits.argmax(axis=1))
    yield Comparison("logit of the model's choices", 0, behind, _language.ROUNDING[unit.dtype])


verify_sample = _language.one_record_a_model

_COLUMNS = (
    *_CELL,
    *("n_prompts", "accuracy", "accuracy_low", "accuracy_high"),
    *("linear_attention_accuracy", "nearest_mean_accuracy", "n_wrong", "n_wrong_to_majority"),
    *("n_contexts", "counts", "precision"),
)


def table(records: Sequence[Record[Unit]]) -> pd.DataFrame:
    """One row a cell. Its 95% interval takes only the contexts to be independent."""
    return pd.DataFrame([_row(record) for record in records], columns=_COLUMNS)


def _row(record: Record[Unit]) -> dict[str, object]:
    unit = record.unit
    data = record.data
    predicted = np.array(data["predicted"])
    accuracy = Estimate.share(data["language_model"], unit.queries_per_context)
    low, high = accuracy.interval()
    n_majority = len(unit.counts) - unit.n_queried

    return dict(unit) | {
        "n_prompts": predicted.size,
        "accuracy": float(accuracy.value),
        "accuracy_low": round(float(low), 5),
        "accuracy_high": round(float(high), 5),
        "linear_attention_accuracy": sum(data["linear_attention"]) / predicted.size,
        "nearest_mean_accuracy": sum(data["nearest_mean"]) / predicted.size,
        "n_wrong": predicted.size - sum(data["language_model"]),
        "n_wrong_to_majority": np.sum(predicted < n_majority),
        "counts": " ".join(map(str, unit.counts)),
        "precision": record.provenance["precision"],
    }


def context_table(records: Sequence[Record[Unit]]) -> pd.DataFrame:
    """Each classifier's accuracy on the queries of each context.

    :param records: the ``records`` of ``load_results("planted")``.
    :returns: a row for each context of each record, with its settings as in ``export planted``. The
        classifiers' columns are ``language_model``, ``linear_attention`` and ``nearest_mean``. Rows
        with the same ``context`` come from the same draws, so their differences are paired.

    >>> from isotropy_icl.experiments import load_results, planted
    >>> contexts = planted.context_table(load_results("planted").records[:1])
    >>> len(contexts), list(contexts)[-4:]
    (40, ['context', 'language_model', 'linear_attention', 'nearest_mean'])
    """
    rows = []
    for record in records:
        unit = record.unit
        cell = [getattr(unit, name) for name in _CELL]
        for context in range(unit.n_contexts):
            n_right = [record.data[name][context] for name in _CLASSIFIERS]
            accuracies = [n / unit.queries_per_context for n in n_right]
            rows.append([*cell, context, *accuracies])
    return pd.DataFrame(rows, columns=[*_CELL, "context", *_CLASSIFIERS])


def summary(records: Sequence[Record[Unit]]) -> str:
    main = table(records).query("study == 'main'")
    grid = main.pivot(index=["model", "spectrum", "stable_rank"], columns="pattern")["accuracy"]
    shown = grid.to_string(float_format="{:.2f}".format)
    return f"Accuracy, on {main['n_prompts'].min():,} prompts a cell:\n{shown}"
