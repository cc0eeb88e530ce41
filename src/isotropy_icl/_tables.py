"""Reading a table with a header row, as people and programs save it."""

import csv
import gzip
import io
import json
import re
import unicodedata
import warnings
import zlib
from decimal import Decimal
from pathlib import Path

import pandas as pd
from pyarrow import parquet

from isotropy_icl.errors import InputError

# The names that a column may have. The first wins if a table has several of them.
Headers = tuple[str, ...]
Columns = list[pd.Series]
TEXT_HEADERS = ("text", "word", "term", "sentence", "texts", "words", "terms", "sentences")
LABEL_HEADERS = ("label", "labels", "class", "category", "target", "y", "classes", "categories")
_LAST_RESORTS = ("sentence", "sentences", "target", "y")  # often beside the wanted column
_NO_LABEL = r"(?:NA|#?N/A|n/a|<NA>|nan|NaN|None|null|NULL|#[A-Z/0]+[!?])?"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\x1a"))
_RULE = re.compile(r"[ |:+]*-[ |:+-]*")  # under the header of a Markdown table
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d{1,3})?")
_QUOTING = "Quote a whole cell if it holds a separator, and double any quotation mark inside it."


def read_table(path: Path, wanted: list[Headers], encoding: str | None, limit: int) -> Columns:
    """The ``wanted`` columns, of which the last holds the labels, and then all other named ones."""
    kind = path.suffix.lower()
    try:
        with gzip.open(path) if kind == ".gz" else path.open("rb") as file:
            size = file.seek(limit) + len(file.read(1))  # unpacked, with none of it kept
            if kind == ".parquet":
                groups = parquet.read_metadata(path).to_dict()["row_groups"]
                size = sum(group["total_byte_size"] for group in groups)
            if size > limit:
                raise InputError(f"it holds more than the limit of {limit / 1e6:,.0f} MB.")
            if kind == ".parquet":
                return pick(parquet.read_table(path).to_pandas(ignore_metadata=True), wanted)
            file.seek(0)
            text = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)))
            lines = [line.replace("\0", "").lstrip("\ufeff").rstrip(" \n\x1a") for line in text]
        return pick(_read_lines(path, lines, wanted), wanted)
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'Unicode'} text. Name its encoding, as in --encoding "
            "cp1252. If it is a workbook or an archive, save the table as 'CSV UTF-8'."
        ) from None
    except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def pick(table: pd.DataFrame, wanted: list[Headers]) -> Columns:
    table = table.rename(columns=column_name).rename_axis(table.index.name or "row")
    names = [_find_column(list(table), allowed) for allowed in wanted]
    if table.empty:
        raise InputError("The table has a header, but no rows.")
    return [*map(table.get, names), *(c for name, c in table.items() if name not in ["", *names])]


def clean(cell: object) -> str:
    text = "" if pd.isna(cell) is True else str(cell)
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def column_name(cell: object) -> str:
    return clean(cell).strip('*`" ').casefold()


def refuse(path: Path, cells: pd.Series, problem: str) -> None:
    """If there are any ``cells``, name the place and the value of the first."""
    if len(cells):
        place = f"{cells.index.name} {cells.index[0]}: column {cells.name!r}"
        raise InputError(f"{path}, {place} holds {clean(cells.iloc[0])[:60]!r}, {problem}")


def as_labels(path: Path, cells: pd.Series) -> pd.Series:
    """Labels as text. Those that spell one number get its shortest spelling."""
    labels, shortest = cells.astype(object).map(clean), dict[Decimal, str]()
    missing = labels[labels.str.fullmatch(_NO_LABEL)]
    refuse(path, missing, "which is no label. Fill it in, delete the row or rename the class.")
    numbers = sorted(sorted(filter(_NUMBER.fullmatch, labels.unique())), key=len)
    same = {each: shortest.setdefault(Decimal(each), each) for each in numbers}
    if merged := {each: short for each, short in same.items() if each != short}:
        warnings.warn(f"In {path}, one number is one class: {merged}.", stacklevel=1)
    return labels.replace(merged)


def _find_column(names: list[str], allowed: Headers) -> str:
    found = [name for name in names if name == allowed[0]]
    found = found or [name for name in names if name in allowed]
    found = [name for name in found if name not in _LAST_RESORTS] or found
    if len(found) != 1:
        raise InputError(f"Name exactly one of the columns {(found or names)[:8]} {allowed[0]!r}.")
    return found[0]


