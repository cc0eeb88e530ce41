"""What the experiments on pretrained language models share.

Torch is imported only by the functions that compute, so that records are read without it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Protocol, TypeVar

import numpy as np
from pydantic import AfterValidator, Field

from isotropy_icl._checks import Array, Indices
from isotropy_icl.errors import InputError
from isotropy_icl.language.folders import Planned, fingerprint
from isotropy_icl.runs.experiment import Json, Record, Result, Settings
from isotropy_icl.tables import Words

if TYPE_CHECKING:
    import torch

    from isotropy_icl.language.model import LanguageModel
    from isotropy_icl.language.pretrained import Tokenizer
    from isotropy_icl.tasks.batch import Tasks

GPT2 = "openai-community/gpt2"
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1700M = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

SMALL_MODELS = (SMOL_135M, GPT2)
LARGE_MODELS = (SMOL_360M, SMOL_1700M)
PAPER_MODELS = (
    "meta-llama/Llama-3.2-1B-Instruct",
    "Qwen/Qwen2.5-3B-Instruct",
    "microsoft/Phi-3-mini-4k-instruct",
)
PAPER_PATTERNS = (
    (5, 5, 5, 5, 5, 5, 5),
    (9, 8, 6, 5, 4, 2, 1),
    (12, 9, 6, 4, 2, 1, 1),
)

# How far, in log-probability, rounding on other hardware may move one label against another.
ROUNDING = {"float32": 0.01, "bfloat16": 0.75}


def _descending(counts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(counts, reverse=True))


Count = Annotated[int, Field(ge=1, le=100_000)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Name, ...], Field(min_length=1)]
Pattern = Annotated[tuple[Count, ...], AfterValidator(_descending)]
Precision = Literal["float32", "bfloat16"]
Seed = Annotated[int, Field(ge=0)]


class ModelUnit(Planned, Protocol):
    """A unit that asks one model, in a precision of its own."""

    @property
    def dtype(self) -> Precision: ...


UnitT = TypeVar("UnitT", bound=ModelUnit)
InputsT = TypeVar("InputsT")


def check_patterns(patterns: Sequence[Sequence[int]], n_minority: int | None) -> int:
    """The number of classes, which all patterns must share."""
    sizes = sorted({len(counts) for counts in patterns})
    if len(sizes) > 1 or sizes[0] < 2:
        raise ValueError(
            "all patterns must have one count for each of the same 2 or more classes, "
            f"but they have {' and '.join(map(str, sizes))}"
        )

    n_classes = sizes[0]
    if n_minority and n_minority > n_classes:
        raise ValueError(f"n_minority is {n_minority}, but the patterns have {n_classes} classes")
    return n_classes


def count_queried(n_classes: int, n_minority: int | None) -> int:
    """How many of the smallest classes are asked about. The paper asks all but two."""
    return n_minority or max(n_classes - 2, 1)


def short_name(model: str) -> str:
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1]


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Names that fit a legend, unless two models would then share one.

    :param models: their names on Hugging Face, or their folders.
    :returns: each model's short name, under its full one.

    >>> from isotropy_icl.experiments.llm import short_names
    >>> short_names(["HuggingFaceTB/SmolLM2-135M-Instruct"])
    {'HuggingFaceTB/SmolLM2-135M-Instruct': 'SmolLM2-135M'}
    """
    names = {model: short_name(model).removesuffix("-Instruct") for model in models}
    if len(set(names.values())) < len(names):
        return {model: model for model in names}
    return names


def unit_fields(settings: Settings, shared: type[Settings], model: str) -> dict[str, Json]:
    """What all of one model's units have: the model, and the settings of the class ``shared``."""
    fields = settings.model_dump(include=set(shared.model_fields))
    return fields | {"model": model, "fingerprint": fingerprint(model)}


def load_model(unit: ModelUnit, device: torch.device, chat_template: bool = False) -> LanguageModel:
    """In the unit's precision, or in a finer one where the device would only emulate that."""
    from isotropy_icl.language import model, pretrained

    return model.held_model(unit, pretrained.fast_dtype(unit.dtype, device), device, chat_template)


def class_centres(
    unit: ModelUnit, words: Words, device: torch.device, chat_template: bool = False
) -> Array:
    """``[class, width]``: each class's mean input embedding, the same on every device."""
    from isotropy_icl.language import model, pretrained

    dtype = pretrained.fast_dtype(unit.dtype, device)
    if dtype == "float16":  # it would move the centres, and with them the choice of classes
        dtype = unit.dtype
    return model.held_model(unit, dtype, device, chat_template).centres(words.values())


def result(data: dict[str, Json], unit: ModelUnit, model: LanguageModel) -> Result:
    return Result(data, model.dtype, model_revision=unit.fingerprint or model.revision)


def behind_one_prompt(examples: Array, labels: Indices, queries: Array, answers: Indices) -> Tasks:
    """A task for each query, all with the same examples."""
    from isotropy_icl.tasks.batch import Tasks

    n_queries = len(queries)
    return Tasks(
        np.tile(examples, (n_queries, 1, 1)),
        np.tile(labels, (n_queries, 1)),
        query=queries,
        query_label=answers,
    )


def check_models(
    missing: Sequence[UnitT], longest_prompt: Callable[[Tokenizer], int]
) -> dict[UnitT, str]:
    """The units whose model cannot be fetched, with the reason. Too long a prompt is an error."""
    from isotropy_icl.language import pretrained

    skipped: dict[UnitT, str] = {}
    for model in dict.fromkeys(unit.model for unit in missing):
        try:
            config = pretrained.load_config(model)
            tokenizer = pretrained.load_tokenizer(model)
        except InputError as error:
            reason = f"Skipping {model}. {error}"
            skipped |= {unit: reason for unit in missing if unit.model == model}
        else:
            window = pretrained.context_window(config)
            pretrained.require_room(model, window, longest_prompt(tokenizer))
    return skipped


def cheap_to_verify(records: Sequence[Record[UnitT, InputsT]]) -> list[Record[UnitT, InputsT]]:
    """Without the shipped models that take gigabytes to fetch, unless there are no others."""
    small = [record for record in records if record.unit.model not in LARGE_MODELS]
    return small or list(records)


def one_record_a_model(records: Sequence[Record[UnitT, InputsT]]) -> list[Record[UnitT, InputsT]]:
    by_model = {record.unit.model: record for record in cheap_to_verify(records)}
    return list(by_model.values())


def shortfall(scores: Array, recorded: Indices | list[int], chosen_now: Indices) -> float:
    """How far, at worst, a recorded choice scores below today's, from ``[query, label]`` scores.

    A near tie may fall the other way on other hardware, so the choices need not be the same.
    """
    queries = np.arange(len(scores))
    behind = scores[queries, chosen_now] - scores[queries, recorded]
    return float(behind.max(initial=0))
