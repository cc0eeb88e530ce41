"""Reading a table with a header row, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from isotropy_icl.errors import InputError

# The names that a column may have. The first wins if a table has several of them.
Headers = tuple[str, ...]
TEXT_HEADERS = ("text", "word", "term", "sentence", "texts", "words", "terms", "sentences")
_LAST_RESORTS = ("sentence", "sentences", "y")  # these often stand beside the wanted column
LABEL_HEADERS = ("label", "class", "category", "labels", "classes", "categories")

# With more code pages to choose from, small Western files are taken for Baltic or Vietnamese.
_ENCODINGS = ["ascii", "utf_8", "cp1252", "cp1251"]
_ENCODINGS += [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\x1a"))
_NON_ASCII_WORD = re.compile(r"\w{0,30}[^\x00-\x7f]\w{0,30}")
_MARKDOWN_RULE = re.compile(r"[ |:+]*-[ |:+-]*\n")


def clean(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).translate(_INVISIBLE).split())


def loosely(label: str) -> str:
    """What two labels share if one is probably a slip for the other."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")


def column_name(cell: str) -> str:
    return clean(cell).strip("*`").casefold()


class Table:
    """A file whose header has each of the ``wanted`` columns. Its rows can be read once.

    ``names`` is the header, and ``columns`` gives the place of each wanted column in it. The last
    of them holds the label.
    """

    def __init__(self, path: Path, wanted: list[Headers], encoding: str | None, max_bytes: int):
        self.path = path
        self._lines = _read_lines(path, encoding, max_bytes)
        self._header_line, self._delimiter, self.names = self._find_header(wanted)
        self.columns = [self._column(allowed) for allowed in wanted]
        self.width = max(index for index, name in enumerate(self.names) if name) + 1

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def text(self, line: int, cells: list[str], column: int, kind: str) -> str:
        """A cell that must hold some text."""
        text = clean(cells[column]) if column < len(cells) else ""
        if not text:
            row = self._delimiter.join(cells)[:60]
            raise self.error(line, f"the row {row!r} has no {kind}. Fill it in or delete the row.")
        if control := _CONTROL.search(text):
            raise self.error(
                line,
                f"the row holds the control character {control[0]!r}. "
                "Remove it, and check the file's encoding.",
            )
        return text

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells, less empty rows, code fences and repeated headers."""
        for line, cells in self._split():
            pairs = zip(cells, self.names, strict=False)
            if not any(map(clean, cells)) or (len(cells) == 1 and clean(cells[0]) == "```"):
                continue
            if len(cells) >= self.width and all(column_name(cell) == name for cell, name in pairs):
                continue
            if any(map(clean, cells[self.width :])):
                raise self.error(
                    line,
                    "the row has more cells than the header has names. "
                    f"Put quotation marks around a cell that contains {self._delimiter!r}.",
                )
            yield line, cells

    def _find_header(self, wanted: list[Headers]) -> tuple[int, str, list[str]]:
        """The header's line number, delimiter and names. Title rows may stand above it."""
        first = ""
        for number, line in enumerate(itertools.islice(self._lines, 100), start=1):
            first = first or line.strip()
            for delimiter in ",;\t|":
                start = line[: csv.field_size_limit()]
                cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
                names = list(map(column_name, cells))
                if all(set(names) & set(allowed) for allowed in wanted):
                    return number, delimiter, names
        columns = " and ".join(f"a column {allowed[0]!r}" for allowed in wanted)
        raise InputError(
            f"{self.path} needs a header row with {columns}, its cells separated by a comma, "
            f"semicolon or tab, but {f'it starts with {first[:60]!r}' if first else 'it is empty'}."
        )

    def _column(self, allowed: Headers) -> int:
        found = [name for name in self.names if name == allowed[0]]
        found = found or [name for name in self.names if name in allowed]
        found = [name for name in found if name not in _LAST_RESORTS] or found
        if len(found) > 1:
            raise InputError(
                f"{self.path} has {len(found)} columns that could hold the {allowed[0]}: "
                f"{', '.join(found)}. Name exactly one of them {allowed[0]!r}."
            )
        return self.names.index(found[0])

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        first = next(self._lines, "\n")
        lines = itertools.chain([first], self._lines)
        if self._delimiter == "|" and _MARKDOWN_RULE.fullmatch(first):
            return _markdown_rows(lines, self._header_line + 1)
        return self._csv_rows(lines, self._header_line + 1)

    def _csv_rows(self, lines: Iterator[str], line: int) -> Iterator[tuple[int, list[str]]]:
        lines, copies = itertools.tee(lines)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        start, labels, spanning = line, set(), []
        try:
            for cells in reader:
                source = list(itertools.islice(copies, start + reader.line_num - line))
                if len(source) > 1:
                    spanning.append((line, source, cells))
                labels.update(cells[self.columns[-1] : self.columns[-1] + 1])
                yield line, cells
                line += len(source)
        except csv.Error as error:
            raise self.error(
                line,
                f"cannot split the row ({error}). A cell that opens with a quotation mark must "
                "close with one, and any inside it must be doubled.",
            ) from error
        labels = set(map(clean, labels))
        for line, source, cells in spanning:
            if self._swallows_rows(source, cells, labels):
                raise self.error(
                    line,
                    f"a quotation mark opens a cell that runs on to line {line + len(source) - 1}, "
                    "over what look like rows. Remove the mark, or write the cell on one line.",
                )

    def _swallows_rows(self, source: list[str], cells: list[str], labels: set[str]) -> bool:
        """Whether a cell of several lines comes from two stray quotation marks, and is no prose."""
        rows = [line.rstrip(self._delimiter + "\n").split(self._delimiter) for line in source]
        rows = [row for row in rows if any(map(clean, row))]
        fitting = [row for row in rows if max(*self.columns, 1) < len(row) <= self.width]
        if len(fitting) < max(2, 0.75 * len(rows)):
            return False
        own = [clean(row[self.columns[-1]]).strip('"') for row in fitting]
        quoted = "".join(cell for cell in cells if "\n" in cell)
        unspaced = re.search(re.escape(self._delimiter) + r"\S", quoted)
        return bool(unspaced) or len(set(own)) < len(own) or len(labels.intersection(own)) > 1


