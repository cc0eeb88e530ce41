"""Appendix J.2: how a pretrained language model's accuracy depends on the stable rank."""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.llm import tables as llm_tables
from isotropy_icl.experiments.llm.inputs import study_words
from isotropy_icl.experiments.llm.settings import (
    PROFILES,
    REDUCED,
    SLOWER,
    LlmSettings,
    LlmUnit,
    plan_units,
    studies,
)
from isotropy_icl.language import geometry, prompts
from isotropy_icl.language.pretrained import fingerprint, require_unchanged
from isotropy_icl.language.words import Words
from isotropy_icl.runs.experiment import Comparison, Context, Experiment, Record, Result, State

if TYPE_CHECKING:
    from isotropy_icl.language.model import Decoded, LanguageModel

# A step is what an interruption can lose. On a GPU it must also fill several batches.
_CONTEXTS_A_STEP = {"cpu": 20, "cuda": 600}
_VERIFIED_CONTEXTS = 2
# How far, in log-probability, rounding on other hardware may move one label against another.
_ROUNDING = {"float32": 0.01, "float16": 0.75, "bfloat16": 0.75}


class Llm(Experiment[LlmSettings, LlmUnit]):
    name = "llm"
    revision = 1
    unit_type = LlmUnit

    def settings(self, profile: str) -> LlmSettings:
        return PROFILES[profile]

    def inputs(self, settings: LlmSettings) -> Words:
        return study_words(settings)

    def units(self, settings: LlmSettings) -> list[LlmUnit]:
        n_labels = len(self.inputs(settings))
        return [
            unit
            for study in studies(settings)
            for unit in plan_units(study, n_labels, {m: fingerprint(m) for m in study.models})
        ]

    def label(self, unit: LlmUnit) -> str:
        part = "centres" if unit.subset is None else f"subset{unit.subset:03}"
        return f"{llm_tables.short_name(unit.model)} {part} {unit.check or ''}".strip()

    def check(self, settings: LlmSettings, units: Sequence[LlmUnit]) -> None:
        from isotropy_icl.language import pretrained

        words = self.inputs(settings)
        for model in dict.fromkeys(unit.model for unit in units):
            window = pretrained.context_window(pretrained.load_config(model))
            encoder = prompts.Encoder(pretrained.load_tokenizer(model), settings.chat_template)
            lengths = prompts.longest_prompts(
                words, settings.patterns, settings.layout, encoder, settings.instruction
            )
            if window and max(lengths) > window:
                raise InputError(
                    f"A prompt of pattern {np.argmax(lengths) + 1} can reach {max(lengths):,} "
                    f"tokens, but the window of {model!r} is {window:,}. Use smaller counts, "
                    "shorter texts or another model: cutting a prompt would change its counts."
                )

    def compute(self, unit: LlmUnit, context: Context) -> Result:
        model, gram = _load(unit, context)
        if unit.subset is None:
            data: dict[str, Any] = {"classes": list(context.inputs), "gram": gram}
            if unit.check == "pooling":
                data["pooled"] = _pooled_grams(model, context.inputs)
        else:
            data = _choose_subset(unit, context.inputs, gram)
            if data["classes"]:
                words = _labelled(unit, context.inputs, data["classes"])
                data["patterns"] = _outcomes(unit, words, model, context)
        return Result(
            data, precision=model.dtype, model_revision=unit.fingerprint or model.revision
        )

    def verify(self, record: Record[LlmUnit], context: Context) -> Iterator[Comparison]:
        unit, data = record.unit, record.data
        model, gram = _load(unit, context)
        if unit.subset is None:
            yield Comparison("centres' inner products", data["gram"], gram, 1e-6 * gram.max())
            if unit.check == "pooling":
                for name, own in _pooled_grams(model, context.inputs).items():
                    yield Comparison(
                        f"pooling by {name}", data["pooled"][name], own, 1e-3 * own.max()
                    )
            return
        chosen = _choose_subset(unit, context.inputs, gram)
        yield Comparison("choice of classes", 1, chosen["classes"] == data["classes"], 0)
        if not data["classes"] or chosen["classes"] != data["classes"]:
            return
        yield Comparison("stable rank", data["stable_rank"], chosen["stable_rank"], 1e-5)
        words = _labelled(unit, context.inputs, data["classes"])
        for number, recorded in enumerate(data["patterns"], start=1):
            contexts = sample_contexts(unit, words, number)
            answers = [answer for each in contexts for answer in each.answers]
            yield Comparison(f"pattern {number}'s queries", recorded["answer"], answers, 0)
            # Near ties may fall the other way, so a recorded choice need only be nearly the best.
            shortfalls = []
            for index, decoded in enumerate(
                _decode(model, unit, words, contexts[:_VERIFIED_CONTEXTS])
            ):
                rows = np.arange(len(decoded.predicted) - 1)
                at = index * unit.queries_per_context + rows
                for name, scores, best in _choices(decoded):
                    shortfalls += list(
                        scores[rows, best] - scores[rows, np.take(recorded[name], at)]
                    )
            worst, allowed = max(0, *shortfalls), _ROUNDING[unit.dtype]
            yield Comparison(f"log-probability of pattern {number}'s choices", 0, worst, allowed)

    def verify_sample(self, records: Sequence[Record[LlmUnit]]) -> list[Record[LlmUnit]]:
        """Each model's centres, and one of its subsets. The larger ones only if alone."""
        main = [record for record in records if record.data["classes"] and not record.unit.check]
        main = [record for record in main if record.unit.model not in REDUCED.models] or main
        return list({(each.unit.model, each.unit.subset is None): each for each in main}.values())

    def table(self, records: Sequence[Record[LlmUnit]]) -> pd.DataFrame:
        return llm_tables.accuracy_table(records)

    def summary(self, records: Sequence[Record[LlmUnit]]) -> str:
        return llm_tables.summary(records)

    def cost(self, unit: LlmUnit) -> float:
        if unit.subset is None:
            return 2.0
        n_lines = sum(map(sum, unit.patterns)) * unit.n_contexts
        n_tokens = 5.4 * n_lines + 3.4 * unit.n_prompts * len(unit.patterns)
        a_token = 1.2e-3 if unit.dtype == "bfloat16" else 2.5e-3
        return n_tokens * a_token * SLOWER.get(unit.model, 1)


