"""The HTML of claims, which pages and the ledger share."""

from html import escape

from isotropy_icl.chapter.claims import OURS, Claim, Verdict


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
    heading = f"<strong>{title}</strong> {badge(claim.verdict)} {claim.statement}"
    style = Verdict(claim.verdict).name.lower()
    counted = "" if claim.slip or claim.reference == OURS else " counted"
    return block("div", f'class="claim {style}{counted}"{anchor}', heading, claim.details())
