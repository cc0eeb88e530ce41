"""What gathers all chapters: the tables of claims, their tally, and the build's status."""

import json
import platform
from collections import Counter
from html import escape
from importlib.metadata import version
from pathlib import Path

from isotropy_icl import __version__
from isotropy_icl.chapter.claims import OURS, Verdict, badge, is_ours
from isotropy_icl.site.execute import run_time
from isotropy_icl.site.pages import records
from isotropy_icl.site.sources import Notebook, read_yaml

_PACKAGES = ("torch", "numpy", "scipy", "transformers", "papermill", "jupyter-book")

Row = tuple[str, ...]


def ledger_files(runs: list[Notebook], root: Path, profile: str, origin: str) -> dict[str, bytes]:
    """The fragments that pages in ``book/`` include, and ``claims.json``."""
    items = read_yaml(root / "book/paper.yml") if (root / "book/paper.yml").exists() else {}
    papers: dict[str, list[Row]] = {item: [] for item in items}
    ours, entries, counts = [], [], Counter[str]()
    for run in runs:
        subject = run.title.rpartition(": ")[2]  # without the number of the paper's theorem
        for claim in records(run.content, "claim"):
            entries.append(claim | {"link": f"notebooks/{run.name}.html#claim-{claim['name']}"})
            if is_ours(reference := claim["reference"]):
                topic = subject if reference == OURS else reference
                ours.append(_row(topic[0].upper() + topic[1:], entries[-1]))
            else:
                papers.setdefault(reference, []).append(_row(reference, entries[-1]))
                counts[claim["verdict"]] += not claim["slip"]
    rows: list[Row] = []
    for item, judged in papers.items():
        rows += judged or [(item, *(items[item] or ["", "not in this build"]))]
    shown = profile if all(r.content.metadata.build.profile == profile for r in runs) else "mixed"
    ledger = {"format_version": 1, "profile": shown, "claims": entries}
    texts = {
        "_generated/tally.md": _tally(counts),
        "_generated/claims.md": f"## The paper's results\n\n{_table('item', rows)}\n\n"
        f"## This book's theorems and findings\n\n{_table('topic', ours)}",
        "_generated/status.md": _status(runs, origin),
        "_extra/claims.json": json.dumps(ledger, indent=1),
    }
    return {name: f"{text}\n".encode() for name, text in texts.items()}


def _row(title: str, claim: dict[str, str]) -> Row:
    mended = f" *Correction.* {claim['correction']}" if claim["correction"] else ""
    link = f'<a href="{claim["link"]}">{escape(title)}</a>'
    return link, claim["statement"] + mended, badge(claim["verdict"])


def _table(first: str, rows: list[Row], others: Row = ("statement", "verdict")) -> str:
    lines = [(first, *others), ("---",) * 3, *rows]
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


def _status(runs: list[Notebook], origin: str) -> str:
    rows: list[Row] = []
    for run in runs:
        source = " ".join(records(run.content, "provenance")) or "Computed live."
        page = f"[{run.title}](notebooks/{run.name}.ipynb)"
        rows.append((page, run_time(run), f"{run.content.metadata.build.kept} {source}"))
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"Built {origin}\n\n{_table('chapter', rows, ('run time', 'results'))}\n\n"
        f"Versions: isotropy-icl {__version__}, Python {platform.python_version()}, {versions}."
    )
