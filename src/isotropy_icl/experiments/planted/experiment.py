"""Geometry as a cause: a frozen language model classifies vectors whose spectrum we choose."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.llm.settings import LARGE_MODELS, SLOWER
from isotropy_icl.experiments.llm.tables import short_name
from isotropy_icl.experiments.planted import tables
from isotropy_icl.experiments.planted.episodes import baselines, draw_embedding, draw_episode
from isotropy_icl.experiments.planted.settings import (
    PROFILES,
    PlantedSettings,
    PlantedUnit,
    plan_units,
)
from isotropy_icl.language.pretrained import require_unchanged
from isotropy_icl.runs.experiment import Comparison, Context, Experiment, Record, Result, State

if TYPE_CHECKING:
    from isotropy_icl.language.model import LanguageModel

_VERIFIED_CONTEXTS = 2
# How far rounding on other hardware may move one label's logit against another's.
_ROUNDING = {"float32": 0.01, "bfloat16": 0.75}


class Planted(Experiment[PlantedSettings, PlantedUnit]):
    name = "planted"
    revision = 1
    unit_type = PlantedUnit

    def settings(self, profile: str) -> PlantedSettings:
        return PROFILES[profile]

    def units(self, settings: PlantedSettings) -> list[PlantedUnit]:
        return plan_units(settings)

    def label(self, unit: PlantedUnit) -> str:
        cell = f"{unit.spectrum}{unit.stable_rank:g} pattern{unit.pattern} scale{unit.scale:g}"
        return f"{short_name(unit.model)} {cell}"

    def check(self, settings: PlantedSettings, units: Sequence[PlantedUnit]) -> None:
        from isotropy_icl.language import planting, pretrained, prompts

        for model in dict.fromkeys(unit.model for unit in units):
            window = pretrained.context_window(pretrained.load_config(model))
            encoder = prompts.Encoder(pretrained.load_tokenizer(model), chat_template=False)
            lines = planting.Lines(encoder, len(settings.patterns[0]))
            length = lines.length(max(map(sum, settings.patterns)))
            if window and length > window:
                raise InputError(
                    f"A prompt has up to {length:,} tokens, but the window of {model!r} is "
                    f"{window:,}. Use smaller counts in patterns, or another model."
                )

    def compute(self, unit: PlantedUnit, context: Context) -> Result:
        model, *_ = _load(unit, context)
        state = context.restore()
        predicted = state.data["predicted"] if state else []
        step = max(1, model.runner.batch_tokens // _rough_tokens(unit))
        while (done := len(predicted)) < unit.n_contexts:
            some = range(done, min(done + step, unit.n_contexts))
            predicted += class_logits(unit, some, context).argmax(axis=2).tolist()
            context.progress(len(predicted) / unit.n_contexts)
            if context.save_due():
                context.save(State({}, {"predicted": predicted}))
        data = {"predicted": predicted, **_count_right(unit, predicted)}
        return Result(
            data, precision=model.dtype, model_revision=unit.fingerprint or model.revision
        )

    def verify(self, record: Record[PlantedUnit], context: Context) -> Iterator[Comparison]:
        unit, predicted = record.unit, record.data["predicted"]
        for name, right in _count_right(unit, predicted).items():
            yield Comparison(f"right answers of {name}", record.data[name], right, 0)
        # Near ties may fall the other way, so a recorded choice need only be nearly the best.
        chosen = np.array(predicted[:_VERIFIED_CONTEXTS])
        logits = class_logits(unit, range(len(chosen)), context)
        shortfall = logits.max(axis=2) - np.take_along_axis(logits, chosen[..., None], 2)[..., 0]
        yield Comparison("logit of the model's choices", 0, shortfall.max(), _ROUNDING[unit.dtype])

    def verify_sample(self, records: Sequence[Record[PlantedUnit]]) -> list[Record[PlantedUnit]]:
        """One cell a model. The two shipped ones that take gigabytes to fetch only if alone."""
        small = [record for record in records if record.unit.model not in LARGE_MODELS]
        return list({record.unit.model: record for record in small or records}.values())

    def table(self, records: Sequence[Record[PlantedUnit]]) -> pd.DataFrame:
        return tables.cell_table(records)

    def summary(self, records: Sequence[Record[PlantedUnit]]) -> str:
        return tables.summary(records)

    def cost(self, unit: PlantedUnit) -> float:
        a_token = (1e-3 if unit.dtype == "bfloat16" else 2e-3) * SLOWER.get(unit.model, 1)
        return unit.n_contexts * _rough_tokens(unit) * a_token


EXPERIMENT = Planted()


def class_logits(unit: PlantedUnit, indices: Sequence[int], context: Context) -> Array:
    """``[context, query, class]``: the model's logit for each class's letter."""
    from isotropy_icl.language.planting import Lines, VectorPrompt, letter_logits

    model, mean, spread = _load(unit, context)
    if unit.dim > len(mean):
        raise InputError(f"dim is {unit.dim}, but {unit.model!r} embeds tokens in {len(mean)}.")
    episodes, prompts = [draw_episode(unit, index) for index in indices], []
    for index, episode in zip(indices, episodes, strict=True):
        embedding = draw_embedding(unit, index, len(mean), spread)
        examples, queries = mean + episode.examples @ embedding, mean + episode.queries @ embedding
        prompts.append(VectorPrompt(examples, episode.letters[episode.labels], queries))
    logits = letter_logits(model, Lines(model.encoder, len(unit.counts)), prompts)
    return np.array([row[:, each.letters] for row, each in zip(logits, episodes, strict=True)])


def _count_right(unit: PlantedUnit, predicted: list[list[int]]) -> dict[str, list[int]]:
    right: dict[str, list[int]] = {name: [] for name in tables.CLASSIFIERS}
    for index, by_model in enumerate(predicted):
        episode = draw_episode(unit, index)
        for name, chosen in {"language_model": by_model, **baselines(episode)}.items():
            right[name].append(int(np.sum(episode.answers == chosen)))
    return right


def _rough_tokens(unit: PlantedUnit) -> int:
    return 1 + 4 * sum(unit.counts) + 2 * unit.queries_per_context


_loaded: dict[tuple[Any, ...], tuple["LanguageModel", Array, float]] = {}


def _load(unit: PlantedUnit, context: Context) -> tuple["LanguageModel", Array, float]:
    """The model, and the mean and spread of its embeddings. A worker holds one at a time."""
    from isotropy_icl.language import model, planting, pretrained

    key = (unit.model, unit.fingerprint, unit.dtype, context.device)
    if key not in _loaded:
        _loaded.clear()
        require_unchanged(unit.model, unit.fingerprint)
        dtype = pretrained.fast_dtype(unit.dtype, context.device)
        loaded = model.LanguageModel(unit.model, dtype, context.device, chat_template=False)
        _loaded[key] = loaded, *planting.embedding_moments(loaded)
    return _loaded[key]
