"""Words and boxes for prose that holds values from a run."""

import re
from collections.abc import Iterable


def literal(text: object) -> str:
    """Markdown that shows a user's text as it is, in code type.

    >>> literal("<b>`x`</b>")
    '`` <b>`x`</b> ``'
    """
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def listed(items: Iterable[object]) -> str:
    """Items as a sentence lists them.

    >>> listed([1, 3, 5])
    '1, 3 and 5'
    """
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def plural(count: int, noun: str) -> str:
    """A count with its noun.

    >>> plural(1, "seed"), plural(2000, "step")
    ('1 seed', '2,000 steps')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def boxed(classes: str, markdown: str, anchor: str = "") -> str:
    named = anchor and f' id="{anchor}"'
    return f'<div class="{classes}"{named}>\n\n{markdown}\n\n</div>\n\n'
