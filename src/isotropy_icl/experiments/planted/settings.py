"""The settings of the planted-geometry experiment, and the units that they ask for."""

from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from isotropy_icl.experiments.llm.settings import (
    LARGE_MODELS,
    PAPER_MODELS,
    PAPER_PATTERNS,
    Count,
    Name,
)
from isotropy_icl.language.pretrained import fingerprint
from isotropy_icl.runs.experiment import Settings

GPT2 = "openai-community/gpt2"
SMALL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", GPT2)

Positive = Annotated[float, Field(gt=0, le=1e6)]
Counts = Annotated[tuple[Count, ...], Field(min_length=2, max_length=26)]  # a letter a class


class Design(Settings):
    """What the settings and a unit share."""

    dim: Count = 20
    signal: Positive = 48.0  # F/K, a centre's mean squared norm
    scale: Positive = 1.0  # the vectors' distance from the mean embedding, against the tokens'
    n_contexts: Count = 40
    queries_per_context: Annotated[int, Field(ge=1, le=500)] = 20
    n_minority: Count | None = None  # the smallest classes, which are queried; None is all but 2
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    seed: Annotated[int, Field(ge=0)] = 0


class PlantedSettings(Design):
    models: Annotated[tuple[Name, ...], Field(min_length=1)] = SMALL_MODELS + LARGE_MODELS
    patterns: Annotated[tuple[Counts, ...], Field(min_length=1)] = PAPER_PATTERNS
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
        n_classes, *others = sorted({len(counts) for counts in self.patterns})
        if others:
            raise ValueError(f"patterns have {n_classes} and {others[0]} classes, but must agree")
        for name in ("stable_ranks", "flat_ranks"):
            if not all(1 <= rank <= n_classes for rank in getattr(self, name)):
                raise ValueError(
                    f"{name} is {list(getattr(self, name))}, but with {n_classes} classes a rank "
                    f"is from 1 to {n_classes}"
                )
        if (self.n_minority or 0) > n_classes:
            raise ValueError(f"n_minority is {self.n_minority}, but there are {n_classes} classes")
        if self.dim < n_classes:
            raise ValueError(f"dim is {self.dim}, but {n_classes} classes need at least as many")
        return self


class PlantedUnit(Design):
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


PROFILES = {
    "paper": PlantedSettings(models=PAPER_MODELS, n_contexts=200, n_scale_contexts=50),
    "recorded": PlantedSettings(),
    "smoke": PlantedSettings(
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


def plan_units(settings: PlantedSettings) -> list[PlantedUnit]:
    return [unit for model in dict.fromkeys(settings.models) for unit in _cells(settings, model)]


def _cells(settings: PlantedSettings, model: str) -> Iterator[PlantedUnit]:
    """The extreme ranks come first, so that a partial run already shows the effect."""
    shared = {name: getattr(settings, name) for name in Design.model_fields}
    shared |= {"model": model, "fingerprint": fingerprint(model)}
    if model in settings.float32_models:
        shared["dtype"] = "float32"

    def cell(rank: float, pattern: int, **changes: Any) -> PlantedUnit:
        counts = tuple(sorted(settings.patterns[pattern - 1], reverse=True))
        return PlantedUnit(**shared | changes, stable_rank=rank, pattern=pattern, counts=counts)

    ranks, patterns = settings.stable_ranks, range(1, len(settings.patterns) + 1)
    ends = sorted({ranks[0], ranks[-1]})
    for rank, pattern in product([*ends, *ranks[1:-1]], patterns):
        yield cell(rank, pattern)
    n_contexts = min(settings.n_scale_contexts, settings.n_contexts)
    for scale, rank in product(settings.other_scales, ends):
        if scale != settings.scale:
            yield cell(rank, 1, study="scale", scale=scale, n_contexts=n_contexts)
    if model not in settings.spiked_only:
        for rank, pattern in product(settings.flat_ranks, patterns):
            yield cell(rank, pattern, spectrum="flat")
