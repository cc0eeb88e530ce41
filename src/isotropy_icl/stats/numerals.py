"""Numbers as a reader sees them."""

import re

# Code and formulas are matched only to be passed over.
_WITH_E = re.compile(r"(`+).*?\1|\$[^$]+\$|\b(?P<digits>\d(?:\.\d+)?)e(?P<power>[-+]\d{2,3})\b")
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_LARGEST_POWER_IN_FULL = 6


def format_number(value: float, spec: str) -> str:
    """Like ``format``, but a value that rounds to 0 loses its minus sign.

    >>> format_number(-0.0001, ".3f")
    '0.000'
    """
    text = format(value, spec)
    is_nonzero = any(letter in text for letter in "123456789i")  # i, as in inf
    return text if is_nonzero else format(abs(value), spec)


def typeset(value: float, spec: str) -> str:
    """A number for a page, where `format_number` suits a terminal.

    >>> typeset(0.00004, ".3g")
    '4 × 10⁻⁵'
    """
    return without_e(format_number(value, spec))


def without_e(markdown: str) -> str:
    """With numbers as a book prints them, where Python's formatting has used an ``e``.

    >>> without_e("from -1.9e-05 to 2.84e+03, with `lr=1e-04`")
    'from -1.9 × 10⁻⁵ to 2,840, with `lr=1e-04`'
    """
    return _WITH_E.sub(_rewritten, markdown)


def _rewritten(found: re.Match[str]) -> str:
    if not found["power"]:
        return found[0]

    power = int(found["power"])
    value = float(found[0])
    if 0 < power <= _LARGEST_POWER_IN_FULL and value.is_integer():
        return f"{value:,.0f}"
    return f"{found['digits']} × 10{str(power).translate(_RAISED)}"
