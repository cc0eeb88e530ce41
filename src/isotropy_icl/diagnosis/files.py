"""Reading embeddings and their labels from a NumPy archive or a table."""

import itertools
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotropy_icl._project import user_path
from isotropy_icl._tables import LABEL_HEADERS, TEXT_HEADERS, Table, clean, column_name, loosely
from isotropy_icl.errors import InputError, unknown_name

WORD_VECTORS = Path(__file__).parent / "data" / "word_vectors.npz"
MAX_BYTES = 2_000_000_000
LABEL_NAMES = (*LABEL_HEADERS, "target", "y")

_VECTOR_NAMES = ("x", "embeddings", "embedding", "vectors", "features", "data")
_ROW_NAME = re.compile(r"(.*[ _.])?(id|idx|index)|row|#|unnamed: [\d.]+|level_\d+")
_SURELY_DECIMAL = re.compile(r"(?<![\d,])0,|\d{4},|,(?!\d{3}(?![\deE]))")


def read_embeddings(
    path: str | Path,
    label: str | None = None,
    encoding: str | None = None,
    columns: list[str] | None = None,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The embeddings and the labels in an ``.npz`` file, or in a table with a label column.

    :param label: the name of the column or array of labels, if it is not a usual one.
    :param encoding: a table's encoding, if it is not Unicode.
    :param columns: the names of a table's columns that make the vector.

    >>> x, y = read_embeddings(WORD_VECTORS)
    >>> x.shape[1], len(set(y))
    (384, 13)
    """
    path = user_path(path)
    if path.suffix.lower() in (".npz", ".npy"):
        return _read_archive(path, label)
    headers = (column_name(label),) if label else LABEL_NAMES
    return _read_table(Table(path, [headers], encoding, MAX_BYTES), columns)


def warn_of_near_labels(labels: list[str]) -> None:
    """Only a warning, since 'a' and 'A' are different classes among handwritten letters."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if (other := spellings.setdefault(loosely(label), label)) != label:
            warnings.warn(f"{other!r} and {label!r} are taken as two classes.", stacklevel=1)
            return


def _read_archive(path: Path, label: str | None) -> tuple[NDArray[Any], NDArray[Any]]:
    remedy = "Save it with numpy.savez(path, x=embeddings, y=labels), text labels as dtype=str."
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an .npz file ({error}). {remedy}") from error
    if label is not None and label not in arrays:
        raise unknown_name("array", label, arrays)

    def find(names: tuple[str, ...], ndim: int) -> NDArray[Any]:
        found = [name for name in arrays if name.casefold() in names]
        found = found or [name for name in arrays if arrays[name].ndim == ndim]
        if len(found) != 1:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise InputError(f"Cannot tell which array of {path} is which: {shapes}. {remedy}")
        return arrays[found[0]]

    labels = arrays[label] if label else find(LABEL_NAMES, 1)
    return find(_VECTOR_NAMES, 2), labels[:, 0] if labels.shape[1:] == (1,) else labels


def _read_table(table: Table, chosen: list[str] | None) -> tuple[NDArray[Any], NDArray[Any]]:
    rows = table.rows()
    head = list(itertools.islice(rows, 100))
    for name in chosen or []:
        if column_name(name) not in table.names:
            raise unknown_name("column", name, table.names)
    columns = sorted(table.names.index(column_name(name)) for name in chosen or [])
    columns = columns or _number_columns(table, [cells for _, cells in head])
    if table.names[table.columns[0]] == "y" and "x" in table.names and len(columns) > 1:
        message = f"The column y of {table.path} is taken for the label. Name another with --label."
        warnings.warn(message, stacklevel=1)
    numbers, vectors, labels = _Numbers(table), [], []
    for line, cells in itertools.chain(head, rows):
        labels.append(table.text(line, cells, table.columns[0], "label"))
        if len(cells) <= columns[-1]:
            raise table.error(line, f"the row has {len(cells)} cells, not {table.width}.")
        vectors.append(numbers.read(line, [cells[column] for column in columns], columns))
        if len(vectors[-1]) != len(vectors[0]):
            raise table.error(
                line, f"the row has {len(vectors[-1])} numbers, not {len(vectors[0])}."
            )
    numbers.check_commas()
    warn_of_near_labels(labels)
    return _without_counters(np.stack(vectors), table), np.array(labels, dtype=object)


def _number_columns(table: Table, head: list[list[str]]) -> list[int]:
    """All but the label, the rows' names and the columns in which nothing looks like a number."""
    if not head:
        raise InputError(f"{table.path} has a header, but no rows.")
    number = re.compile(r"[\s\[+−-]*(\.?\d[\d.,\s\]eE+−-]*|nan)", re.IGNORECASE)
    columns = [
        column
        for column, name in enumerate(table.names)
        if column != table.columns[0]
        and name not in ("", "target", *TEXT_HEADERS, *LABEL_HEADERS)
        and not _ROW_NAME.fullmatch(name)
        and any(number.fullmatch(cells[column]) for cells in head if column < len(cells))
    ]
    if not columns:
        raise InputError(
            f"{table.path} has no columns of numbers. To embed its text, name an encoder with "
            "--model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    used = {*columns, *table.columns}
    if unused := [name for column, name in enumerate(table.names) if name and column not in used]:
        warnings.warn(f"These columns of {table.path} are not used: {unused}.", stacklevel=1)
    return columns


def _without_counters(x: NDArray[Any], table: Table) -> NDArray[Any]:
    """A column that goes up by 1 a row gives the labels away, if the rows are sorted by them."""
    counters = [
        c for c in np.flatnonzero(x[-1] - x[0] == len(x) - 1) if (np.diff(x[:, c]) == 1).all()
    ]
    if len(x) < 8 or not counters:
        return x
    warnings.warn(f"A column of {table.path} only numbers the rows, and is not used.", stacklevel=1)
    return np.delete(x, counters, axis=1)


class _Numbers:
    """Reads rows of numbers, and sees that a file keeps to one decimal mark."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.first: dict[str, int] = {}  # the line on which each mark first stands
        self.commas_are_decimal = False

    def read(self, line: int, cells: list[str], columns: list[int]) -> NDArray[np.float64]:
        text = ";".join(cells)
        if "[" in text:  # a whole vector in one cell, as pandas writes a list or an array
            parts = [_entries(cell) for cell in cells]
            columns = [column for column, part in zip(columns, parts, strict=True) for _ in part]
            cells = list(itertools.chain(*parts))
            text = ";".join(cells)
        self.first = {mark: line for mark in ".," if mark in text} | self.first
        if "," in text and not self.commas_are_decimal:
            self.commas_are_decimal = bool(_SURELY_DECIMAL.search(text))
        try:
            values = np.array(text.replace(",", ".").split(";"), dtype=np.float64)
        except ValueError:
            values = np.array([])
        if len(values) == len(cells) and np.isfinite(values).all():
            return values
        return np.array([self._one(line, *each) for each in zip(cells, columns, strict=True)])

    def _one(self, line: int, cell: str, column: int) -> float:
        try:
            value = float(clean(cell).replace(",", ".").replace("−", "-"))
        except ValueError:
            value = np.nan
        if not np.isfinite(value):
            name = self.table.names[column]
            raise self.table.error(
                line, f"column {name!r} holds {cell[:40]!r}, not a finite number."
            )
        return value

    def check_commas(self) -> None:
        if "," in self.first and ("." in self.first or not self.commas_are_decimal):
            raise self.table.error(
                self.first[","],
                "a comma in a number could mark decimals or thousands here. Save every number "
                "with a decimal point and no thousands separator.",
            )


def _entries(cell: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", cell.strip("[] \n")) if "[" in cell else [cell]
