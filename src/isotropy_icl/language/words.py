"""Reading a table of text and label."""

import unicodedata
import warnings
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from isotropy_icl import _tables
from isotropy_icl._project import user_path
from isotropy_icl.errors import InputError

# Each label's words. Both are sorted, so the order of a file's rows changes no result.
Words = dict[str, list[str]]
Table: TypeAlias = str | Path | pd.DataFrame

MAX_BYTES = 50_000_000
MAX_CLASSES = 500


def read_examples(
    table: Table, text: str | None = None, label: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """A table's ``text`` and ``label``, indexed by line. Name the columns if they are unusual."""
    wanted: list[_tables.Headers] = [
        (_tables.column_name(text),) if text else _tables.TEXT_HEADERS,
        (_tables.column_name(label),) if label else _tables.LABEL_HEADERS,
    ]
    if isinstance(table, pd.DataFrame):
        path, found = Path("The table"), _tables.pick(table.reset_index(drop=True), wanted)
    else:
        found = _tables.read_table(path := user_path(table), wanted, encoding, MAX_BYTES)
    texts, labels = found[0].astype(object).map(_tables.clean), _tables.as_labels(path, found[1])
    _tables.refuse(path, texts[texts == ""], "but needs text. Fill it in or delete the row.")
    for cells in (texts, labels):
        garbled = cells[cells.str.contains(r"[\x00-\x1f\x7f-\x9f]")]
        _tables.refuse(path, garbled, "with a control character. Remove it, or check the encoding.")
    return pd.DataFrame({"text": texts, "label": labels})


def read_words(path: str | Path, encoding: str | None = None) -> Words:
    """The words of each label in a table. A repeated row counts once."""
    rows = read_examples(path, encoding=encoding).drop_duplicates()
    check_spelling(rows["label"], path, strict=True)
    for at, word, label in rows[rows.duplicated("text")].itertuples():
        first, unit = (rows["text"] == word).idxmax(), rows.index.name
        raise InputError(
            f"{path}, {unit} {at}: {word[:60]!r} has the label {label!r}, but "
            f"{rows['label'][first]!r} on {unit} {first}. Keep one of the two rows."
        )
    if not 2 <= (n_classes := rows["label"].nunique()) <= MAX_CLASSES:
        raise InputError(
            f"{path} has {n_classes:,} different labels, but from 2 to {MAX_CLASSES} are allowed. "
            "Check that the header names the right columns."
        )
    return {label: sorted(words) for label, words in rows.groupby("label")["text"]}


def loosely(text: str) -> str:
    """What two texts share if one is probably a slip for the other."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".,;")


def check_spelling(labels: pd.Series, source: object, *, strict: bool) -> None:
    """Unless ``strict``, it only warns: 'a' and 'A' are two classes of handwritten letters."""
    usual = labels.groupby(labels.map(loosely)).transform("first")
    for at, other in usual[usual != labels].head(1).items():
        unit, first = labels.index.name, (labels == other).idxmax()
        slip = f"{source}, {unit} {at}: the label {labels[at]!r} is spelt {other!r} on {unit} "
        slip += f"{first}."
        if strict:
            raise InputError(f"{slip} Use one spelling, or names that differ by more.")
        warnings.warn(f"{slip} They are taken as two classes.", stacklevel=1)
