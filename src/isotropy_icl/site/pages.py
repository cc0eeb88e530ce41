"""What an executed notebook becomes: a web page, a download that runs by itself, and figures."""

import base64
import copy
import re
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from isotropy_icl import __version__
from isotropy_icl.chapter.markup import boxed
from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.site.sources import ARCHIVE, Notebook, has_tag, with_values

# Sphinx copies what is in _extra to the site's root.
DOWNLOADS = "_extra/downloads"
# The publishing workflow pushes the executed notebooks to this branch, for Colab to open.
_NOTEBOOK_BRANCH = "notebooks"
_PORTABLE = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3", "file_extension": ".py"},
}
# An entry of the bibliography, whose anchor Sphinx does not know in time to check a link.
_CITATION = re.compile(r"\[([^][]+)\]\(\.\./related-work\.md#([a-z]+\d{4}[a-z]+)\)")
# A Markdown link with no scheme, outside code.
_LOCAL_LINK = re.compile(r"(`+).*?\1|\[([^][]+)\]\([\w./-]+\.(?:ipynb|md)(?:#[\w-]*)?\)", re.DOTALL)
_FIGURE = """\
<figure class="result" id="figure-{name}"><picture>
<source media="(max-width: 576px)" srcset="{folder}/{name}-narrow.png">
<img src="{folder}/{name}.png" alt="{alt}" width="{width}"></picture>\
<figcaption class="result-note">

{caption} <a href="{folder}/{name}.csv" download>Data (CSV)</a> ·
<a href="{folder}/{name}.pdf" download>Figure (PDF)</a>

</figcaption></figure>"""
_FOLDS = {
    "profile: str": "the parameters of this run",
    "Chapter(": "the imports and sizes",
    "chapter.figure(": "how it is drawn",
    "chapter.claim(": "how it is judged",
}


def records(notebook: NotebookNode, key: str) -> list[Any]:
    """What the notebook's `Chapter` recorded under ``key``."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [record[key] for record in map(_record, outputs) if key in record]


def _record(output: NotebookNode) -> dict[str, Any]:
    return output.get("metadata", {}).get(RECORD_KEY, {})


def chapter_files(run: Notebook, repository: str) -> dict[str, bytes]:
    """A chapter's page and downloads, by their places in the staged book."""
    if "build" not in run.content.metadata:
        text = f"# {run.title}\n\nThis build left the chapter out, because of `--only`."
        return {f"notebooks/{run.name}.ipynb": _notebook([new_markdown_cell(text)])}
    for kind in ("figure", "claim"):
        names = [record["name"] for record in records(run.content, kind)]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise IclError(f"notebooks/{run.name}.py gives two {kind}s one name: {repeated}.")
    figures = _figure_files(run.content, ".png", "-narrow.png", ".pdf", ".csv")
    return {
        f"notebooks/{run.name}.ipynb": _notebook(_page(run, repository)),
        f"{DOWNLOADS}/{run.name}.ipynb": _notebook(_download(run, repository)),
        **{f"{DOWNLOADS}/{run.name}/{name}": content for name, content in figures.items()},
    }


def _cells(run: Notebook, which: str) -> list[NotebookNode]:
    """A copy, whose parameters cell has these values of the run, but no folder of the builder's."""
    found = records(run.content, which)
    values = {name: v for record in found for name, v in record.items() if name != "results"}
    cells = copy.deepcopy(run.content.cells)
    for cell in cells:
        if has_tag(cell, "parameters"):
            cell.source = with_values(cell.source, values)
    return cells


def _notebook(cells: list[NotebookNode]) -> bytes:
    filled = [cell for cell in cells if cell.source]
    return nbformat.writes(new_notebook(cells=filled, metadata=_PORTABLE)).encode()


def _page(run: Notebook, repository: str) -> list[NotebookNode]:
    page = [part for cell in _cells(run, "values") for part in _page_cells(cell, run.name)]
    if page and page[0].cell_type == "markdown":
        title, _, opening = page[0].source.partition("\n")
        kept = run.content.metadata.build.kept
        note = kept and boxed("provenance", kept)
        page[0].source = "\n\n".join([title, _links(run.name, repository), note, opening])
    for cell in (cell for cell in page if cell.cell_type == "markdown"):
        cell.source = _CITATION.sub(r'<a href="../related-work.html#\2">\1</a>', cell.source)
    return page


