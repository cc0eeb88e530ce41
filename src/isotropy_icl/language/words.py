"""Reading a table of text and label."""

import reprlib
from pathlib import Path

import pandas as pd

from isotropy_icl import _tables
from isotropy_icl._project import user_path
from isotropy_icl.errors import InputError

# Each label's words. Both are sorted, so the order of a file's rows changes no result.
Words = dict[str, list[str]]

MAX_BYTES = 50_000_000
MAX_CLASSES = 500


def read_examples(
    path: str | Path, text: str | None = None, label: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """A table's ``text`` and ``label``, indexed by line. Name the columns if they are unusual."""
    path = user_path(path)
    wanted: list[_tables.Headers] = [
        (_tables.column_name(text),) if text else _tables.TEXT_HEADERS,
        (_tables.column_name(label),) if label else _tables.LABEL_HEADERS,
    ]
    (texts, labels), _ = _tables.read_table(path, wanted, encoding, MAX_BYTES)
    texts, labels = texts.astype(object).map(_tables.clean), _tables.as_labels(path, labels)
    _tables.refuse(path, texts[texts == ""], "but needs text. Fill it in or delete the row.")
    for cells in (texts, labels):
        garbled = cells[cells.str.contains(r"[\x00-\x1f\x7f-\x9f]")]
        _tables.refuse(path, garbled, "with a control character. Remove it, or check the encoding.")
    return pd.DataFrame({"text": texts, "label": labels})


def read_words(path: str | Path, encoding: str | None = None) -> Words:
    """The words of each label in a table. A repeated row counts once."""
    examples = read_examples(path, encoding=encoding).drop_duplicates()
    unit = examples.index.name
    first_seen: dict[str, tuple[str, int]] = {}
    spellings: dict[str, tuple[str, int]] = {}
    for line, word, label in examples.itertuples():
        other, where = spellings.setdefault(_tables.loosely(label), (label, line))
        if other != label:
            raise InputError(
                f"{path}, {unit} {line}: the label {label!r} is spelt {other!r} on {unit} {where}. "
                "Use one spelling, or names that differ by more than letter case or a full stop."
            )
        other, where = first_seen.setdefault(word, (label, line))
        if other != label:
            raise InputError(
                f"{path}, {unit} {line}: {reprlib.repr(word)} has the label {label!r}, but "
                f"{other!r} on {unit} {where}. Keep one of the two rows."
            )
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise InputError(
            f"{path} has {len(spellings):,} different labels, but from 2 to {MAX_CLASSES} are "
            "allowed. Check that the header names the right columns."
        )
    return {label: sorted(words) for label, words in examples.groupby("label")["text"]}
