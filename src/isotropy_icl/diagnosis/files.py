"""Reading embeddings and their labels from saved arrays or from a table."""

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import without_tensors
from isotropy_icl._project import user_path
from isotropy_icl._tables import LABEL_HEADERS, as_labels, column_name, read_table, refuse
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.language.words import check_spelling

Array = NDArray[Any]
WORD_VECTORS = Path(__file__).parent / "data" / "word_vectors.npz"
MAX_BYTES = 2_000_000_000

_VECTOR_NAMES = ("x", "embeddings", "embedding", "vectors", "vector", "features", "data")
_METADATA = re.compile(
    r"(.*[ _.])?(id|idx|index|timestamp|date)|row|#|unnamed: [\d.]+|level_\d+|__index.*|text|word"
    r"|(label|class|category|target)([ _.]?\d+|[ _.](code|encoded|num))?"
)
_AROUND_NUMBERS = re.compile(r"[a-z][\w.]*\(|[a-z_]+=[^,)]*|[\[\](){},]")  # as in np.float64(0.1)
_SURELY_DECIMAL = re.compile(r"(?<![\d,])0,|\d{4},|,(?!\d{3}(?![\deE]))")
_COMMAS_IN_DOUBT = re.compile(r"[^.]*\d,\d+[,;]? +[-\d]")  # as in [0,5, 1,25]
_FULL_LISTS = "but the lists must be of one length, with only finite numbers and no '...'."
_SAVING = "Save it with numpy.savez(path, x=embeddings, y=labels), text labels as dtype=str."


def read_embeddings(
    path: str | Path,
    label: str | None = None,
    encoding: str | None = None,
    columns: list[str] | None = None,
) -> tuple[Array, Array]:
    """The embeddings and the labels in an ``.npz`` or ``.pt`` file, or in a table.

    :param label: the name of the column or array of labels, if it is not a usual one.
    :param encoding: a table's encoding, if it is not Unicode.
    :param columns: the columns, or the array, that make the vector. ``e*`` means e0, e1, and so on.

    >>> x, y = read_embeddings(WORD_VECTORS)
    >>> x.shape[1], len(set(y))
    (384, 13)
    """
    path = user_path(path)
    if path.suffix.lower() in (".npz", ".npy", ".pt", ".pth"):
        return _read_arrays(path, label, columns)
    headers = (column_name(label),) if label else LABEL_HEADERS
    cells, *others = read_table(path, [headers], encoding, MAX_BYTES)
    check_spelling(labels := as_labels(path, cells), path, strict=False)
    chosen = _named(others, columns) if columns else _choose(path, others, labels)
    return _as_matrix(path, chosen), labels.to_numpy(object)


def _read_arrays(path: Path, label: str | None, columns: list[str] | None) -> tuple[Array, Array]:
    try:
        with path.open("rb") as file:
            saved = np.lib.npyio.NpzFile(file) if "np" in path.suffix.lower() else _tensors(file)
            x_name, x = _pick(saved, columns, _VECTOR_NAMES, lambda array: array.ndim == 2)
            shapes, given = [(len(x),), (len(x), 1)], [label] if label else None
            y_name, y = _pick(saved, given, ("y", *LABEL_HEADERS), lambda a: a.shape in shapes)
            y = np.char.decode(y) if y.dtype.kind == "S" else y
    except Exception as error:  # a damaged file can fail in any of a dozen ways
        why = "it is not a torch file of plain tensors" if "weights_only" in str(error) else error
        raise InputError(f"Cannot read {path}: {why}. {_SAVING}") from error
    if len(saved) > 2 and (x_name, y_name) != ("x", "y") and not (label and columns):
        warnings.warn(f"{path}: the vectors are {x_name!r}, the labels {y_name!r}.", stacklevel=1)
    labels = as_labels(path, pd.Series(y.ravel().tolist(), name=y_name).rename_axis("row"))
    return x, labels.to_numpy(str) if y.dtype.kind == "U" else y.ravel()


def _tensors(file: Any) -> dict[str, Any]:
    saved = torch.load(file, map_location="cpu", weights_only=True)
    named = saved.items() if isinstance(saved, dict) else zip("xy", saved, strict=False)
    return {str(name): without_tensors(value) for name, value in named}


def _pick(
    saved: Mapping[str, Any], given: list[str] | None, usual: tuple[str, ...], fits: Callable
) -> tuple[str, Array]:
    """The array with the given name, or with a usual one, or else the only one of its shape."""
    named = given or [name for each in usual for name in saved if name.casefold() == each]
    found = (name for name in named or saved if name in saved and fits(np.asarray(saved[name])))
    if (name := next(found, None)) is None or ((given or not named) and next(found, None)):
        raise InputError(f"--columns must name a matrix, and --label its labels, in {list(saved)}")
    return name, np.asarray(saved[name])


