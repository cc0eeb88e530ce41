"""`audit`: read the table, write the prompt, ask the model, and try the cures."""

import os
import reprlib
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from isotropy_icl._checks import Array, Indices, flag, whole_number
from isotropy_icl._devices import Device
from isotropy_icl.auditing import cures, sampling
from isotropy_icl.auditing.classifier import Classifier
from isotropy_icl.auditing.prompt import Example, Prompt
from isotropy_icl.auditing.result import Audit
from isotropy_icl.auditing.sampling import Queries
from isotropy_icl.auditing.scoring import (
    Model,
    Scorer,
    best_labels,
    check_model,
    check_room,
    label_scores,
)
from isotropy_icl.auditing.trial import GOALS, NEAREST_MEAN, Classes, Trial
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.language import pretrained
from isotropy_icl.language.model import LabelScorer
from isotropy_icl.language.prompts import CONTENT_FREE
from isotropy_icl.tables import Table, check_spelling, clean, read_examples

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

# In a table these often mean no label. Whoever shows one to a model means it as a class.
_CLASSES_IN_A_PROMPT = ("None", "NA", "N/A", "n/a", "null", "NULL")


class Outcome(NamedTuple):
    """A cure as a classifier, and its answers to the queries."""

    classifier: Classifier
    answers: Indices


def audit(
    table: Table,
    model: Model,
    counts: Mapping[str, int] | pd.Series | None = None,
    examples: Table | None = None,
    *,
    goal: str = "accuracy",
    template: str = "{text} -> {label}",
    instruction: str | None = None,
    chat_template: bool = False,
    n_queries: int = 400,
    encoder: str | None = "auto",
    text: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    dtype: str | None = None,
    device: Device = "auto",
    seed: int = 0,
) -> Audit:
    """Find which classes a few-shot prompt fails, and whether one of four cures helps.

    :param table: A file or data frame of texts and labels, from which the queries come.
    :param model: A name on Hugging Face, a folder, or an object with `LabelScorer`'s ``score``.
    :param counts: Each label's number of examples, for a prompt that is drawn from ``table``.
        Classes that it does not name are left out.
    :param examples: Instead of ``counts``, your own prompt: a table of its examples, in order.
    :param goal: What a cure must raise: ``accuracy`` at the table's mix of classes, or the mean
        ``recall`` of the classes.
    :param template: How one example is written.
    :param instruction: Stands before the examples. ``{labels}`` in it lists the labels.
    :param chat_template: Make each text a turn of the user's, and its label the model's reply.
    :param n_queries: How many rows to ask. Half choose a cure, and the other half measure it.
    :param encoder: A sentence encoder. The prompt is compared with the nearest class mean of its
        embeddings. ``None`` skips that. ``auto`` is all-MiniLM-L6-v2, or ``None`` if ``model`` is
        an object.
    :param text: The column of texts, if it has no usual name.
    :param label: The column of labels, if it has no usual name.
    :param encoding: The files' encoding, if it is not Unicode.
    :param dtype: ``float32``, the default, or ``bfloat16`` or ``float16`` for half the memory.
    :param device: ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for CUDA where there is one.
    :param seed: Of the drawn examples and the queries.
    :returns: An `Audit`. Print it for the report, and take its ``classifier`` to label new texts.

    >>> import isotropy_icl as icl
    >>> import pandas as pd
    >>> texts = ["oak", "fern", "rose", "grass", "tree", "dog", "cow", "horse"]
    >>> table = pd.DataFrame({"text": texts, "label": ["plant"] * 5 + ["animal"] * 3})
    >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> found = icl.audit(table, model, {"plant": 3, "animal": 1}, encoder=None)  # doctest: +SKIP
    >>> found.recalls.head(2).round(2)  # doctest: +SKIP
       cure   label  count  recall   low  high
    0  none   plant      3     1.0  0.16   1.0
    1  none  animal      1     1.0  0.16   1.0
    """
    if goal not in GOALS:
        raise unknown_name("goal", goal, GOALS)
    n_queries = whole_number("n_queries", n_queries)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    chat_template = flag("chat_template", chat_template)
    check_model(model, device, dtype, chat_template)
    if isinstance(model, LabelScorer):
        chat_template = model.chat_template

    rows, shown, named = _read(table, counts, examples, _Layout(text, label, encoding))
    classes = _classes(rows, named)
    weights = classes.weights(GOALS[goal])

    pools = sampling.shuffled_pools(rows, shown, rng)
    shown = shown or sampling.take_examples(pools, named, rng)
    labels = tuple(name for name, count in named.items() if count)
    prompt = Prompt(labels, tuple(shown), template, instruction, chat_template)
    queries = sampling.draw_queries(pools, labels, weights, n_queries)

    if encoder == "auto":
        encoder = None if isinstance(model, Scorer) else DEFAULT_ENCODER
    if not isinstance(model, Scorer):
        check_room(str(model), prompt, queries.texts)
        model = LabelScorer(model, dtype or "float32", device, chat_template)

    outcomes = _try_offsets(model, prompt, queries, weights)
    outcomes["balanced"] = _try_balancing(outcomes["none"], queries)
    answers = {cure: outcome.answers for cure, outcome in outcomes.items()}
    if encoder not in (None, "none"):
        answers |= _try_nearest_mean(str(encoder), device, prompt, queries)

    classifiers = {cure: outcome.classifier for cure, outcome in outcomes.items()}
    return Audit(Trial(classes, queries, answers), goal, classifiers)