EXPERIMENT = Llm()


def sample_contexts(unit: LlmUnit, words: Words, pattern: int) -> list[prompts.Context]:
    """The unit's prompts for a pattern, counted from 1. Fewer prompts are a prefix of more."""
    counts, size = unit.patterns[pattern - 1], unit.queries_per_context
    rng = np.random.default_rng([unit.seed, unit.subset or 0, size, pattern])
    contexts = []
    for start in range(0, unit.n_prompts, size):
        drawn = prompts.sample_context(
            words, counts, unit.n_queried, size, unit.layout, rng, unit.instruction
        )
        left = unit.n_prompts - start
        contexts.append(drawn._replace(queries=drawn.queries[:left], answers=drawn.answers[:left]))
    return contexts


def _labelled(unit: LlmUnit, words: Words, classes: Sequence[str]) -> Words:
    """A subset's words, under the labels that its prompts show."""
    labels = ascii_uppercase if unit.check == "letters" else classes
    return {label: words[name] for label, name in zip(labels, classes, strict=False)}


_loaded: dict[tuple[object, ...], tuple["LanguageModel", Words, Array]] = {}


def _load(unit: LlmUnit, context: Context) -> tuple["LanguageModel", Array]:
    """The model and its centres' Gram matrix. A worker holds one model at a time."""
    from isotropy_icl.language.model import LanguageModel
    from isotropy_icl.language.pretrained import fast_dtype

    key = (unit.model, unit.fingerprint, unit.dtype, unit.chat_template, context.device)
    if key not in _loaded or _loaded[key][1] != context.inputs:
        _loaded.clear()
        require_unchanged(unit.model, unit.fingerprint)
        dtype = fast_dtype(unit.dtype, context.device)
        # Passing through float16 would move the centres, and with them the choice of subsets.
        exact = unit.dtype if dtype == "float16" else dtype
        model = LanguageModel(unit.model, exact, context.device, unit.chat_template)
        gram = geometry.gram_matrix(model.centres(context.inputs.values()))
        if dtype != exact:
            del model
            model = LanguageModel(unit.model, dtype, context.device, unit.chat_template)
        _loaded[key] = model, context.inputs, gram
    return _loaded[key][0], _loaded[key][2]


