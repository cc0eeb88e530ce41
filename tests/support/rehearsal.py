"""Running a notebook in this process, without a kernel or a site.

As a script, it prints a chapter's prose and verdicts, and what breaks the book's conventions:

    python tests/support/rehearsal.py theorem_6 --set seed=1 --figures _build/figures
"""

import argparse
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import jupytext
import matplotlib
import pandas as pd
from drawn import missing_numbers
from shape import shape_faults

from isotropy_icl._project import shipped_root
from isotropy_icl._values import parse_assignments
from isotropy_icl.chapter import notebook as toolkit

VERDICTS = Path(__file__).parents[1] / "book/verdicts"


@dataclass
class Rehearsal:
    names: dict = field(default_factory=lambda: {"__name__": "__main__"})
    texts: list = field(default_factory=list)
    claims: dict = field(default_factory=dict)
    figures: dict = field(default_factory=dict)  # each one's data
    figure_faults: list = field(default_factory=list)

    @property
    def verdicts(self):
        return {name: claim["verdict"] for name, claim in self.claims.items()}


def source_of(name):
    return (shipped_root() / "notebooks" / f"{name}.py").read_text(encoding="utf-8")


def cells_of(source):
    return jupytext.reads(source, fmt="py:percent").cells


def rehearse(source, figures=None, **parameters):
    """Run a notebook's text. Figures are rendered only if there is a folder for them."""
    matplotlib.use("agg")
    found, show_figure = Rehearsal(), toolkit.Chapter.figure

    def display(shown, metadata, **_):
        record = metadata[toolkit.RECORD_KEY]
        if record["kind"] == "claim":
            found.claims[record["claim"]["name"]] = record["claim"]
        if "text/plain" in shown:
            found.texts.append(shown["text/plain"])

    def figure(chapter, figure, name, *, data, **words):
        table = pd.concat(data) if isinstance(data, dict) else data
        found.figures[name] = table
        found.figure_faults += [f"{name}, {fault}" for fault in missing_numbers(figure, table)]
        if figures:
            figure.savefig(Path(figures) / f"{name}.png", dpi=110)
        show_figure(chapter, figure, name, data=data, **words)

    with (
        patch.object(toolkit, "display", display),
        patch.object(toolkit, "_encoded", lambda *_: ""),
        patch.object(toolkit.Chapter, "figure", figure),
    ):
        for number, cell in enumerate(cells_of(source), 1):
            if cell.cell_type == "code":
                exec(compile(cell.source, f"<cell {number}>", "exec"), found.names)
                if "parameters" in cell.metadata.get("tags", []):
                    found.names.update(parameters)
    return found


def uncontrolled(claims):
    """The verdicts on a theorem, lemma or proposition that lack a negative control."""
    return [
        claim["name"]
        for claim in claims
        if re.match(r"Theorem|Lemma|Proposition", claim["reference"])
        and claim["verdict"] != "not tested"
        and not claim["slip"]
        and (not claim["control"] or claim["control_passed"])
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebook")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="save the figures here")
    parser.add_argument("--quiet", action="store_true", help="print only the faults")
    options = parser.parse_args()
    if options.figures:
        options.figures.mkdir(parents=True, exist_ok=True)
    source = source_of(options.notebook)
    found = rehearse(source, options.figures, **parse_assignments(options.set))
    if not options.quiet:
        print(*found.texts, sep="\n\n", end="\n\n")
    pinned = VERDICTS / f"{options.notebook}.json"
    expected = json.loads(pinned.read_text()) if pinned.exists() else {}
    faults = shape_faults(cells_of(source)) + found.figure_faults
    if found.names["profile"] == "recorded":
        faults += [f"{name}: no control that fails" for name in uncontrolled(found.claims.values())]
        faults += [
            f"{name}: {found.verdicts.get(name)}, but expected {expected.get(name)}"
            for name in expected | found.verdicts
            if found.verdicts.get(name) != expected.get(name)
        ]
    print("\n".join(faults) or "No faults.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
