"""Drawing prompts and their queries from a user's table, and scoring them."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from tqdm import tqdm

from isotropy_icl._checks import whole_number
from isotropy_icl._tables import clean, loosely
from isotropy_icl.auditing.cures import CONTENT_FREE, Scored
from isotropy_icl.auditing.report import Audit
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.language import pretrained, prompts
from isotropy_icl.language.model import LabelScorer
from isotropy_icl.language.words import read_examples

Table: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_MOST_PROMPTS = 8
_QUERIES_A_STEP = 100  # of the progress bar


def audit(
    table: Table,
    model: Any,
    counts: Mapping[str, int] | None = None,
    examples: Table | None = None,
    *,
    template: str = "{text} -> {label}",
    instruction: str | None = None,
    chat_template: bool = False,
    n_queries: int = 200,
    device: str = "auto",
    seed: int = 0,
) -> Audit:
    """Test whether a prompt favours its majority label, and try four cures. Print the result.

    :param table: A file or data frame of ``text`` and ``label``, from which the queries come.
    :param model: A name on Hugging Face, a folder, or an object with `LabelScorer`'s ``score``.
    :param counts: Each label's number of examples, for prompts that are drawn from ``table``.
    :param examples: Instead of ``counts``, your own prompt: a table of its examples, in order.
    :param instruction: Stands before the examples. ``{labels}`` in it lists the labels.
    :param n_queries: About how many rows to ask, equally from each class. None is asked twice.
    """
    if (counts is None) == (examples is None) or not isinstance(counts or {}, Mapping):
        raise InputError("Give either examples, or counts by label, such as billing=12,login=1.")
    if re.findall("{text}|{label}", template) != ["{text}", "{label}"]:
        raise InputError(f"The template {template!r} needs {{text}} and then {{label}}, once each.")
    rows, own = _read(table), None if examples is None else _read(examples)
    given = dict(counts or {}) if own is None else own["label"].value_counts().to_dict()
    sizes = {clean(k): whole_number(f"The count of {k!r}", n) for k, n in given.items()}
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    trials = _draw(rows, sizes, own, whole_number("n_queries", n_queries), rng)

    opening = prompts.opening(instruction, sizes)
    labels = [prompts.label_text(name, template) for name in sizes]
    jobs = []
    for shown, asked in trials:
        fewer = shown.groupby("label").head(min(sizes.values()))
        queries = [prompts.query_text(text, template) for text in [*asked["text"], *CONTENT_FREE]]
        for part in (shown, fewer):
            lines = (prompts.demonstration(text, name, template) for text, name in part.to_numpy())
            jobs.append((opening + "".join(lines), queries))
    scorer = model if hasattr(model, "score") else _load(model, jobs, labels, chat_template, device)
    scores = _score(scorer, jobs, labels)

    answers = [pd.Index(sizes).get_indexer(asked["label"]) for _, asked in trials]
    shots, mix = np.array(list(sizes.values())), rows["label"].value_counts()[list(sizes)]
    scored = [Scored(each, right, shots) for each, right in zip(scores[::2], answers, strict=True)]
    query = " + text + ".join(map(repr, prompts.query_text("\0", template).split("\0")))
    name = "model" if scorer is model else f"icl.LabelScorer({str(model)!r}, {chat_template=})"
    call = name, query.removeprefix("'' + "), labels
    return Audit(scored, scores[1::2], mix / mix.sum(), [jobs[0][0], jobs[1][0]], call)


def _read(table: Table) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        return read_examples(os.fspath(table))
    rows = table.reindex(columns=["text", "label"]).map(clean).reset_index(drop=True)
    if (rows == "").any(axis=None):
        raise InputError("A data frame needs the columns 'text' and 'label', with no empty cell.")
    return rows


def _draw(
    rows: pd.DataFrame, counts: dict[str, int], own: pd.DataFrame | None, n_queries: int, rng: Any
) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    """Each prompt's examples and queries. Every class has two queries a prompt, or more."""
    names, used = sorted(set(rows["label"])), {loosely(name): name for name in counts}
    if unknown := [name for name in counts if name not in names]:
        raise unknown_name("label", unknown[0], names)
    if slips := [name for name in names if used.get(loosely(name), name) != name]:
        raise InputError(
            f"{used[loosely(slips[0])]!r} is also spelt {slips[0]!r}. Use one spelling."
        )
    if len(counts) < 2:
        raise InputError(f"A prompt needs two labels or more, not only {list(counts)}.")
    # A text counts once, and not at all if it has two labels or is among the user's examples.
    rows = rows[rows["label"].isin(counts)].sort_values(["text", "label"])
    keys = rows.assign(text=rows["text"].map(loosely)).drop_duplicates()["text"]
    taken = [] if own is None else own["text"].map(loosely)
    rows = rows.loc[keys.index[~keys.duplicated(keep=False) & ~keys.isin(taken)]]
    pools = {name: rng.permutation(rows.index[rows["label"] == name]) for name in counts}
    drawn = counts if own is None else dict.fromkeys(counts, 0)
    for name, pool in pools.items():
        if len(pool) < (needed := max(drawn[name] + 2, 4)):
            raise InputError(f"{name!r} has {len(pool)} distinct texts to use, but needs {needed}.")

    n = min(_MOST_PROMPTS if own is None else 1, min(map(len, pools.values())) // 2)
    trials, most = [], max(n_queries // len(counts), 2 * n)
    for turn in range(n):
        asked = {k: pool[:most][turn::n][: len(pool) - drawn[k]] for k, pool in pools.items()}
        shown = [rng.choice(np.setdiff1d(pools[k], asked[k]), drawn[k], False) for k in counts]
        prompt = rows.loc[rng.permutation(np.concatenate(shown))] if own is None else own
        trials.append((prompt, rows.loc[np.concatenate(list(asked.values()))]))
    return trials


def _load(model: Any, jobs: list[Any], labels: list[str], chat_template: bool, device: str) -> Any:
    """Too long a prompt is refused before the weights are fetched."""
    window = pretrained.context_window(pretrained.load_config(str(model)))
    encoder = prompts.Encoder(pretrained.load_tokenizer(str(model)), chat_template)
    longest = max(query.length for job in jobs for query in encoder.encode(job[0], job[1], labels))
    if window and longest > window:
        raise InputError(f"A prompt has {longest:,} tokens, but {model} reads at most {window:,}.")
    return LabelScorer(model, device=device, chat_template=chat_template)


def _score(scorer: Any, jobs: list[Any], labels: list[str]) -> list[Any]:
    """A prompt that is balanced already comes twice, and is scored once."""
    found: dict[tuple[str, ...], list[Any]] = {(text, *queries): [] for text, queries in jobs}
    with tqdm(total=sum(len(job) - 1 for job in found), unit="query", delay=2, leave=False) as bar:
        for (text, *queries), scores in found.items():
            for start in range(0, len(queries), _QUERIES_A_STEP):
                scores.extend(scorer.score(text, queries[start : start + _QUERIES_A_STEP], labels))
                bar.update(len(scores) - start)
    return [np.array(found[text, *queries]) for text, queries in jobs]
