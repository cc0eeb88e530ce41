"""Appendix J.2: how a pretrained language model's accuracy depends on the stable rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array, Indices
from isotropy_icl.experiments import _language, _llm_trends
from isotropy_icl.experiments._language import short_names
from isotropy_icl.experiments._llm_design import PROFILES, Settings, Unit, inputs, units
from isotropy_icl.experiments._llm_trends import trend_tables
from isotropy_icl.language import geometry, prompts
from isotropy_icl.runs.experiment import Comparison, Json, Record, Result, State
from isotropy_icl.stats import Estimate
from isotropy_icl.tables import Words

if TYPE_CHECKING:  # reading records must not wait for torch
    import torch

    from isotropy_icl.language.model import Decoded, LanguageModel
    from isotropy_icl.language.pretrained import Tokenizer

# What this module offers from others.
__all__ = ["PROFILES", "Settings", "Unit", "inputs", "short_names", "trend_tables", "units"]

REVISION = 1
CHAPTER = "language_models"
CPU_WORKERS = 1  # each holds a whole model

# A step is what an interruption can lose. On a GPU it must also fill several batches.
_CONTEXTS_A_STEP = {"cpu": 20, "cuda": 600}
_CHOICES = ("answer", "predicted", "corrected")


def label(unit: Unit) -> str:
    part = "centres" if unit.subset is None else f"subset{unit.subset:03}"
    return f"{_language.short_name(unit.model)} {part} {unit.check or ''}".strip()


def check(missing: Sequence[Unit], words: Words) -> dict[Unit, str]:
    unit = missing[0]

    def longest_prompt(tokenizer: Tokenizer) -> int:
        encoder = prompts.Encoder(tokenizer, unit.chat_template)
        lengths = prompts.longest_prompts(
            words, unit.patterns, unit.layout, encoder, unit.instruction
        )
        return max(lengths)

    return _language.check_models(missing, longest_prompt)


def compute(
    unit: Unit, words: Words, device: torch.device, saved: State | None
) -> Iterator[State | Result]:
    """A pattern's outcomes are lists of classes, as indices into the record's ``classes``.

    A context has its ``order`` (the class that got each of the descending counts) and its ``prior``
    (each class's probability after the content-free query, in thousandths). A prompt has its
    ``answer``, the class ``predicted``, and the one ``corrected`` by the prior.
    """
    gram = _gram_matrix(unit, words, device)
    model = _language.load_model(unit, device, unit.chat_template)
    data = _describe(unit, words, model, gram)

    if unit.subset is not None and data["classes"]:
        data["patterns"] = saved.data if saved else [_no_outcomes() for _ in unit.patterns]
        subset = _labelled(unit, words, data["classes"])
        yield from _ask(model, unit, subset, data["patterns"], device)
    yield _language.result(data, unit, model)


def _no_outcomes() -> dict[str, list[Json]]:
    return {name: [] for name in ("order", "prior", *_CHOICES)}


def _ask(
    model: LanguageModel, unit: Unit, words: Words, outcomes: list[Json], device: torch.device
) -> Iterator[State]:
    """Fills each pattern's ``outcomes``, from wherever they end."""
    queue = []
    for pattern, outcome in enumerate(outcomes, start=1):
        queue += [(outcome, context) for context in sample_contexts(unit, words, pattern)]

    step = _CONTEXTS_A_STEP[device.type]
    if device.type == "cpu":
        step = min(step, unit.n_contexts)  # the recorded batches, which rounding depends on
    n_done = sum(len(outcome["order"]) for outcome in outcomes)

    for start in range(n_done, len(queue), step):
        batch = queue[start : start + step]
        answers = _decode(model, unit, words, [context for _, context in batch])
        for (outcome, context), decoded in zip(batch, answers, strict=True):
            prior = np.exp(decoded.log_probs[-1])
            outcome["order"].append(context.order)
            outcome["prior"].append([round(1000 * probability) for probability in prior])
            outcome["answer"] += context.answers
            for choice in _choices(decoded):
                outcome[choice.name] += choice.chosen.tolist()
        yield State((start + len(batch)) / len(queue), outcomes)


class _Gram(NamedTuple):
    """The last Gram matrix that a worker computed, and what it came from."""

    source: tuple[object, ...]
    matrix: Array


_last_gram: list[_Gram] = []


def _gram_matrix(unit: Unit, words: Words, device: torch.device) -> Array:
    """The inner products of all classes' centres."""
    source = (unit.model, unit.fingerprint, unit.dtype, device, words)
    if not _last_gram or _last_gram[0].source != source:
        centres = _language.class_centres(unit, words, device, unit.chat_template)
        _last_gram[:] = [_Gram(source, geometry.gram_matrix(centres))]
    return _last_gram[0].matrix


def _describe(unit: Unit, words: Words, model: LanguageModel, gram: Array) -> dict[str, Json]:
    """The geometry that the unit's record holds."""
    if unit.subset is not None:
        return describe_subset(unit, words, gram)

    data: dict[str, Json] = {"classes": list(words), "gram": gram}
    if unit.check:
        data["pooled"] = _pooled_grams(model, words)
    return data


def describe_subset(unit: Unit, words: Words, gram: Array) -> dict[str, Json]:
    """A subset has no classes if fewer pass the filter, which only the loaded model can tell."""
    subsets = geometry.sampled_subsets(gram, unit.n_classes, unit.seed)
    if unit.subset is None or unit.subset >= len(subsets):
        return {"classes": []}

    names = list(words)
    members = subsets[unit.subset]
    stable_rank, norm = geometry.subset_geometry(gram, members)
    return {
        "classes": [names[k] for k in members],
        "stable_rank": round(float(stable_rank), 6),
        "frobenius_norm": float(f"{norm:.7g}"),
    }


def _pooled_grams(model: LanguageModel, words: Words) -> dict[str, Array]:
    """The centres' Gram matrix under other ways to make one vector of a word."""
    spaced = [[f" {word}" for word in own] for own in words.values()]
    centres = {"after a space": model.centres(spaced)}

    tokenised = [model.encoder.word_tokens(own) for own in words.values()]
    for name, place in (("first token", 0), ("last token", -1)):
        means = []
        for own in tokenised:
            vectors = model.table[[tokens[place] for tokens in own]]
            means.append(vectors.bfloat16().cpu().double().mean(0).numpy())
        centres[name] = np.array(means)
    return {name: geometry.gram_matrix(own) for name, own in centres.items()}


def _labelled(unit: Unit, words: Words, classes: Sequence[str]) -> Words:
    """A subset's words, under the labels that its prompts show."""
    labels = ascii_uppercase if unit.check == "letters" else classes
    return {shown: words[name] for shown, name in zip(labels, classes, strict=False)}


def sample_contexts(unit: Unit, words: Words, pattern: int) -> list[prompts.Context]:
    """The unit's prompts for a pattern, counted from 1. Fewer prompts are a prefix of more."""
    counts = unit.patterns[pattern - 1]
    size = unit.queries_per_context
    rng = np.random.default_rng([unit.seed, unit.subset or 0, size, pattern])

    contexts = []
    for n_left in range(unit.n_prompts, 0, -size):
        drawn = prompts.sample_context(
            words, counts, unit.n_queried, size, unit.layout, rng, unit.instruction
        )
        cut = drawn._replace(queries=drawn.queries[:n_left], answers=drawn.answers[:n_left])
        contexts.append(cut)
    return contexts


def _decode(
    model: LanguageModel, unit: Unit, words: Words, contexts: Sequence[prompts.Context]
) -> list[Decoded]:
    """Each context's queries, and last the content-free one."""
    content_free = prompts.query_text(prompts.CONTENT_FREE[0], unit.layout)
    asked = [(context.text, [*context.queries, content_free]) for context in contexts]
    labels = [prompts.label_text(name, unit.layout) for name in words]
    return model.decode(asked, labels)


class _Choice(NamedTuple):
    name: str  # of its list in a record
    scores: Array  # [query, label]
    chosen: Indices  # [query]


def _choices(decoded: Decoded) -> list[_Choice]:
    """The labels as decoded, and after dividing by the content-free answer."""
    scores = decoded.log_probs[:-1]
    corrected = scores - decoded.log_probs[-1]
    return [
        _Choice("predicted", scores, decoded.predicted[:-1]),
        _Choice("corrected", corrected, corrected.argmax(axis=1)),
    ]


def verify(record: Record[Unit, Words], device: torch.device) -> Iterator[Comparison]:
    unit = record.unit
    data = record.data
    gram = _gram_matrix(unit, record.inputs, device)
    model = _language.load_model(unit, device, unit.chat_template)
    again = _describe(unit, record.inputs, model, gram)

    same_classes = again["classes"] == data["classes"]
    yield Comparison("choice of classes", 1, same_classes, 0)
    if unit.subset is None:
        yield Comparison("centres' inner products", data["gram"], gram, 1e-6 * gram.max())
        for name, own in again.get("pooled", {}).items():
            yield Comparison(f"pooling by {name}", data["pooled"][name], own, 1e-3 * own.max())
    elif data["classes"] and same_classes:
        yield Comparison("stable rank", data["stable_rank"], again["stable_rank"], 1e-5)
        for pattern in range(1, len(data["patterns"]) + 1):
            yield from _verify_pattern(record, model, pattern)


def _verify_pattern(
    record: Record[Unit, Words], model: LanguageModel, pattern: int
) -> Iterator[Comparison]:
    """All of a pattern's queries, and the choices behind its first two contexts."""
    unit = record.unit
    recorded = record.data["patterns"][pattern - 1]
    words = _labelled(unit, record.inputs, record.data["classes"])
    contexts = sample_contexts(unit, words, pattern)
    answers = [answer for context in contexts for answer in context.answers]
    yield Comparison(f"pattern {pattern}'s queries", recorded["answer"], answers, 0)

    worst = 0.0
    for index, decoded in enumerate(_decode(model, unit, words, contexts[:2])):
        start = index * unit.queries_per_context
        for choice in _choices(decoded):
            before = recorded[choice.name][start : start + len(choice.chosen)]
            worst = max(worst, _language.shortfall(choice.scores, before, choice.chosen))
    tolerance = _language.ROUNDING[unit.dtype]
    yield Comparison(f"log-probability of pattern {pattern}'s choices", 0, worst, tolerance)


def verify_sample(records: Sequence[Record[Unit, Words]]) -> list[Record[Unit, Words]]:
    """Each model's centres, and one of its subsets."""
    main = [record for record in records if record.data["classes"] and not record.unit.check]
    sample = {}
    for record in _language.cheap_to_verify(main):
        is_centres = record.unit.subset is None
        sample[record.unit.model, is_centres] = record
    return list(sample.values())


_COLUMNS = (
    *("model", "subset", "pattern", "stable_rank", "n_prompts", "accuracy", "accuracy_se"),
    *("corrected_accuracy", "n_wrong", "n_wrong_to_majority", "frobenius_norm"),
    *("classes", "counts", "n_contexts", "dtype"),
)


def table(records: Sequence[Record[Unit, Words]]) -> pd.DataFrame:
    """One row a model, subset and pattern. Majority labels are those that are never queried."""
    main = [record for record in records if not record.unit.check]
    rows = [row for record in main for row in _rows(record)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _rows(record: Record[Unit, Words]) -> Iterator[dict[str, object]]:
    unit = record.unit
    data = record.data
    for pattern, outcomes in enumerate(data.get("patterns", []), start=1):
        answer = np.array(outcomes["answer"])
        predicted = np.array(outcomes["predicted"])
        is_right = predicted == answer
        context = np.arange(len(answer)) // unit.queries_per_context
        accuracy = Estimate.share(np.bincount(context, is_right), np.bincount(context))

        places = np.argsort(outcomes["order"], axis=1)  # [context, class]
        chose_majority = places[context, predicted] < unit.n_classes - unit.n_queried
        yield {
            "model": unit.model,
            "subset": unit.subset,
            "pattern": pattern,
            "stable_rank": data["stable_rank"],
            "n_prompts": unit.n_prompts,
            "accuracy": float(accuracy.value),
            "accuracy_se": round(float(accuracy.stderr), 5) if unit.n_contexts > 1 else np.nan,
            "corrected_accuracy": np.mean(answer == outcomes["corrected"]),
            "n_wrong": np.sum(~is_right),
            "n_wrong_to_majority": np.sum(chose_majority),
            "frobenius_norm": data["frobenius_norm"],
            "classes": "|".join(data["classes"]),
            "counts": " ".join(map(str, unit.patterns[pattern - 1])),
            "n_contexts": unit.n_contexts,
            "dtype": record.provenance["precision"],
        }


def prompt_table(record: Record[Unit, Words]) -> pd.DataFrame:
    """The prompts that a language model was given for one subset of the classes.

    :param record: one of the ``records`` of ``load_results("llm")`` whose unit has a ``subset``.
    :returns: one row a prompt. ``pattern`` counts from 1, and ``prompt`` is the text, before any
        chat template. Three columns hold labels: the right ``answer``, the one ``predicted``, and
        the one ``corrected`` by contextual calibration.

    >>> from isotropy_icl.experiments import llm, load_results
    >>> records = load_results("llm", overrides={"n_subsets": 1, "n_checks": 0}).records
    >>> prompts = llm.prompt_table(records[-1])
    >>> len(prompts), list(prompts)
    (600, ['pattern', 'prompt', 'answer', 'predicted', 'corrected'])
    """
    words = _labelled(record.unit, record.inputs, record.data["classes"])
    labels = np.array(list(words))

    parts = []
    for pattern, outcomes in enumerate(record.data["patterns"], start=1):
        contexts = sample_contexts(record.unit, words, pattern)
        texts = [context.text + query for context in contexts for query in context.queries]
        chosen = {name: labels[outcomes[name]] for name in _CHOICES}
        parts.append(pd.DataFrame({"pattern": pattern, "prompt": texts, **chosen}))
    return pd.concat(parts, ignore_index=True)


def summary(records: Sequence[Record[Unit, Words]]) -> str:
    lines = _llm_trends.describe(table(records))
    main = [record for record in records if not record.unit.check]
    n_empty = sum(not record.data["classes"] for record in main)
    if n_empty:
        lines.append(f"{n_empty} units are empty, since no more subsets pass the Frobenius filter.")
    return "\n".join(lines)
