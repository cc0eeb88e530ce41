"""What gathers all chapters: the tables of claims, their tally, and the build's status."""

import json
import platform
from collections import Counter
from collections.abc import Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from isotropy_icl import __version__
from isotropy_icl.chapter.cards import Claim
from isotropy_icl.chapter.claims import OURS, Verdict, badge, is_ours
from isotropy_icl.chapter.markup import plain, plural
from isotropy_icl.site.execute import run_time
from isotropy_icl.site.links import from_root
from isotropy_icl.site.outputs import records
from isotropy_icl.site.sources import Notebook, read_yaml

_PACKAGES = ("torch", "numpy", "scipy", "transformers", "papermill", "jupyter-book")

Cells = Sequence[str]


class _Entry(NamedTuple):
    """A claim, and the chapter that holds its card."""

    claim: Claim
    run: Notebook

    @property
    def link(self) -> str:
        return f"notebooks/{self.run.name}.html#claim-{self.claim['name']}"

    @property
    def title(self) -> str:
        reference = self.claim["reference"]
        if reference != OURS:
            return reference
        subject = self.run.title.rpartition(": ")[2]  # without the number of the paper's theorem
        return subject[0].upper() + subject[1:]

    @property
    def cells(self) -> Cells:
        words = self.claim["statement"]
        if self.claim["correction"]:
            words += f" *Correction.* {self.claim['correction']}"

        rows = self.claim.get("rows", [])
        if len({row["verdict"] for row in rows}) > 1:
            verdicts = [f"{plain(row['name'])} ({row['verdict']})" for row in rows]
            words += f" *The card's rows:* {'; '.join(verdicts)}."

        title = f'<a href="{self.link}">{escape(self.title)}</a>'
        return title, from_root(words, self.run.name), badge(self.claim["verdict"])


def ledger_files(runs: list[Notebook], root: Path, profile: str, origin: str) -> dict[str, bytes]:
    """The fragments that pages in ``book/`` include, and ``claims.json``."""
    entries = [_Entry(claim, run) for run in runs for claim in records(run.content, "claim")]
    ours = [entry for entry in entries if is_ours(entry.claim["reference"])]
    papers = [entry for entry in entries if not is_ours(entry.claim["reference"])]

    is_mixed = any(run.build.profile != profile for run in runs)
    ledger = {
        "format_version": 1,
        "profile": "mixed" if is_mixed else profile,
        "claims": [{**entry.claim, "link": entry.link} for entry in entries],
    }
    texts = {
        "_generated/tally.md": _tally(papers),
        "_generated/filter.md": _filter(papers, ours),
        "_generated/claims.md": _claims(papers, ours, root / "book/paper.yml"),
        "_generated/status.md": _status(runs, origin),
        "_extra/claims.json": json.dumps(ledger, indent=1),
    }
    return {name: f"{text}\n".encode() for name, text in texts.items()}


def _claims(papers: list[_Entry], ours: list[_Entry], listing: Path) -> str:
    """The paper's items come in the listing's order, which also describes those with no test."""
    items = read_yaml(listing) if listing.exists() else {}
    cards: dict[str, list[Cells]] = {item: [] for item in items}
    for entry in papers:
        cards.setdefault(entry.title, []).append(entry.cells)

    rows: list[Cells] = []
    for item, judged in cards.items():
        if judged:
            rows += judged
        else:
            description = items[item] or ["", "not in this build"]
            rows.append([item, *description])

    theirs = _table(["item", "statement", "verdict"], rows)
    own = _table(["topic", "statement", "verdict"], [entry.cells for entry in ours])
    return f"## The paper's results\n\n{theirs}\n\n## This book's theorems and findings\n\n{own}"


def _table(headings: Cells, rows: list[Cells]) -> str:
    if not rows:
        return "None in this build."
    lines = []
    for row in [headings, ["---"] * len(headings), *rows]:
        cells = [" ".join(cell.split()).replace("|", r"\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _tally(papers: list[_Entry]) -> str:
    """The paper's results alone, without its slips of the pen."""
    counts = _counts([entry for entry in papers if not entry.claim["slip"]])
    failed = counts[Verdict.FAILS] or "none"
    mended = counts[Verdict.CORRECTED] or "none"
    return (
        f"Of the paper's {counts.total()} results, {failed} failed outright, and "
        f"{mended} needed a correction.\n\n{_badges(counts)}"
    )


def _filter(papers: list[_Entry], ours: list[_Entry]) -> str:
    """Every card, since a badge shows its rows in both tables."""
    return (
        f"This build has {plural(len(papers), 'card')} on the paper, and {len(ours)} on the "
        f"book's own results.\n\n{_badges(_counts(papers + ours))}"
    )


def _counts(entries: list[_Entry]) -> Counter[str]:
    return Counter(entry.claim["verdict"] for entry in entries)


def _badges(counts: Counter[str]) -> str:
    links = []
    for verdict in Verdict:
        if counts[verdict] or verdict != Verdict.NOT_TESTED:
            address = f"claims.html?verdict={verdict.name.lower()}"
            links.append(f'<a href="{address}">{counts[verdict]} {badge(verdict)}</a>')
    return f'<p class="tally">{" ".join(links)}</p>'


def _status(runs: list[Notebook], origin: str) -> str:
    rows: list[Cells] = []
    for run in runs:
        page = f"[{run.title}](notebooks/{run.name}.ipynb)"
        source = " ".join(records(run.content, "provenance")) or "Computed live."
        rows.append([page, run_time(run), f"{run.build.kept} {from_root(source, run.name)}"])

    table = _table(["chapter", "run time", "results"], rows)
    versions = [f"isotropy-icl {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in _PACKAGES]
    return f"Built {origin}\n\n{table}\n\nVersions: {', '.join(versions)}."