def _markdown_rows(lines: Iterator[str], start: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, start):
        if not _MARKDOWN_RULE.fullmatch(line):
            yield number, [cell.replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _read_lines(path: Path, encoding: str | None, max_bytes: int) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes / 1e6:,.0f} MB.")
    not_text = InputError(
        f"{path} is not text in {encoding or 'a known encoding'}. Name its encoding with "
        "--encoding or, if it is a workbook or an archive, save the table as 'CSV UTF-8'."
    )
    assumed = encoding or _likeliest_encoding(data)
    if assumed is None:
        raise not_text
    warn = not (encoding or assumed.startswith("utf"))
    try:
        for line in io.TextIOWrapper(io.BytesIO(data), assumed):
            if "\0" in line:
                raise not_text
            if warn and not line.isascii() and (word := _NON_ASCII_WORD.search(line)):
                warn = False
                warnings.warn(
                    f"{path} is not Unicode, so it was read as {assumed}, which gives "
                    f"{word[0]!r}. If that is wrong, name its encoding with --encoding.",
                    stacklevel=1,
                )
            yield line.lstrip("\ufeff").rstrip(" \n") + "\n"
    except UnicodeError as error:
        raise not_text from error
    except LookupError as error:
        raise InputError(f"Unknown encoding {encoding!r}. Try one such as cp1250.") from error


def _likeliest_encoding(data: bytes) -> str | None:
    # A table is mostly punctuation, which the default threshold takes for a wrong decoding.
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0)
    # Bytes are hardly ever valid UTF-8 by chance. Code pages go by their likeness to a language.
    best = max(readings, key=lambda each: (each.encoding == "utf_8", each.coherence), default=None)
    return best.encoding if best else None