def _find_header(lines: list[str], wanted: list[Headers]) -> tuple[int, str, list[str]]:
    """The header's place, separator and names. Spaces come last, since titles have them too."""
    for place, separator in [(row, mark) for row in range(100) for mark in ",;\t|"] + [(0, " ")]:
        line = "".join(lines[place : place + 1]).removeprefix("# ")  # as numpy.savetxt starts it
        names = set(map(column_name, line.split(separator)))
        if separator in line and all(names.intersection(allowed) for allowed in wanted):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            return place, separator, list(map(column_name, cells))
    columns = " and ".join(f"a column {allowed[0]!r}" for allowed in wanted)
    start = f"it starts with {next(filter(None, lines))[:60]!r}" if any(lines) else "it is empty"
    raise InputError(f"it needs a header row with {columns}, but {start}.")


def _read_lines(path: Path, lines: list[str], wanted: list[Headers]) -> pd.DataFrame:
    place, separator, names = _find_header(lines, wanted)
    places = [names.index(_find_column(names, allowed)) for allowed in wanted]
    table = _split(lines, place, separator, len(names), places)
    width = max(index for index, name in enumerate(names) if name) + 1
    overfull = table.iloc[:, width:].notna().any(axis=1)
    if len(table) > 1 and overfull.all() and table[0].is_unique:
        warnings.warn(f"In {path}, the first cell of each row is taken as its name.", stacklevel=1)
        table = table.drop(columns=0)  # R gives that column no cell in the header
    elif overfull.any():
        raise InputError(f"line {overfull.idxmax()} has more cells than the header. {_QUOTING}")
    for line in table.index[table[width - 1].isna() & (table[width - 1].dtype == float)]:
        if len(wanted) == 1 and lines[line - 1].count(separator) < width - 1:
            raise InputError(f"line {line} has fewer cells than the header.")  # numbers would shift
    return table.iloc[:, :width].set_axis(names[:width], axis=1)


def _split(lines: list[str], top: int, separator: str, width: int, text: list[int]) -> pd.DataFrame:
    """The rows below ``top``, indexed by line, with a column to spare for R's row names."""
    markdown = separator == "|" and any(map(_RULE.fullmatch, lines[top : top + 2]))
    half_quoted = re.compile(
        rf'(^|[{separator}])"[^"{separator}]+"(?![{separator}]) *[^" {separator}]'
    )
    header = lines[top].casefold()
    for index, line in enumerate(lines):
        empty = not line.strip(separator + " \t\xa0") or (markdown and _RULE.fullmatch(line))
        if index <= top or empty or line.casefold() == header:
            lines[index] = ""
        elif markdown:
            lines[index] = re.sub(r"\\(?!\|)", r"\\\\", line)  # only a bar can be escaped
        elif '"' in line and half_quoted.search(line):
            raise InputError(f"line {index + 1} goes on after a quotation mark. {_QUOTING}")
    try:
        table = pd.read_csv(
            io.BytesIO("\n".join([separator * width, *lines[1:]]).encode()),
            sep=separator,
            names=range(width + 1),
            dtype={column + shift: object for column in text for shift in (0, 1)},
            quoting=csv.QUOTE_NONE if markdown else csv.QUOTE_MINIMAL,
            escapechar="\\" if markdown else None,
            na_values=[""],
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        at = re.search(r"(row|line) (\d+)", str(error))  # its rows count from 0
        row = f"row {int(at[2]) + (at[1] == 'row')}" if at else "a row"
        raise InputError(f"{row} has too many cells or an open quotation. {_QUOTING}") from error
    labels, starts = set(map(clean, table[text[-1]].unique())), [1]
    for cells in table.select_dtypes(exclude="number").to_numpy(object):
        tall = "".join(cell for cell in map(str, cells) if "\n" in cell)
        first, last = starts[-1], starts[-1] + tall.count("\n")
        if separator in tall and _are_rows(lines[first - 1 : last], separator, text[-1], labels):
            raise InputError(f"a stray quotation mark joins the rows on lines {first} to {last}.")
        starts.append(last + 1)
    table.index = pd.Index(starts[:-1], name="line")
    return table[table[0] != "```"].dropna(how="all")


def _are_rows(lines: list[str], separator: str, label_at: int, labels: set[str]) -> bool:
    """Whether the lines that one cell spans are rows, with labels or no space after a separator."""
    split = [line.rstrip(separator).split(separator) for line in lines if line]
    rows = [cells for cells in split if len(cells) == len(split[0]) > max(label_at, 1)]
    own = [clean(cells[label_at]).strip('"') for cells in rows]
    unspaced = not any(cell.startswith(" ") for cells in rows for cell in cells)
    labelled = len(set(own)) < len(own) or len(labels.intersection(own)) > 1
    return len(rows) >= max(2, 0.75 * len(split)) and (unspaced or labelled)
