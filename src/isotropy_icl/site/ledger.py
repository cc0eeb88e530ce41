"""What gathers all chapters: the tables of claims, their tally, and the build's status."""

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
from isotropy_icl.chapter.claims import OURS, Claim, Verdict
from isotropy_icl.site.execute import Executed
from isotropy_icl.site.pages import EXTRA, badge
from isotropy_icl.site.sources import read_yaml

_PACKAGES = ("torch", "numpy", "scipy", "transformers", "papermill", "jupyter-book")

Row = tuple[str, ...]


def write_ledger(runs: list[Executed], stage: Path, profile: str, device: str) -> None:
    """Write the fragments that pages in ``book/`` include, and ``claims.json``."""
    items = read_yaml(stage / "paper.yml") if (stage / "paper.yml").exists() else {}
    papers: dict[str, list[Row]] = {item: [] for item in items}
    ours, entries, counts = [], [], Counter[str]()
    for run in runs:
        subject = run.title.rpartition(": ")[2]  # without the number of the paper's theorem
        for claim in (Claim(**record["claim"]) for record in run.records("claim")):
            link = f"notebooks/{run.name}.html#claim-{claim.name}"
            entries.append(asdict(claim) | {"item": claim.item, "link": link})
            if claim.is_ours:
                topic = subject if claim.reference == OURS else claim.reference
                ours.append(_row(topic[0].upper() + topic[1:], claim, link))
            else:
                papers.setdefault(claim.reference, []).append(_row(claim.reference, claim, link))
                counts[claim.verdict] += not claim.slip
    rows: list[Row] = []
    for item, judged in papers.items():
        rows += judged or [(item, *(items[item] or ["", "not in this build"]))]
    fragments = {
        "tally": _tally(counts),
        "claims": "\n\n".join(
            [
                "## The paper's results",
                _table(("item", "statement", "verdict"), rows),
                "## This book's theorems and findings",
                _table(("topic", "statement", "verdict"), ours),
            ]
        ),
        "status": _status(runs, profile, device),
    }
    (stage / "_generated").mkdir()
    for name, text in fragments.items():
        (stage / "_generated" / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    shown = profile if all(run.profile == profile for run in runs) else "mixed"
    ledger = {"format_version": 1, "profile": shown, "claims": entries}
    (stage / EXTRA / "claims.json").write_text(json.dumps(ledger, indent=1))


def _row(title: str, claim: Claim, link: str) -> Row:
    mended = f" *Correction.* {claim.correction}" if claim.correction else ""
    return f'<a href="{link}">{escape(title)}</a>', claim.statement + mended, badge(claim.verdict)


def _table(head: Row, rows: list[Row]) -> str:
    lines = [head, ("---",) * len(head), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if rows else "None in this build."


def _tally(counts: Counter[str]) -> str:
    """A verdict that nothing got is left out, but for the one that a reader would look for."""
    parts = [
        f'<a href="claims.html?verdict={v.name.lower()}">{counts[v]} {badge(v)}</a>'
        for v in Verdict
        if counts[v] or v == Verdict.FAILS
    ]
    failed, mended = counts[Verdict.FAILS], counts[Verdict.CORRECTED]
    return (
        f"Of the paper's {counts.total()} results, {failed or 'none'} failed outright, and "
        f"{mended or 'none'} needed a correction.\n\n"
        f'<p class="tally">{" ".join(parts)}</p>'
    )


def _status(runs: list[Executed], profile: str, device: str) -> str:
    rows: list[Row] = []
    for run in runs:
        origin = " ".join(record["text"] for record in run.records("provenance"))
        page = f"[{run.title}](notebooks/{run.name}.ipynb)"
        notes = f"{run.origin if run.kept else ''} {origin or 'Computed live.'}"
        rows.append((page, f"{run.content.metadata.papermill.duration:.0f} s", notes))
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"Built on {datetime.now(UTC):%Y-%m-%d} at the `{profile}` profile, on "
        f"{describe_hardware(device)}.\n\n{_table(('chapter', 'run time', 'results'), rows)}\n\n"
        f"Versions: isotropy-icl {__version__}, Python {platform.python_version()}, {versions}."
    )