def _page_cells(cell: NotebookNode, chapter: str) -> list[NotebookNode]:
    """The cell, followed by what its `Chapter` calls showed, as Markdown."""
    if cell.cell_type != "code":
        return [cell]
    shown = []
    for record in filter(None, map(_record, cell.outputs)):
        if figure := record.get("figure"):
            fields = figure | {"folder": f"../downloads/{chapter}", "alt": escape(figure["alt"])}
        shown.append(new_markdown_cell(_FIGURE.format_map(fields) if figure else record["page"]))
    cell.outputs = [output for output in cell.outputs if not _record(output)]
    if has_tag(cell, "solution"):
        opening = new_markdown_cell('<details class="solution"><summary>Solution</summary>')
        return [opening, cell, *shown, new_markdown_cell("</details>")]
    if cell.source.startswith("chapter.say(") and not cell.outputs:
        return shown
    if has_tag(cell, "hide-input", "parameters"):
        what = next((what for call, what in _FOLDS.items() if call in cell.source), "the code")
        cell.metadata.tags = ["hide-input"]
        cell.metadata.mystnb = {"code_prompt_show": f"Show {what}", "code_prompt_hide": "Hide"}
    return [cell, *shown]


def _links(name: str, repository: str) -> str:
    links = [
        f'<a href="../downloads/{name}.ipynb" download>Download the notebook</a>',
        f'<a href="../downloads/{ARCHIVE}" download>its library</a>',
    ]
    if repository:
        links.append(f'<a href="{repository}/blob/HEAD/notebooks/{name}.py">Source</a>')
    if repository.startswith("https://github.com/"):
        colab = repository.replace("github.com", "colab.research.google.com/github", 1)
        links.append(f'<a href="{colab}/blob/{_NOTEBOOK_BRANCH}/{name}.ipynb">Open in Colab</a>')
    return boxed("chapter-links", " · ".join(links))


def _download(run: Notebook, repository: str) -> list[NotebookNode]:
    cells = _cells(run, "given")  # so that another profile still brings its own sizes
    for cell in cells:
        if cell.cell_type == "markdown":
            cell.source = _unlinked(cell.source)
        if has_tag(cell, "hide-input", "solution"):
            cell.metadata.update(jupyter={"source_hidden": True}, cellView="form")
        for output in filter(_record, cell.get("outputs", [])):
            del output.metadata[RECORD_KEY]
            if text := output.data.get("text/markdown"):
                output.data = dict.fromkeys(output.data, _unlinked(text))
    return [_installation(repository, run.content.metadata.build.commit), *cells]


def _unlinked(markdown: str) -> str:
    """The book's other pages are not beside a download, so links to them become text."""
    return _LOCAL_LINK.sub(lambda found: found[2] or found[0], markdown)


def _installation(repository: str, commit: str | None) -> NotebookNode:
    release = f"isotropy-icl {__version__}" + (f", commit {commit[:12]}" if commit else "")
    if not repository:
        return new_markdown_cell(
            f"This notebook needs {release}. The chapter's web page offers it under *its library*, "
            f"as [{ARCHIVE}]({ARCHIVE}). Save that beside this file, and run "
            f"`pip install ./{ARCHIVE}`."
        )
    return new_code_cell(
        f"# Built with {release}. An installed copy is left as it is.\n"
        "import importlib.util\nimport sys\n\n"
        "# Colab has all that a chapter needs, and the site's builder would replace its packages.\n"
        'flags = "--no-deps" if "google.colab" in sys.modules else ""\n'
        'if importlib.util.find_spec("isotropy_icl") is None:\n'
        f"    %pip install --quiet {{flags}} git+{repository}" + (f"@{commit}" if commit else "")
    )


def _figure_files(notebook: NotebookNode, *endings: str) -> dict[str, bytes]:
    return {
        Path(figure["name"]).name + ending: base64.b64decode(figure["files"][ending])
        for figure in records(notebook, "figure")
        for ending in endings
    }


def read_figures(path: Path) -> dict[str, bytes]:
    """An executed notebook's figures as PNG and PDF, and their data as CSV, by file name."""
    try:
        files = _figure_files(nbformat.read(path, 4), ".png", ".pdf", ".csv")
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise InputError(f"{path} is not an .ipynb notebook.") from None
    if not files:
        raise InputError(f"{path} holds no figure of a chapter. Run it with papermill first.")
    return files
