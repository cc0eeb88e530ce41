"""The settings of the language-model experiment, and the units that they ask for."""

import math
from pathlib import PurePath
from string import ascii_uppercase
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from isotropy_icl.language.geometry import count_candidates
from isotropy_icl.language.prompts import TEMPLATE, Layout
from isotropy_icl.runs.experiment import Settings

PAPER_MODELS = (
    "meta-llama/Llama-3.2-1B-Instruct",
    "Qwen/Qwen2.5-3B-Instruct",
    "microsoft/Phi-3-mini-4k-instruct",
)
RECORDED_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
LARGE_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
# Against a model of 135 million weights, for estimates of the time left.
SLOWER = dict(zip(LARGE_MODELS, (2.5, 12), strict=True))
PAPER_PATTERNS = ((5, 5, 5, 5, 5, 5, 5), (9, 8, 6, 5, 4, 2, 1), (12, 9, 6, 4, 2, 1, 1))

# The checks take every fifth subset, and a tenth as many prompts.
_CHECK_EVERY = 5
_CHECK_SHARE = 0.1

Count = Annotated[int, Field(ge=1, le=100_000)]
Name = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, PurePath) else v)
]
# A shell makes it hard to type a line break.
Lines = Annotated[str, Field(min_length=1), AfterValidator(lambda v: v.replace("\\n", "\n"))]


class Design(Settings):
    """What the settings and a unit share. The defaults are appendix J.2's."""

    patterns: Annotated[tuple[tuple[Count, ...], ...], Field(min_length=1)] = PAPER_PATTERNS
    n_minority: Count | None = None  # the smallest classes, which are queried; None is all but 2
    n_prompts: Count = 200
    queries_per_context: Count = 1
    arrow: Name = "->"
    template: Lines | None = None  # one example, with {text} and {label}; None is the paper's line
    instruction: Lines | None = None
    chat_template: bool = False
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    seed: Annotated[int, Field(ge=0)] = 0

    @field_validator("patterns")
    @classmethod
    def _descending(cls, patterns: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        sizes = sorted({len(counts) for counts in patterns})
        if len(sizes) > 1 or sizes[0] < 2:
            raise ValueError(
                "all patterns must have one count for each of the same 2 or more classes, "
                f"but they have {' and '.join(map(str, sizes))}"
            )
        return tuple(tuple(sorted(counts, reverse=True)) for counts in patterns)

    @field_validator("template")
    @classmethod
    def _text_then_label(cls, template: str | None) -> str | None:
        if template and not (
            TEMPLATE.fullmatch(template)
            and template.count("{text}") == template.count("{label}") == 1
        ):
            raise ValueError("it needs {text} and then {label}, once each")
        return template

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.template and self.arrow != "->":
            raise ValueError("a template takes the place of the arrow, so give only one of them")
        return self

    @model_validator(mode="after")
    def _enough_classes(self) -> Self:
        if self.n_queried > self.n_classes:
            raise ValueError(
                f"n_minority is {self.n_minority}, but the patterns have {self.n_classes} classes"
            )
        return self

    @property
    def layout(self) -> Layout:
        return self.template or self.arrow

    @property
    def n_classes(self) -> int:
        return len(self.patterns[0])

    @property
    def n_queried(self) -> int:
        return self.n_minority or max(self.n_classes - 2, 1)

    @property
    def n_contexts(self) -> int:
        return math.ceil(self.n_prompts / self.queries_per_context)


class LlmSettings(Design):
    models: Annotated[tuple[Name, ...], Field(min_length=1)] = PAPER_MODELS
    words: Name | None = None  # a file of text and label; None is the WordNet table
    encoding: Name | None = None  # of that file; None detects it
    n_subsets: Count = 500  # or as many as pass the Frobenius filter, if that is fewer
    checked_models: tuple[Name, ...] = ()  # those that also get the checks
    n_checks: Annotated[int, Field(ge=0)] = 30


class LlmUnit(Design):
    """One model on one subset, or with ``subset`` of ``None`` its geometry of all classes."""

    model: str
    fingerprint: str | None = None  # of a model folder
    subset: int | None = None  # a place in the random order of subsets that pass the filter
    check: Literal["fresh_context", "float32", "letters", "pooling"] | None = None


PROFILES = {
    "paper": LlmSettings(),
    "recorded": LlmSettings(
        models=RECORDED_MODELS, checked_models=RECORDED_MODELS, queries_per_context=10
    ),
    "smoke": LlmSettings(
        models=RECORDED_MODELS[1:],
        checked_models=RECORDED_MODELS[1:],
        n_subsets=5,
        n_prompts=10,
        queries_per_context=10,
        dtype="float32",
    ),
}

# The recorded profile adds two larger models, in a design that one CPU core can afford.
REDUCED = LlmSettings(models=LARGE_MODELS, n_subsets=100, n_prompts=100, queries_per_context=25)


def studies(settings: LlmSettings) -> list[LlmSettings]:
    """Any change of a setting leaves the larger models out, so nobody gets them unasked."""
    return [settings, REDUCED] if settings == PROFILES["recorded"] else [settings]


def plan_units(
    settings: LlmSettings, n_labels: int, fingerprints: dict[str, str | None]
) -> list[LlmUnit]:
    """Checked models take turns of a few subsets, so a partial run has some of everything."""
    design = {name: getattr(settings, name) for name in Design.model_fields}
    n_subsets = min(settings.n_subsets, count_candidates(n_labels, settings.n_classes))
    turns: dict[tuple[int, int], list[LlmUnit]] = {}
    for index, (model, fingerprint) in enumerate(fingerprints.items()):
        geometry = LlmUnit(**design, model=model, fingerprint=fingerprint)
        checked = model in settings.checked_models
        turns[0, index] = [geometry]
        if checked and settings.n_checks:
            turns[0, index].append(geometry.model_copy(update={"check": "pooling"}))
        for first in range(0, n_subsets, _CHECK_EVERY):
            subsets = range(first, min(first + _CHECK_EVERY, n_subsets))
            units = [geometry.model_copy(update={"subset": subset}) for subset in subsets]
            if checked and first < _CHECK_EVERY * settings.n_checks:
                units += _checks(units[0])
            turns.setdefault((first if checked else 0, index), []).extend(units)
    return [unit for turn in sorted(turns) for unit in turns[turn]]


def _checks(unit: LlmUnit) -> list[LlmUnit]:
    """The unit again on a sample, without one of its two shortcuts, or with letters as labels."""
    sample = unit.model_copy(update={"n_prompts": math.ceil(_CHECK_SHARE * unit.n_prompts)})
    checks = []
    if unit.queries_per_context > 1:
        checks.append(
            sample.model_copy(update={"check": "fresh_context", "queries_per_context": 1})
        )
    if unit.dtype != "float32":
        checks.append(sample.model_copy(update={"check": "float32", "dtype": "float32"}))
    if unit.n_classes <= len(ascii_uppercase):
        checks.append(sample.model_copy(update={"check": "letters"}))
    return checks
