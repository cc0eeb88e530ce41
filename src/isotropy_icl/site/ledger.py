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
from isotropy_icl._devices import describe_hardware, resolve_device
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
    papers = [pair for pair in claims if pair[0].reference != OURS]
    fragments = {
        "tally": _tally([claim for claim, _ in papers]),
        "claims": _claims(claims),
        "corrections": _cards(papers, Verdict.CORRECTED),
        "contradictions": _cards(papers, Verdict.FAILS),
        "status": _status(runs, profile, device),
    }
    (stage / "_generated").mkdir()
    for name, text in fragments.items():
        (stage / "_generated" / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    entries = [asdict(claim) | {"item": claim.item, "link": link} for claim, link in claims]
    ledger = {"format_version": 1, "profile": profile, "claims": entries}
    (stage / EXTRA).mkdir(exist_ok=True)
    (stage / EXTRA / "claims.json").write_text(json.dumps(ledger, indent=1))


def _tally(claims: list[Claim]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    parts = [f"<span>{counts[v]} {badge(v)}</span>" for v in Verdict if counts[v]]
    return f'<p class="tally">{" ".join(parts)}</p>'


def _cards(claims: Linked, verdict: Verdict) -> str:
    cards = [claim_card(claim, link) for claim, link in claims if claim.verdict == verdict]
    return "\n\n".join(cards) or "This build found none."


def _claims(claims: Linked) -> str:
    numbered = {item: [pair for pair in claims if pair[0].item == item] for item in PAPER_ITEMS}
    rows = ["| item | verdicts |", "|---|---|"]
    for item, pairs in numbered.items():
        verdicts = [
            f'<a href="{link}">{badge(claim.verdict)}</a> '
            + escape(claim.reference.removeprefix(item).lstrip(", "))
            for claim, link in pairs
        ]
        rows.append(f"| {item} | {'<br>'.join(verdicts) or 'no chapter of this build covers it'} |")
    sections = {
        "Numbered statements, tables and figures": [p for ps in numbered.values() for p in ps],
        "Claims in the paper's text": [
            pair for pair in claims if not pair[0].item and pair[0].reference != OURS
        ],
        "This book's own claims": [pair for pair in claims if pair[0].reference == OURS],
    }
    parts = ["## At a glance", "\n".join(rows)]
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
            f"on {describe_hardware(resolve_device(device))}.",
            "\n".join(rows),
            f"Versions: isotropy-icl {__version__}, "
            f"Python {platform.python_version()}, {versions}.",
        ]
    )
