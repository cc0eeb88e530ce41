"""The pages that gather all chapters: every claim, the corrections, and the build's status."""

import json
import platform
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from pathlib import Path

from isotropy_icl import __version__
from isotropy_icl._devices import describe_hardware
from isotropy_icl.chapter.claims import OURS, PAPER_ITEMS, Claim, Verdict
from isotropy_icl.site.cards import badge, claim_card
from isotropy_icl.site.execute import Executed
from isotropy_icl.site.pages import EXTRA, earlier_build

_PACKAGES = ("torch", "numpy", "scipy", "transformers", "papermill", "jupyter-book")

Linked = list[tuple[Claim, str]]


def write_ledger(runs: list[Executed], stage: Path, profile: str, device: str) -> None:
    """Write the fragments that pages in ``book/`` include, and ``claims.json``."""
    claims = [
        (claim, f"notebooks/{run.name}.html#claim-{claim.name}")
        for run in runs
        for claim in (Claim(**record["claim"]) for record in run.records("claim"))
    ]
    papers = [pair for pair in claims if pair[0].reference != OURS and not pair[0].slip]
    slips = [pair for pair in claims if pair[0].slip]
    fragments = {
        "tally": _tally([claim for claim, _ in papers]),
        "claims": _claims(papers, slips, [pair for pair in claims if pair[0].reference == OURS]),
        "slips": "\n\n".join(claim_card(*pair) for pair in slips),
        "corrections": _cards(papers, Verdict.CORRECTED),
        "contradictions": _cards(papers, Verdict.FAILS),
        "status": _status(runs, profile, device),
    }
    (stage / "_generated").mkdir()
    for name, text in fragments.items():
        (stage / "_generated" / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    entries = [asdict(claim) | {"item": claim.item, "link": link} for claim, link in claims]
    shown = profile if all(run.profile == profile for run in runs) else "mixed"
    ledger = {"format_version": 1, "profile": shown, "claims": entries}
    (stage / EXTRA).mkdir(exist_ok=True)
    (stage / EXTRA / "claims.json").write_text(json.dumps(ledger, indent=1))


def _tally(claims: list[Claim]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    parts = [
        f'<a href="claims.html?verdict={v.name.lower()}">{counts[v]} {badge(v)}</a>'
        for v in Verdict
        if counts[v]
    ]
    return f'<p class="tally">{" ".join(parts)}</p>'


def _cards(claims: Linked, verdict: Verdict) -> str:
    cards = [claim_card(claim, link) for claim, link in claims if claim.verdict == verdict]
    return "\n\n".join(cards) or "This build found none."


def _claims(papers: Linked, slips: Linked, ours: Linked) -> str:
    numbered = {item: [pair for pair in papers if pair[0].item == item] for item in PAPER_ITEMS}
    in_text = [pair for pair in papers if not pair[0].item]
    places = dict(numbered)
    for claim, link in sorted(in_text, key=lambda pair: pair[0].reference):
        places.setdefault(claim.reference.partition(",")[0], []).append((claim, link))
    rows = ["| where | verdicts |", "|---|---|"]
    for place, pairs in places.items():
        verdicts = [
            f'<a href="{link}">{badge(claim.verdict)}</a> '
            + escape(claim.reference.removeprefix(place).lstrip(", "))
            for claim, link in pairs
        ]
        verdicts += [f'<a href="{to}">a slip of the pen</a>' for c, to in slips if c.item == place]
        rows.append(f"| {place} | {'<br>'.join(verdicts) or 'not in this build'} |")
    sections = {
        "Numbered statements, tables and figures": [p for ps in numbered.values() for p in ps],
        "Claims in the paper's text": in_text,
        "Slips of the pen": slips,
        "This book's own claims": ours,
    }
    scope = (
        f"All {len(papers)} verdicts on the paper's results. The page ends with {len(slips)} on "
        f"slips of the pen and {len(ours)} on this book's own claims, which are not counted."
    )
    parts = ["## At a glance", scope, "\n".join(rows)]
    for title, pairs in sections.items():
        if pairs:
            parts += [f"## {title}", *(claim_card(*pair) for pair in pairs)]
    return "\n\n".join(parts)


def _status(runs: list[Executed], profile: str, device: str) -> str:
    rows = ["| chapter | run time | results |", "|---|---|---|"]
    for run in runs:
        notes = " ".join(record["text"] for record in run.records("provenance"))
        origin = " ".join(notes.split()).replace("|", r"\|") or "Computed live."
        origin = f"{earlier_build(run)} {origin}".strip()
        rows.append(
            f"| [{run.title}](notebooks/{run.name}.ipynb) | {run.seconds:.0f} s | {origin} |"
        )
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return "\n\n".join(
        [
            f"Built on {datetime.now(UTC):%Y-%m-%d} at the `{profile}` profile, "
            f"on {describe_hardware(device)}.",
            "\n".join(rows),
            f"Versions: isotropy-icl {__version__}, "
            f"Python {platform.python_version()}, {versions}.",
        ]
    )
