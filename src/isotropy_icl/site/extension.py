"""A Sphinx extension: verdict badges, and links to the statements of the paper and the book."""

import json
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from isotropy_icl.chapter.claims import ITEM_NAME, badge

# Not a theorem that another work numbers, as in "Lemma 20 in Soudry et al."
_MENTION = re.compile(rf"({ITEM_NAME}|Theorem [A-Z])\b(?!\.\d| (?:of|in) [A-Z])")

# Sphinx reads a staged book once, in one process.
_stated: dict[str, set[str]] = {}  # the items that each page states
_homes: dict[str, str] = {}  # the first page of the book to state each item


def setup(app: Sphinx) -> None:
    app.add_role("verdict", _verdict)
    app.connect("doctree-read", _note_statements)
    app.connect("env-updated", _choose_homes)
    app.connect("doctree-resolved", _link_statements)
    app.add_js_file("statements.js")


def _verdict(_: str, source: str, text: str, __: int, inliner: Any, *___: Any) -> tuple[list, list]:
    """{verdict}`CHAPTER/CLAIM`: a badge that links to the claim, on a page at the site's root."""
    chapter, _, name = text.partition("/")
    link = f"notebooks/{chapter}.html#claim-{name}"
    ledger = Path(inliner.document.settings.env.srcdir, "_extra/claims.json")
    found = [c for c in json.loads(ledger.read_text())["claims"] if c["link"] == link]
    html = f'<a href="{link}">{badge(found[0]["verdict"])}</a>' if found else "(not in this build)"
    return [nodes.raw(source, html, format="html")], []


def _note_statements(app: Sphinx, tree: nodes.document) -> None:
    """A statement is a paragraph of a block quote that starts with an item's name."""
    stated = _stated.setdefault(app.env.docname, set())
    for quote in tree.findall(nodes.block_quote):
        for paragraph in quote.findall(nodes.paragraph):
            if (item := _MENTION.match(paragraph.astext())) and item[0] not in stated:
                stated.add(item[0])
                paragraph["ids"].append(nodes.make_id(item[0]))


def _choose_homes(app: Sphinx, environment: BuildEnvironment) -> None:
    """Pages are read in the order of their names, not of the book. Search needs the result too."""
    for page in reversed(environment.collect_relations()):
        _homes.update(dict.fromkeys(_stated.get(page, ()), page))
    script = Path(app.outdir, "_static/statements.js")
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f"window.IsotropyStatements = {json.dumps(_homes)};\n")


def _link_statements(app: Sphinx, tree: nodes.document, page: str) -> None:
    """The first mention of an item in each paragraph leads to its statement."""
    for paragraph in list(tree.findall(nodes.paragraph)):
        unlinked, parts = set(_homes), list[nodes.Node]()
        for child in paragraph.children:
            # The text of an HTML link follows its opening tag, and keeps that link.
            linked = parts and re.fullmatch("<a [^>]*>", parts[-1].astext())
            for part in _MENTION.split(child) if isinstance(child, nodes.Text) else [child]:
                if isinstance(part, str) and part in unlinked and not linked:
                    unlinked.remove(part)
                    to = f"{app.builder.get_relative_uri(page, _homes[part])}#{nodes.make_id(part)}"
                    parts.append(nodes.reference("", part, refuri=to, internal=True))
                else:
                    parts.append(nodes.Text(part) if isinstance(part, str) else part)
        paragraph[:] = parts
