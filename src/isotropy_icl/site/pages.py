"""Turning an executed notebook into a web page."""

import base64
import copy
import re
from html import escape
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell, new_notebook

from isotropy_icl.chapter.claims import Claim, Verdict
from isotropy_icl.errors import IclError
from isotropy_icl.site.download import ARCHIVE, figure_files, standalone
from isotropy_icl.site.execute import PORTABLE_KERNEL, Executed, record_of
from isotropy_icl.site.sources import Notebook, has_tag, with_values

# The publishing workflow pushes the executed notebooks to this branch, for Colab to open.
_NOTEBOOK_BRANCH = "notebooks"
# Files here are copied to the site's root as they are.
EXTRA = "_extra"
# An entry of the bibliography, whose anchor Sphinx does not know in time to check a link.
_CITATION = re.compile(r"\[([^][]+)\]\(\.\./related-work\.md#([a-z]+\d{4}[a-z]+)\)")
_FIGURE = """\
<figure class="result" id="figure-{name}"><picture>
<source media="(max-width: 576px)" srcset="{address}-narrow.png">
<img src="{address}.png" alt="{alt}" width="{width}"></picture><figcaption class="result-note">

{caption} <a href="{address}.csv" download>Data (CSV)</a> ·
<a href="{address}.pdf" download>Figure (PDF)</a>

</figcaption></figure>"""
_FOLDS = {
    "profile: str": "the parameters of this run",
    "Chapter(": "the imports and sizes",
    "chapter.figure(": "how it is drawn",
    "chapter.claim(": "how it is judged",
}


def write_chapter(run: Executed, stage: Path, repository: str) -> None:
    names = [(r["kind"], r.get("claim", r)["name"]) for r in run.records("figure", "claim")]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise IclError(f"notebooks/{run.name}.py uses these names twice: {repeated}.")
    files = stage / EXTRA / "downloads" / run.name
    files.mkdir(parents=True)
    page = [part for cell in _tidy_cells(run, "values") for part in _page_cells(cell, files)]
    if page and page[0].cell_type == "markdown":
        title, _, opening = page[0].source.partition("\n")
        note = _boxed("provenance", run.origin) if run.kept else ""
        page[0].source = "\n\n".join([title, _links(run.name, repository), note, opening])
    for cell in (cell for cell in page if cell.cell_type == "markdown"):
        cell.source = _CITATION.sub(r'<a href="../related-work.html#\2">\1</a>', cell.source)
    _write(page, stage / "notebooks" / f"{run.name}.ipynb")
    # Only the values that were given, so that another profile still brings its own sizes.
    download = standalone(_tidy_cells(run, "given"), repository, run.commit)
    _write(download, files.parent / f"{run.name}.ipynb")


def write_placeholder(notebook: Notebook, stage: Path) -> None:
    text = f"# {notebook.title}\n\nThis build left the chapter out, because of `--only`."
    _write([new_markdown_cell(text)], stage / "notebooks" / f"{notebook.name}.ipynb")


def _tidy_cells(run: Executed, which: str) -> list[NotebookNode]:
    """One parameters cell, with the run's values, and no warnings, bars or papermill notes."""
    values = {name: v for r in run.records("parameters") for name, v in r[which].items()}
    values.pop("results", None)  # a folder on the builder's disk
    if which == "given":
        values.pop("device", None)  # the reader may have no GPU
    cells = [copy.deepcopy(c) for c in run.content.cells if not has_tag(c, "injected-parameters")]
    for cell in cells:
        cell.metadata = NotebookNode(tags=list(cell.metadata.get("tags", [])))
        if has_tag(cell, "parameters"):
            cell.source = with_values(cell.source, values)
        if cell.cell_type == "code":
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr"
                and not any("jupyter.widget" in kind for kind in output.get("data", {}))
            ]
    return cells


def _page_cells(cell: NotebookNode, files: Path) -> list[NotebookNode]:
    """The cell, followed by what its `Chapter` calls showed, as Markdown."""
    if cell.cell_type != "code":
        return [cell]
    shown = [new_markdown_cell(_markdown(out, files)) for out in cell.outputs if record_of(out)]
    cell.outputs = [output for output in cell.outputs if not record_of(output)]
    if has_tag(cell, "solution"):
        opening = new_markdown_cell('<details class="solution"><summary>Solution</summary>')
        return [opening, cell, *shown, new_markdown_cell("</details>")]
    if cell.source.startswith("chapter.say(") and not cell.outputs:
        return shown
    if has_tag(cell, "hide-input") or has_tag(cell, "parameters"):
        what = next((what for call, what in _FOLDS.items() if call in cell.source), "the code")
        cell.metadata.tags = ["hide-input"]
        cell.metadata.mystnb = {"code_prompt_show": f"Show {what}", "code_prompt_hide": "Hide"}
    return [cell, *shown]


def _markdown(output: NotebookNode, files: Path) -> str:
    record = record_of(output)
    match record["kind"]:
        case "prose":
            return record["text"]
        case "provenance":
            return _boxed("provenance", record["text"])
        case "claim":
            claim = Claim(**record["claim"])
            head = f"<strong>{escape(claim.reference)}</strong> {badge(claim.verdict)}"
            style = f"claim {Verdict(claim.verdict).name.lower()}"
            text = f"{head} {claim.statement}\n\n{claim.details()}"
            return _boxed(style, text, f"claim-{claim.name}")
        case "table":
            return _boxed("scrolls", record["html"]) + _boxed("result-note", record["caption"])
        case "figure":
            narrow = {f"{record['name']}-narrow.png": base64.b64decode(record["narrow"])}
            for file, data in (figure_files(output) | narrow).items():
                (files / file).write_bytes(data)
            address = f"../downloads/{files.name}/{record['name']}"
            return _FIGURE.format_map(record | {"address": address, "alt": escape(record["alt"])})
    return ""


def badge(verdict: str) -> str:
    return f'<span class="verdict {Verdict(verdict).name.lower()}">{verdict}</span>'


def _boxed(classes: str, markdown: str, anchor: str = "") -> str:
    named = anchor and f' id="{anchor}"'
    return f'<div class="{classes}"{named}>\n\n{markdown}\n\n</div>\n\n'


def _links(name: str, repository: str) -> str:
    links = {"Download the notebook": f"../downloads/{name}.ipynb", "its library": f"../{ARCHIVE}"}
    if repository:
        links["Source"] = f"{repository}/blob/HEAD/notebooks/{name}.py"
    if repository.startswith("https://github.com/"):
        colab = repository.replace("github.com", "colab.research.google.com/github", 1)
        links["Open in Colab"] = f"{colab}/blob/{_NOTEBOOK_BRANCH}/{name}.ipynb"
    anchors = (
        f'<a href="{to}"{" download" * (to[0] == ".")}>{text}</a>' for text, to in links.items()
    )
    return _boxed("chapter-links", " · ".join(anchors))


def _write(cells: list[NotebookNode], path: Path) -> None:
    language = {"name": "python", "pygments_lexer": "ipython3", "file_extension": ".py"}
    metadata = nbformat.from_dict({"kernelspec": PORTABLE_KERNEL, "language_info": language})
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=[c for c in cells if c.source], metadata=metadata), path)
