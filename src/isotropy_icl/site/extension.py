"""A Sphinx extension: links to the paper's statements, verdict badges, and formulas that wrap."""

import json
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from isotropy_icl.chapter.claims import ITEM_NAME
from isotropy_icl.site.cards import badge
from isotropy_icl.site.formulas import pieces

# Not a theorem that another work numbers, as in "Lemma 20 in Soudry et al."
_MENTION = re.compile(rf"({ITEM_NAME}|[Aa]ppendix [A-J](?:\.\d)*)\b(?!\.\d| (?:of|in) [A-Z])")
# In characters of TeX: anything shorter fits a phone.
_LONG_FORMULA = 36

# Sphinx reads a staged book once, in one process.
_stated: dict[str, set[str]] = {}  # the items that each page states
_statements: dict[str, str] = {}  # the first page of the book to state each item
_mentions: dict[str, dict[str, tuple[str, str]]] = {}  # each page's first: its heading and anchor


def setup(app: Sphinx) -> None:
    app.add_role("verdict", _verdict)
    app.connect("doctree-read", _note_statements)
    app.connect("env-updated", _choose_statements)
    app.connect("doctree-resolved", _link_statements)
    app.connect("doctree-resolved", _wrap_formulas)
    app.connect("build-finished", _write_index)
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
    page = app.env.docname
    stated = _stated.setdefault(page, set())
    for quote in tree.findall(nodes.block_quote):
        for paragraph in quote.findall(nodes.paragraph):
            lead = paragraph.next_node(nodes.strong)
            found = lead and paragraph.astext().startswith(lead.astext()) and lead.astext()
            if (item := _MENTION.match(found or "")) and item[0] not in stated:
                stated.add(item[0])
                paragraph["ids"].append(nodes.make_id(item[0]))
    sections = list(tree.findall(nodes.section))
    for section in sections[1:] + sections[:1]:  # the first is the whole page
        prose = (part.astext() for part in section.findall(nodes.paragraph))
        for item in _MENTION.findall(" ".join([section[0].astext(), *prose]).replace("\n", " ")):
            place = section[0].astext(), section["ids"][0]
            _mentions.setdefault(item.lower(), {}).setdefault(page, place)


def _choose_statements(_: Sphinx, environment: BuildEnvironment) -> None:
    """Pages are read in the order of their names, not of the book."""
    for page in reversed(environment.collect_relations()):
        _statements.update(dict.fromkeys(_stated.get(page, ()), page))


def _link_statements(app: Sphinx, tree: nodes.document, page: str) -> None:
    def address(item: str) -> str:
        return f"{app.builder.get_relative_uri(page, _statements[item])}#{nodes.make_id(item)}"

    for link in tree.findall(nodes.reference):
        item = link.astext()
        if item in _statements and link.get("refuri") == address(item).partition("#")[0]:
            link["refuri"] = address(item)
    for paragraph in list(tree.findall(nodes.paragraph)):
        linked: set[str] = set()
        for text in [child for child in paragraph if isinstance(child, nodes.Text)]:
            parts: list[nodes.Node] = []
            for part in _MENTION.split(text):
                if part in _statements and part not in linked and re.match(ITEM_NAME, part):
                    linked.add(part)
                    parts.append(nodes.reference("", part, refuri=address(part), internal=True))
                else:
                    parts.append(nodes.Text(part))
            # By position: equal texts would be taken for one another.
            at = next(index for index, child in enumerate(paragraph) if child is text)
            paragraph[at : at + 1] = parts


def _wrap_formulas(_: Sphinx, tree: nodes.document, __: str) -> None:
    for formula in [*tree.findall(nodes.math), *tree.findall(nodes.math_block)]:
        terms = pieces(formula.astext())
        if len(formula.astext()) < _LONG_FORMULA or sum(map(len, terms)) < 2:
            continue
        if isinstance(formula, nodes.math):
            formula.replace_self([nodes.math(text=part) for term in terms for part in term])
            continue
        wrapped = nodes.paragraph(classes=["narrow-formula"])
        for term in terms:
            parts = [nodes.math(text=rf"\displaystyle {part}") for part in term]
            wrapped += nodes.inline("", "", *parts)
        both = nodes.container(classes=["long-formula"])
        formula.replace_self(both)
        both += [formula, wrapped]


def _write_index(app: Sphinx, _: Exception | None) -> None:
    """For book/_static/search.js: each item's statement, then the pages that mention it."""
    stated = {item.lower(): (item, page) for item, page in _statements.items()}
    index: dict[str, list[tuple[str, str, str]]] = {}
    for key, places in _mentions.items():
        item, home = stated.get(key, ("", ""))
        index[key] = [(home, f"{item}: the statement", nodes.make_id(item))] if home else []
        for page, (heading, anchor) in places.items():
            titles = dict.fromkeys([app.env.titles[page].astext(), heading])
            index[key] += [(page, " › ".join(titles), anchor)] if page != home else []
    script = f"window.IsotropyStatements = {json.dumps(index)};\n"
    Path(app.outdir, "_static/statements.js").write_text(script)