class _Layout(NamedTuple):
    """How the user's tables are to be read."""

    text: str | None
    label: str | None
    encoding: str | None


class _Material(NamedTuple):
    rows: pd.DataFrame  # of the classes that count
    examples: list[Example]  # the user's own, or none
    counts: dict[str, int]


def _read(table: Table, counts: object, examples: Table | None, layout: _Layout) -> _Material:
    _check_table("table", table)
    if examples is None and isinstance(counts, Mapping | pd.Series):
        named = {
            clean(name): whole_number(f"The count of {name!r}", count, 0)
            for name, count in counts.items()
        }
        rows = read_examples(table, *layout, only=named, keep_line_breaks=True)
        return _Material(rows, [], named)

    if examples is None or counts is not None:
        raise InputError("Give either examples, or counts by label, such as billing=12,login=1.")

    _check_table("examples", examples)
    own = read_examples(examples, *layout, classes=_CLASSES_IN_A_PROMPT, keep_line_breaks=True)
    rows = read_examples(table, *layout, classes=own["label"], keep_line_breaks=True)
    source = "The table" if isinstance(table, pd.DataFrame) else table
    if unknown := set(own["label"]) - set(rows["label"]):
        hint = unknown_name("label", min(unknown), sorted(set(rows["label"])))
        raise InputError(f"{source} needs rows of each label that your examples have. {hint}")
    check_spelling(rows["label"], source, strict=False)

    shown = list(map(Example, own["text"], own["label"]))
    return _Material(rows, shown, dict(Counter(own["label"]).most_common()))


def _check_table(name: str, table: object) -> None:
    if not isinstance(table, str | os.PathLike | pd.DataFrame):
        raise InputError(f"{name} must be a file or a data frame, not {reprlib.repr(table)}.")


def _classes(rows: pd.DataFrame, counts: dict[str, int]) -> Classes:
    shown = [label for label, count in counts.items() if count]
    if len(shown) < 2:
        raise InputError(f"A prompt needs examples of two labels or more, not only of {shown}.")

    n_rows = Counter(rows["label"])
    unshown = [label for label, _ in n_rows.most_common() if not counts.get(label)]
    labels = shown + unshown
    return Classes(
        labels,
        counts=np.array([counts.get(label, 0) for label in labels]),
        n_rows=np.array([n_rows[label] for label in labels]),
        n_other_rows=rows.attrs["n_rows"] - len(rows),
    )


def _try_offsets(
    scorer: Scorer, prompt: Prompt, queries: Queries, weights: Array
) -> dict[str, Outcome]:
    """The prompt as it is, and the three cures that only shift its scores."""
    scores = label_scores(scorer, prompt, queries.texts, show_progress=True)

    # The held-out queries stay out of the fit. The others are weighted to stand for the goal's mix.
    choosing = ~queries.held_out
    truth = queries.truth[choosing]
    query_weights = weights[truth] / np.bincount(truth)[truth]

    offsets_by_cure = {
        "none": np.zeros(len(prompt.labels)),
        "log_count": cures.log_count_offsets(prompt.counts()),
        "contextual": cures.contextual_offsets(label_scores(scorer, prompt, CONTENT_FREE)),
        "batch": cures.batch_offsets(scores[choosing], query_weights),
    }

    outcomes = {}
    for cure, exact in offsets_by_cure.items():
        offsets = np.round(exact - exact.min(), 3)  # as they are handed over, so they are judged
        by_label = dict(zip(prompt.labels, offsets.tolist(), strict=True))
        answers = best_labels(scores, queries.texts, offsets)
        outcomes[cure] = Outcome(Classifier(scorer, prompt, by_label), answers)
    return outcomes


def _try_balancing(plain: Outcome, queries: Queries) -> Outcome:
    scorer = plain.classifier.scorer
    prompt = plain.classifier.prompt.balanced()
    if prompt == plain.classifier.prompt:
        return plain

    scores = label_scores(scorer, prompt, queries.texts, show_progress=True)
    classifier = Classifier(scorer, prompt, plain.classifier.offsets)
    return Outcome(classifier, best_labels(scores, queries.texts))


def _try_nearest_mean(
    encoder: str, device: Device, prompt: Prompt, queries: Queries
) -> dict[str, Indices]:
    """The answers of the nearest class mean, or none if the encoder cannot be had."""
    shown = [example.text for example in prompt.examples]
    try:
        vectors = pretrained.embed(shown + queries.texts, encoder, device)
    except InputError as error:
        warnings.warn(f"The row {NEAREST_MEAN} is left out. {error}", stacklevel=1)
        return {}

    of_examples, of_queries = np.split(vectors, [len(shown)])
    shown_labels = np.array([example.label for example in prompt.examples])
    means = [of_examples[shown_labels == label].mean(axis=0) for label in prompt.labels]
    # By angle: a mean of many examples is short, so plain distance would favour the majority.
    angles = cdist(of_queries, means, "cosine")
    angles = np.nan_to_num(angles, nan=1.0)  # a text of unknown words can have a zero vector
    return {NEAREST_MEAN: best_labels(-angles, queries.texts)}