def _pooled_grams(model: "LanguageModel", words: Words) -> dict[str, Array]:
    """The centres' Gram matrix under other ways to make one vector of a word."""
    table = model.runner.model.get_input_embeddings().weight
    centres = {"after a space": model.centres([f" {w}" for w in own] for own in words.values())}
    split = [model.encoder.word_tokens(own) for own in words.values()]
    for name, place in (("first token", 0), ("last token", -1)):
        rows = (table[[tokens[place] for tokens in own]] for own in split)
        centres[name] = np.array([own.bfloat16().cpu().double().mean(0).numpy() for own in rows])
    return {name: geometry.gram_matrix(own) for name, own in centres.items()}


def _choose_subset(unit: LlmUnit, words: Words, gram: Array) -> dict[str, Any]:
    """No classes if fewer subsets pass the filter, which is known only once the model is loaded."""
    chosen = geometry.sampled_subsets(gram, unit.n_classes, unit.seed)[unit.subset :][:1]
    if not len(chosen):
        return {"classes": []}
    (stable_rank,), (norm,) = geometry.subset_geometry(gram, chosen)
    return {
        "classes": [list(words)[k] for k in chosen[0]],
        "stable_rank": round(float(stable_rank), 6),
        "frobenius_norm": float(f"{norm:.7g}"),
    }


def _decode(
    model: "LanguageModel", unit: LlmUnit, words: Words, contexts: Sequence[prompts.Context]
) -> list["Decoded"]:
    """Each context's queries, and last the content-free one."""
    content_free = prompts.query_text(prompts.CONTENT_FREE, unit.layout)
    labels = [prompts.label_text(label, unit.layout) for label in words]
    return model.decode([(each.text, [*each.queries, content_free]) for each in contexts], labels)


def _choices(decoded: "Decoded") -> list[tuple[str, Array, Any]]:
    """Scores and chosen labels, as decoded and after dividing by the content-free answer."""
    scores, prior = decoded.log_probs[:-1], decoded.log_probs[-1]
    return [
        ("predicted", scores, decoded.predicted[:-1]),
        ("corrected", scores - prior, (scores - prior).argmax(axis=1)),
    ]


def _outcomes(
    unit: LlmUnit, words: Words, model: "LanguageModel", context: Context
) -> list[dict[str, list[Any]]]:
    names = ("order", "prior", "answer", "predicted", "corrected")
    state = context.restore()
    outcomes = state.data["patterns"] if state else [{n: [] for n in names} for _ in unit.patterns]
    queue = [
        (outcome, each)
        for number, outcome in enumerate(outcomes, start=1)
        for each in sample_contexts(unit, words, number)
    ]
    size = _CONTEXTS_A_STEP[context.device.type]
    if context.device.type == "cpu":
        size = min(size, unit.n_contexts)  # the recorded batches, which rounding depends on
    for start in range(sum(len(outcome["order"]) for outcome in outcomes), len(queue), size):
        some = queue[start : start + size]
        answers = _decode(model, unit, words, [each for _, each in some])
        for (outcome, each), decoded in zip(some, answers, strict=True):
            outcome["order"].append(each.order)
            outcome["prior"].append([round(1000 * p) for p in np.exp(decoded.log_probs[-1])])
            outcome["answer"] += each.answers
            for name, _, chosen in _choices(decoded):
                outcome[name] += chosen.tolist()
        context.progress((start + len(some)) / len(queue))
        if context.save_due():
            context.save(State({}, {"patterns": outcomes}))
    return outcomes
