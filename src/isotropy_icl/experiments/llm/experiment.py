"""Appendix J.2: how a pretrained language model's accuracy depends on the stable rank."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.llm import tables as llm_tables
from isotropy_icl.experiments.llm.settings import PROFILES, LlmSettings, LlmUnit, plan_units
from isotropy_icl.language import geometry, prompts, wordnet
from isotropy_icl.language.folders import fingerprint
from isotropy_icl.language.words import Words, read_words
from isotropy_icl.runs.experiment import Comparison, Context, Experiment, Record, Result, State

if TYPE_CHECKING:
    from isotropy_icl.language.model import Decoded, LanguageModel

_CONTEXTS_A_STEP = 20
_VERIFIED_CONTEXTS = 2
# How far, in log-probability, rounding on other hardware may move one label against another.
_ROUNDING = {"float32": 0.01, "bfloat16": 0.75}


class Llm(Experiment[LlmSettings, LlmUnit]):
    name = "llm"
    revision = 1
    unit_type = LlmUnit

    def settings(self, profile: str) -> LlmSettings:
        return PROFILES[profile]

    def inputs(self, settings: LlmSettings) -> Words:
        words = read_words(settings.words or wordnet.TABLE)
        _check_words(settings, words)
        return words

    def units(self, settings: LlmSettings) -> list[LlmUnit]:
        fingerprints = {model: fingerprint(model) for model in settings.models}
        return plan_units(settings, len(self.inputs(settings)), fingerprints)

    def label(self, unit: LlmUnit) -> str:
        part = "centres" if unit.subset is None else f"subset{unit.subset:03}"
        return f"{llm_tables.short_name(unit.model)} {part} {unit.check or ''}".strip()

    def check(self, settings: LlmSettings, units: Sequence[LlmUnit]) -> None:
        from isotropy_icl.language import pretrained, tokens

        words = self.inputs(settings)
        for model in dict.fromkeys(unit.model for unit in units):
            window = pretrained.context_window(pretrained.load_config(model))
            encoder = tokens.Encoder(pretrained.load_tokenizer(model), settings.chat_template)
            lengths = prompts.longest_prompts(words, settings.patterns, settings.arrow, encoder)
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
        else:
            data = _choose_subset(unit, context.inputs, gram)
            if data["classes"]:
                words = {label: context.inputs[label] for label in data["classes"]}
                data["patterns"] = _outcomes(unit, words, model, context)
        return Result(data, precision=unit.dtype, model_revision=model.revision)

    def verify(self, record: Record[LlmUnit], context: Context) -> Iterator[Comparison]:
        unit, data = record.unit, record.data
        model, gram = _load(unit, context)
        if unit.subset is None:
            yield Comparison("centres' inner products", data["gram"], gram, 1e-6 * gram.max())
            return
        chosen = _choose_subset(unit, context.inputs, gram)
        yield Comparison("choice of classes", 1, chosen["classes"] == data["classes"], 0)
        if not data["classes"] or chosen["classes"] != data["classes"]:
            return
        yield Comparison("stable rank", data["stable_rank"], chosen["stable_rank"], 1e-5)
        words = {label: context.inputs[label] for label in data["classes"]}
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
        """Each model's centres, and one of its subsets."""
        main = [record for record in records if record.data["classes"] and not record.unit.check]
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
        return n_tokens * (1.2e-3 if unit.dtype == "bfloat16" else 2.5e-3)

    def memory(self, unit: LlmUnit) -> float:
        from isotropy_icl.language import pretrained

        # Loading holds the file and the packed weights at once.
        return 1e9 + 2 * pretrained.rough_bytes(unit.model, unit.dtype)


EXPERIMENT = Llm()


def sample_contexts(unit: LlmUnit, words: Words, pattern: int) -> list[prompts.Context]:
    """The unit's prompts for a pattern, counted from 1. Fewer prompts are a prefix of more."""
    counts, size = unit.patterns[pattern - 1], unit.queries_per_context
    rng = np.random.default_rng([unit.seed, unit.subset or 0, size, pattern])
    contexts = []
    for start in range(0, unit.n_prompts, size):
        drawn = prompts.sample_context(words, counts, unit.n_queried, size, unit.arrow, rng)
        left = unit.n_prompts - start
        contexts.append(drawn._replace(queries=drawn.queries[:left], answers=drawn.answers[:left]))
    return contexts


def _check_words(settings: LlmSettings, words: Words) -> None:
    source = settings.words or "The WordNet table"
    if len(words) < settings.n_classes:
        smaller = [[4] * len(words), [*range(len(words) + 1, 1, -1)]]
        raise InputError(
            f"{source} has {len(words)} classes, but the patterns have {settings.n_classes}. Add "
            f"classes, or give shorter patterns, such as --set patterns='{smaller}'."
        )
    # Any class may get any count, and a queried class must have a word left over.
    needed = max(max(each[0], each[-settings.n_queried] + 1) for each in settings.patterns)
    if short := [f"{label!r} has {len(own)}" for label, own in words.items() if len(own) < needed]:
        more = f" and {len(short) - 5} more" if len(short) > 5 else ""
        raise InputError(
            f"{source} has too few words: the patterns need {needed} in every class, but "
            f"{', '.join(short[:5])}{more}. Add words, drop those classes or use smaller counts."
        )


_loaded: dict[tuple[object, ...], tuple["LanguageModel", Words, Array]] = {}


def _load(unit: LlmUnit, context: Context) -> tuple["LanguageModel", Array]:
    """The model and its centres' Gram matrix. A worker holds one model at a time."""
    from isotropy_icl.language.model import LanguageModel

    key = (unit.model, unit.fingerprint, unit.dtype, unit.chat_template, context.device)
    if key not in _loaded or _loaded[key][1] != context.inputs:
        _loaded.clear()
        if fingerprint(unit.model) != unit.fingerprint:
            raise InputError(f"The model folder {unit.model!r} is missing here, or has changed.")
        model = LanguageModel(unit.model, unit.dtype, context.device, unit.chat_template)
        gram = geometry.gram_matrix(model.centres(context.inputs.values()))
        _loaded[key] = model, context.inputs, gram
    return _loaded[key][0], _loaded[key][2]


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
    content_free = prompts.query_text(prompts.CONTENT_FREE, unit.arrow)
    labels = [prompts.label_text(label) for label in words]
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
    for number, outcome in enumerate(outcomes, start=1):
        contexts = sample_contexts(unit, words, number)
        for start in range(len(outcome["order"]), len(contexts), _CONTEXTS_A_STEP):
            some = contexts[start : start + _CONTEXTS_A_STEP]
            for each, decoded in zip(some, _decode(model, unit, words, some), strict=True):
                outcome["order"].append(each.order)
                outcome["prior"].append([round(1000 * p) for p in np.exp(decoded.log_probs[-1])])
                outcome["answer"] += each.answers
                for name, _, chosen in _choices(decoded):
                    outcome[name] += chosen.tolist()
            context.progress((number - 1 + len(outcome["order"]) / len(contexts)) / len(outcomes))
            if context.save_due():
                context.save(State({}, {"patterns": outcomes}))
    return outcomes
