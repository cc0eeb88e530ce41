"""Geometry as a cause: a frozen language model classifies vectors whose spectrum we choose."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError
from isotropy_icl.experiments import llm
from isotropy_icl.experiments.llm import LARGE_MODELS, Count, Name
from isotropy_icl.language import pretrained
from isotropy_icl.language.model import held_model
from isotropy_icl.language.planting import Lines, VectorPrompt, letter_logits
from isotropy_icl.language.prompts import Encoder
from isotropy_icl.runs import experiment
from isotropy_icl.runs.experiment import Comparison, Record, Result, State
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.sampling import haar_frames, sample_centers
from isotropy_icl.tasks.spectra import flat_spectrum, spiked_spectrum

REVISION = 1
CPU_WORKERS = 1  # each holds a whole model

GPT2 = "openai-community/gpt2"

_CELL = ["model", "spectrum", "stable_rank", "pattern", "scale", "study"]
_CLASSIFIERS = ("language_model", "linear_attention", "nearest_mean")
_CENTRES, _ISOMETRY, _LETTERS, _ORDER, _EXAMPLES, _QUERIES = range(6)  # random streams

Positive = Annotated[float, Field(gt=0, le=1e6)]
Pattern = Annotated[llm.Pattern, Field(max_length=26)]  # a letter a class
Classes = NDArray[np.int64]  # places in the pattern, so 0 is the largest class


class _Design(experiment.Settings):
    """What the settings and a unit share."""

    dim: Count = 20
    signal: Positive = 48.0  # F/K, a centre's mean squared norm
    scale: Positive = 1.0  # the vectors' distance from the mean embedding, against the tokens'
    n_contexts: Count = 40
    queries_per_context: Annotated[int, Field(ge=1, le=500)] = 20
    n_minority: Count | None = None  # the smallest classes, which are queried; None is all but 2
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    seed: Annotated[int, Field(ge=0)] = 0


class Settings(_Design):
    models: Annotated[tuple[Name, ...], Field(min_length=1)] = llm.RECORDED_MODELS + LARGE_MODELS
    patterns: Annotated[tuple[Pattern, ...], Field(min_length=1)] = llm.PAPER_PATTERNS
    stable_ranks: Annotated[tuple[float, ...], Field(min_length=1)] = (1.2, 1.5, 2.0, 4.0, 7.0)
    flat_ranks: tuple[int, ...] = (1, 2, 3, 4, 5)
    spiked_only: tuple[Name, ...] = LARGE_MODELS  # models that skip the flat spectra
    float32_models: tuple[Name, ...] = (GPT2,)  # bfloat16 changes many of its predictions
    # The side study: the first pattern at the lowest and highest stable rank, on fewer contexts.
    other_scales: tuple[Positive, ...] = (0.25, 0.5, 2.0, 4.0)
    n_scale_contexts: Count = 10

    @field_validator("stable_ranks", "flat_ranks", "other_scales")
    @classmethod
    def _ascending(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(values)))

    @model_validator(mode="after")
    def _fits_the_classes(self) -> Self:
        n_classes = llm.check_patterns(self.patterns, self.n_minority)
        for name in ("stable_ranks", "flat_ranks"):
            if not all(1 <= rank <= n_classes for rank in getattr(self, name)):
                raise ValueError(
                    f"{name} is {list(getattr(self, name))}, but with {n_classes} classes a rank "
                    f"is from 1 to {n_classes}"
                )
        if self.dim < n_classes:
            raise ValueError(f"dim is {self.dim}, but {n_classes} classes need at least as many")
        return self


PROFILES = {
    "paper": Settings(models=llm.PAPER_MODELS, n_contexts=200, n_scale_contexts=50),
    "recorded": Settings(),
    "smoke": Settings(
        models=(GPT2,),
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
        return self.n_minority or max(len(self.counts) - 2, 1)


def units(settings: Settings, inputs: None) -> Iterator[Unit]:
    """The extreme ranks come first, so that a partial run already shows the effect."""
    ranks, patterns = settings.stable_ranks, range(1, len(settings.patterns) + 1)
    ends, n_contexts = (ranks[0], ranks[-1]), min(settings.n_scale_contexts, settings.n_contexts)
    for model in settings.models:
        cells: list[Any] = [(*cell, {}) for cell in product([*ends, *ranks[1:-1]], patterns)]
        for scale, rank in product(settings.other_scales, ends):
            if scale != settings.scale:
                cells.append(
                    (rank, 1, {"study": "scale", "scale": scale, "n_contexts": n_contexts})
                )
        if model not in settings.spiked_only:
            cells += product(settings.flat_ranks, patterns, [{"spectrum": "flat"}])
        shared = settings.model_dump(include=set(_Design.model_fields))
        shared |= {"model": model, "fingerprint": pretrained.fingerprint(model)}
        if model in settings.float32_models:
            shared["dtype"] = "float32"
        for rank, pattern, changes in cells:
            counts = settings.patterns[pattern - 1]
            yield Unit(**shared | changes, stable_rank=rank, pattern=pattern, counts=counts)


def label(unit: Unit) -> str:
    cell = f"{unit.spectrum}{unit.stable_rank:g} pattern{unit.pattern} scale{unit.scale:g}"
    return f"{llm.short_name(unit.model)} {cell}"


def check(missing: Sequence[Unit], inputs: None) -> dict[Unit, str]:
    def longest(tokenizer: Any) -> int:
        lines = Lines(Encoder(tokenizer, chat_template=False), len(missing[0].counts))
        return lines.length(max(sum(unit.counts) for unit in missing))

    return llm.check_models(missing, longest)


class Episode(NamedTuple):
    """A task from Definition 1, with its examples shuffled, and with many queries."""

    centres: Array  # [class, dim]
    examples: Array  # [example, dim]
    labels: Classes  # [example]
    queries: Array  # [query, dim]
    answers: Classes  # [query]
    letters: Classes  # [class]: the letter that names it, 0 for A


def draw_episode(unit: Unit, context: int) -> Episode:
    """Context ``i`` has the same draws in every cell and for every model."""
    counts, n_classes = np.array(unit.counts), len(unit.counts)
    energy = n_classes * unit.signal
    if unit.spectrum == "flat":
        spectrum = flat_spectrum(n_classes, int(unit.stable_rank), energy)
    else:
        spectrum = spiked_spectrum(n_classes, unit.stable_rank, energy)
    generator = _generator(unit, context, _CENTRES)
    centres = sample_centers(torch.from_numpy(spectrum), unit.dim, 1, generator)[0].numpy()

    # A class's j-th example has the same noise, and the same neighbours, in every pattern.
    grid = (counts.max(), n_classes)
    used = np.arange(counts.max())[:, None] < counts
    order = _stream(unit, context, _ORDER).random(grid)[used].argsort()
    examples = centres + _stream(unit, context, _EXAMPLES).normal(size=(*grid, unit.dim))

    # The small classes take turns.
    turns = context * unit.queries_per_context + np.arange(unit.queries_per_context)
    answers = n_classes - 1 - turns % unit.n_queried
    noise = _stream(unit, context, _QUERIES).normal(size=(len(answers), unit.dim))
    return Episode(
        centres,
        examples[used][order],
        used.nonzero()[1][order],
        centres[answers] + noise,
        answers,
        _stream(unit, context, _LETTERS).permutation(n_classes),
    )


def draw_embedding(unit: Unit, context: int, width: int, spread: float) -> Array:
    """``[dim, width]``: an isometry, stretched so that inputs are ``scale * spread`` long."""
    isometry = haar_frames(1, width, unit.dim, _generator(unit, context, _ISOMETRY))[0].numpy()
    return isometry.T * unit.scale * spread / np.sqrt(unit.signal + unit.dim)


def baselines(episode: Episode) -> dict[str, Classes]:
    """The predictions of linear attention with W = I, and of the nearest class mean."""
    members = episode.labels == np.arange(len(episode.letters))[:, None]
    sums = members @ episode.examples
    means = sums / members.sum(axis=1, keepdims=True)
    return {
        "linear_attention": (episode.queries @ sums.T).argmax(axis=1),
        "nearest_mean": np.linalg.norm(episode.queries[:, None] - means, axis=2).argmin(axis=1),
    }


def _stream(unit: Unit, context: int, part: int) -> np.random.Generator:
    return np.random.default_rng([part, context, unit.seed])


def _generator(unit: Unit, context: int, part: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(int(_stream(unit, context, part).integers(2**32)))


def compute(
    unit: Unit, inputs: None, device: torch.device, saved: State | None
) -> Iterator[State | Result]:
    """For each context: the class ``predicted`` for each query, and each classifier's score."""
    model = held_model(unit, pretrained.fast_dtype(unit.dtype, device), device)
    predicted = saved.data if saved else []
    n_tokens = 1 + 4 * sum(unit.counts) + 2 * unit.queries_per_context  # roughly, in a context
    step = max(1, model.runner.batch_tokens // n_tokens)
    for start in range(len(predicted), unit.n_contexts, step):
        some = range(start, min(start + step, unit.n_contexts))
        predicted += class_logits(unit, some, device).argmax(axis=2).tolist()
        yield State(len(predicted) / unit.n_contexts, predicted)
    data = {"predicted": predicted, **_count_right(unit, predicted)}
    yield Result(data, model.dtype, model_revision=unit.fingerprint or model.revision)


def class_logits(unit: Unit, indices: Sequence[int], device: torch.device) -> Array:
    """``[context, query, class]``: the model's logit for each class's letter."""
    model = held_model(unit, pretrained.fast_dtype(unit.dtype, device), device)
    mean, spread = model.embedding_moments
    if unit.dim > len(mean):
        raise InputError(f"dim is {unit.dim}, but {unit.model!r} embeds tokens in {len(mean)}.")
    episodes, prompts = [draw_episode(unit, index) for index in indices], []
    for index, episode in zip(indices, episodes, strict=True):
        embedding = draw_embedding(unit, index, len(mean), spread)
        examples, queries = mean + episode.examples @ embedding, mean + episode.queries @ embedding
        prompts.append(VectorPrompt(examples, episode.letters[episode.labels], queries))
    logits = letter_logits(model, Lines(model.encoder, len(unit.counts)), prompts)
    return np.array([row[:, each.letters] for row, each in zip(logits, episodes, strict=True)])


def _count_right(unit: Unit, predicted: list[list[int]]) -> dict[str, list[int]]:
    right: dict[str, list[int]] = {name: [] for name in _CLASSIFIERS}
    for index, by_model in enumerate(predicted):
        episode = draw_episode(unit, index)
        for name, chosen in {"language_model": by_model, **baselines(episode)}.items():
            right[name].append(int(np.sum(episode.answers == chosen)))
    return right


def verify(record: Record, device: torch.device) -> Iterator[Comparison]:
    unit, predicted = record.unit, record.data["predicted"]
    for name, right in _count_right(unit, predicted).items():
        yield Comparison(f"right answers of {name}", record.data[name], right, 0)
    # Near ties may fall the other way, so a recorded choice need only be nearly the best.
    chosen = np.array(predicted[:2])
    logits = class_logits(unit, range(len(chosen)), device)
    shortfall = logits.max(axis=2) - np.take_along_axis(logits, chosen[..., None], 2)[..., 0]
    yield Comparison("logit of the model's choices", 0, shortfall.max(), llm.ROUNDING[unit.dtype])


def verify_sample(records: Sequence[Record]) -> list[Record]:
    """One cell a model. The two shipped ones that take gigabytes to fetch only if alone."""
    small = [record for record in records if record.unit.model not in LARGE_MODELS]
    return list({record.unit.model: record for record in small or records}.values())


def table(records: Sequence[Record]) -> pd.DataFrame:
    """One row a cell. Its 95% interval takes only the contexts to be independent."""
    columns = [*_CELL, "n_prompts", "accuracy", "accuracy_low", "accuracy_high"]
    columns += ["linear_attention_accuracy", "nearest_mean_accuracy", "n_wrong"]
    columns += ["n_wrong_to_majority", "n_contexts", "counts", "precision"]
    return pd.DataFrame([dict(record.unit) | _row(record) for record in records], columns=columns)


def _row(record: Record) -> dict[str, Any]:
    unit, data = record.unit, record.data
    predicted, right = np.array(data["predicted"]), data["language_model"]
    accuracy = Estimate.share(right, unit.queries_per_context)
    low, high = accuracy.interval()
    return {
        "n_prompts": predicted.size,
        "accuracy": float(accuracy.value),
        "accuracy_low": round(float(low), 5),
        "accuracy_high": round(float(high), 5),
        **{f"{name}_accuracy": sum(data[name]) / predicted.size for name in _CLASSIFIERS},
        "n_wrong": predicted.size - sum(right),
        "n_wrong_to_majority": np.sum(predicted < len(unit.counts) - unit.n_queried),
        "counts": " ".join(map(str, unit.counts)),
        "precision": record.provenance["precision"],
    }


def context_table(records: Sequence[Record]) -> pd.DataFrame:
    """One row a cell and context, with each classifier's accuracy on that context's queries.

    The cell is named as in ``export planted``. The classifiers are ``language_model``,
    ``linear_attention`` and ``nearest_mean``. Rows with the same ``context`` come from the same
    draws, so their differences are paired.
    """
    rows = [
        [*(getattr(record.unit, name) for name in _CELL), context]
        + [record.data[name][context] / record.unit.queries_per_context for name in _CLASSIFIERS]
        for record in records
        for context in range(record.unit.n_contexts)
    ]
    return pd.DataFrame(rows, columns=[*_CELL, "context", *_CLASSIFIERS])


def summary(records: Sequence[Record]) -> str:
    main = table(records).query("study == 'main'")
    grid = main.pivot(index=["model", "spectrum", "stable_rank"], columns="pattern")["accuracy"]
    shown = grid.to_string(float_format="{:.2f}".format)
    return f"Accuracy, on {main['n_prompts'].min():,} prompts a cell:\n{shown}"