def _families(columns: list[pd.Series]) -> dict[str, list[pd.Series]]:
    """Columns whose names differ only in their numbers, in those numbers' order."""
    families: dict[str, list[pd.Series]] = {}
    for column in sorted(columns, key=lambda each: [*map(int, re.findall(r"\d+", each.name))]):
        families.setdefault(re.sub(r"\d+", "*", column.name), []).append(column)
    return {name: family for name, family in families.items() if "*" in name and family[1:]}


def _named(columns: list[pd.Series], names: list[str]) -> list[pd.Series]:
    known = _families(columns) | {column.name: [column] for column in columns}
    keys = [name.strip().casefold() for name in names]
    if unknown := [key for key in keys if key not in known]:
        raise unknown_name("column", unknown[0], list(known)[:30])
    return [column for key in keys for column in known[key]]


def _choose(path: Path, columns: list[pd.Series], labels: pd.Series) -> list[pd.Series]:
    """The list column or the numbered family, or failing both the columns of numbers."""
    allowed = [column for column in columns if not _is_metadata(column, labels)]
    sizes = {column.name: _size(column) for column in allowed}
    numbers = [column for column in allowed if sizes[column.name] == 1]
    sets = {column.name: [column] for column in allowed if sizes[column.name] > 1}
    sets |= {key: own for key, own in _families(allowed).items() if any(sizes[c.name] for c in own)}
    chosen, *rivals = sets.values() or [numbers]
    if rivals or 2 * sum(max(sizes[column.name], 1) for column in chosen) < len(numbers):
        raise InputError(f"Which numbers of {path} are the vector? Give --columns: {list(sets)}.")
    if not chosen:
        raise InputError(
            f"{path} has no columns of numbers that make a vector. Name them with --columns, or "
            "embed its text with a --model such as sentence-transformers/all-MiniLM-L6-v2."
        )
    used = dict.fromkeys(column.name for column in chosen)
    if (unused := [column.name for column in columns if column.name not in used]) or not sets:
        warnings.warn(
            f"{path}: the labels are {labels.name!r}, and the vector is {list(sets or used)}. "
            f"Not used: {unused or 'nothing'}. To choose others, give --label or --columns.",
            stacklevel=1,
        )
    return chosen


def _is_metadata(column: pd.Series, labels: pd.Series) -> bool:
    """By its name, or as a row number, a Unix time, an identifier or a code for the label."""
    named = bool(_METADATA.fullmatch(column.name))
    if named or len(column) < 8 or not _number(column.iloc[0]).is_integer():
        return named
    values = pd.to_numeric(column, errors="coerce")
    coded = 1 < values.nunique() == labels.nunique() == len({*zip(values, labels, strict=True)})
    unique = len(values) >= 20 and values.is_unique and (values % 1 == 0).all()
    counts = (values.diff().iloc[1:] == 1).all()
    return counts or coded or values.min() > 1e9 or (unique and not re.search(r"\d", column.name))


def _number(cell: Any) -> float:
    if isinstance(cell, str):  # Python alone takes 2020_01 for a number
        cell = cell.replace(",", ".").replace("−", "-").replace("_", "?")
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan


def _numbers(cell: Any) -> Array:
    if isinstance(cell, str) and re.match(r"\s*[\w.]*[\[({].*[,\s]", cell):
        cell = _AROUND_NUMBERS.sub(" ", cell).split()
    return np.array([*map(_number, cell if isinstance(cell, list | np.ndarray) else [str(cell)])])


def _size(column: pd.Series) -> int:
    """How many numbers a typical cell holds, so that one bad cell does not hide its column."""
    sizes = sorted(np.isfinite(_numbers(cell)).sum() for cell in column.dropna().iloc[:9])
    return sizes[len(sizes) // 2] if sizes else 0


def _as_matrix(path: Path, columns: list[pd.Series]) -> Array:
    parts, commas, points = [], [], False
    for column in columns:
        if column.dtype.kind in "iuf":
            values = column.to_numpy(float)[:, None]
            points = points or (values % 1)[abs(values) > 1].any()  # as in 1.234
        elif (size := _size(column)) > 1:
            doubtful = [bool(type(cell) is str and _COMMAS_IN_DOUBT.match(cell)) for cell in column]
            refuse(path, column[doubtful], "whose commas could mark decimals. Use decimal points.")
            rows = list(map(_numbers, column))
            refuse(path, column[[len(row) != size for row in rows]], _FULL_LISTS)
            values = np.stack(rows)
        else:
            values, text = column.map(_number).to_numpy(float)[:, None], column.map(str)
            commas.append(column[text.str.contains(",", regex=False)])
            points = points or text.str.contains(".", regex=False).any()
        refuse(path, column[~np.isfinite(values).all(axis=1)], "but needs finite numbers.")
        parts.append(values)
    if points or not any(_SURELY_DECIMAL.search(cell) for cells in commas for cell in cells):
        for cells in commas:
            refuse(path, cells, "whose comma could mark thousands. Use only a decimal point.")
    return np.hstack(parts)
