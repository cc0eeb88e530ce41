"""Tables as CSV in which text stays text."""

from typing import Any

import pandas as pd


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")  # the writer leaves a lone CR unquoted
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def to_csv(table: pd.DataFrame) -> str:
    safe = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = table[name].astype(object).map(_as_text)
    return safe.rename(columns=_as_text).to_csv(index=False, lineterminator="\n")
