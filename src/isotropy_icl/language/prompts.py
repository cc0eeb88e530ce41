"""The prompts of appendix J.2: shuffled demonstrations, then queries from the small classes."""

import heapq
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from isotropy_icl.language.tokens import Encoder
from isotropy_icl.language.words import Words

# Asked behind every context to measure its label prior, as in Zhao et al. (2021).
CONTENT_FREE = "N/A"

# How an example is written: an arrow between word and label, or a whole template.
Layout = str
TEMPLATE = re.compile(r"(.*)\{text\}(.*?)( *)\{label\}(.*)", re.DOTALL)

# Tokenising half a million words takes minutes, and only a class's longest can fill a window.
_LONGEST_WORDS = 2000


class Context(NamedTuple):
    """One list of demonstrations and the queries that share it. Classes index the subset."""

    text: str
    order: list[int]  # the class that got each of the pattern's counts
    queries: list[str]
    answers: list[int]


def _parts(layout: Layout) -> tuple[str, ...]:
    """Before the word, after it, before the label and after it. A space belongs to the label."""
    template = TEMPLATE.fullmatch(layout)
    return template.groups() if template else ("", f" {layout}", " ", "")


def query_text(word: str, layout: Layout) -> str:
    before, after, _, _ = _parts(layout)
    return f"{before}{word}{after}"


def label_text(label: str, layout: Layout = "->") -> str:
    return f"{_parts(layout)[2]}{label}"


def demonstration(word: str, label: str, layout: Layout) -> str:
    """One example of a context.

    >>> demonstration("herb", "plant", "->"), demonstration("herb", "plant", "A {text}: {label}.")
    ('herb -> plant\\n', 'A herb: plant.\\n')
    """
    return f"{query_text(word, layout)}{label_text(label, layout)}{_parts(layout)[3]}\n"


def opening(instruction: str | None, labels: Iterable[str]) -> str:
    """What stands before the examples."""
    return instruction.replace("{labels}", ", ".join(labels)) + "\n\n" if instruction else ""


def sample_context(
    words: Words,
    counts: Sequence[int],
    n_minority: int,
    n_queries: int,
    layout: Layout,
    rng: np.random.Generator,
    instruction: str | None = None,
) -> Context:
    """Deal the descending ``counts`` to the classes, and query the last ``n_minority`` of them.

    Given the context, queries are independent. A prompt therefore has the same distribution
    however many queries share its context.
    """
    labels = list(words)
    order = rng.permutation(len(labels)).tolist()
    lines, unseen = [], {}
    for k, count in zip(order, counts, strict=True):
        shuffled = rng.permutation(len(words[labels[k]]))
        lines += [demonstration(words[labels[k]][i], labels[k], layout) for i in shuffled[:count]]
        unseen[k] = shuffled[count:]
    rng.shuffle(lines)
    answers = rng.choice(order[-n_minority:], n_queries).tolist()
    queries = [query_text(words[labels[k]][rng.choice(unseen[k])], layout) for k in answers]
    return Context(opening(instruction, labels) + "".join(lines), order, queries, answers)


def longest_prompts(
    words: Words,
    patterns: Sequence[Sequence[int]],
    layout: Layout,
    encoder: Encoder,
    instruction: str | None = None,
) -> list[int]:
    """The most tokens that a prompt of each pattern can have, were it dealt the longest lines."""

    def longest_of(texts: Iterable[str], n: int) -> list[str]:
        return heapq.nlargest(n, texts, key=lambda text: len(text.encode()))

    lengths, every = [], [CONTENT_FREE]
    for label, own in words.items():
        long = longest_of(own, max(_LONGEST_WORDS, *map(max, patterns)))
        lines = [demonstration(word, label, layout) for word in long]
        lengths.append(sorted(map(len, encoder.word_tokens(lines)), reverse=True))
        every += long
    # Any query can be followed by any label.
    word = max(zip(map(len, encoder.word_tokens(every)), every, strict=True))[1]
    start = opening(instruction, longest_of(words, len(patterns[0])))
    labels = [label_text(label, layout) for label in words]
    query = next(encoder.encode(start, [query_text(word, layout)], labels))
    longest = []
    for counts in patterns:
        tokens = np.array([[sum(own[:count]) for count in counts] for own in lengths])
        longest.append(query.length + int(tokens[linear_sum_assignment(-tokens)].sum()))
    return longest
