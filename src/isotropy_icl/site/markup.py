"""Small pieces of Markdown and HTML that notebooks, pages and the ledger share."""

import re
from collections.abc import Iterable
from html import escape

from isotropy_icl.site.claims import Claim, Verdict

# The key under which a notebook output's metadata holds its record.
RECORD_KEY = "isotropy_icl"


def literal(text: object) -> str:
    """Markdown that shows a user's text as it is, in code type.

    >>> literal("<b>`x`</b>")
    '`` <b>`x`</b> ``'
    """
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def listed(items: Iterable[object]) -> str:
    """
    >>> listed([1, 3, 5])
    '1, 3 and 5'
    """
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def block(tag: str, attributes: str, *paragraphs: str) -> str:
    """An HTML element whose content is still read as Markdown."""
    return "\n\n".join([f"<{tag} {attributes}>", *paragraphs, f"</{tag}>"])


def badge(verdict: str) -> str:
    return f'<span class="verdict {Verdict(verdict).name.lower()}">{verdict}</span>'


def claim_card(claim: Claim, link: str | None = None) -> str:
    """The claim in its chapter or, given a ``link`` to there, in a list of claims."""
    title = escape(claim.reference)
    anchor = "" if link else f' id="claim-{claim.name}"'
    if link:
        title = f'<a href="{link}">{title}</a>'
    heading = f'<p class="claim-head"><strong>{title}</strong> {badge(claim.verdict)}</p>'
    style = Verdict(claim.verdict).name.lower()
    return block("div", f'class="claim {style}"{anchor}', heading, claim.markdown())
