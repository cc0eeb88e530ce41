"""Reading a table of text and label."""

import reprlib
from collections.abc import Iterator
from pathlib import Path

from isotropy_icl._project import user_path
from isotropy_icl._tables import LABEL_HEADERS, TEXT_HEADERS, Headers, Table, loosely
from isotropy_icl.errors import InputError

# Each label's words. Both are sorted, so the order of a file's rows changes no result.
Words = dict[str, list[str]]

MAX_BYTES = 50_000_000
MAX_CLASSES = 500


def read_words(path: str | Path, encoding: str | None = None) -> Words:
    """The words of each label in a CSV, TSV or Markdown table. A repeated row counts once."""
    path = user_path(path)
    first_seen: dict[str, tuple[str, int]] = {}
    spellings: dict[str, tuple[str, int]] = {}
    for line, word, label in read_examples(path, encoding):
        other, where = spellings.setdefault(loosely(label), (label, line))
        if other != label:
            raise InputError(
                f"{path}, line {line}: the label {label!r} is spelt {other!r} on line {where}. "
                "Use one spelling, or names that differ by more than letter case or a full stop."
            )
        other, where = first_seen.setdefault(word, (label, line))
        if other != label:
            raise InputError(
                f"{path}, line {line}: {reprlib.repr(word)} has the label {label!r}, but "
                f"{other!r} on line {where}. Keep one of the two rows."
            )
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise InputError(
            f"{path} has {len(spellings):,} different labels, but from 2 to {MAX_CLASSES} are "
            "allowed. Check that the header names the right columns."
        )
    words: Words = {label: [] for label, _ in sorted(spellings.values())}
    for word, (label, _) in sorted(first_seen.items()):
        words[label].append(word)
    return words


def read_examples(
    path: Path, encoding: str | None, text: Headers = TEXT_HEADERS, label: Headers = LABEL_HEADERS
) -> Iterator[tuple[int, str, str]]:
    """Each row's line number, text and label."""
    table = Table(path, [text, label], encoding, MAX_BYTES)
    text_at, label_at = table.columns
    for line, cells in table.rows():
        yield (
            line,
            table.text(line, cells, text_at, "text"),
            table.text(line, cells, label_at, "label"),
        )
