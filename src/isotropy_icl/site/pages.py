"""Turning an executed notebook into a web page, and into a notebook to download."""

import base64
import copy
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from isotropy_icl.chapter.claims import Claim
from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import IclError
from isotropy_icl.site.cards import block, claim_card
from isotropy_icl.site.execute import PORTABLE_KERNEL, Executed, record_of
from isotropy_icl.site.parameters import with_values
from isotropy_icl.site.sources import Notebook, has_tag

# The publishing workflow pushes the executed notebooks to this branch, for Colab to open.
_NOTEBOOK_BRANCH = "notebooks"
# Files here are copied to the site's root as they are.
EXTRA = "_extra"


def write_chapter(run: Executed, stage: Path, repository: str | None) -> None:
    names = [(kind, _name(r)) for kind in ("figure", "claim") for r in run.records(kind)]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise IclError(f"notebooks/{run.name}.py uses these names twice: {repeated}.")
    cells = _tidy_cells(run)
    files = stage / EXTRA / "downloads" / run.name
    files.mkdir(parents=True)
    page = [part for cell in cells for part in _page_cells(copy.deepcopy(cell), files)]
    if page and page[0].cell_type == "markdown":
        title, _, opening = page[0].source.partition("\n")
        page[0].source = "\n\n".join([title, _links(run.name, repository), opening])
    _write(page, stage / "notebooks" / f"{run.name}.ipynb")

    for cell in cells:
        for output in cell.get("outputs", []):
            output.get("metadata", {}).pop(RECORD_KEY, None)
    _write([_installation(repository), *cells], files.parent / f"{run.name}.ipynb")


def write_placeholder(notebook: Notebook, stage: Path) -> None:
    text = f"# {notebook.title}\n\nThis build left the chapter out, because of `--only`."
    _write([new_markdown_cell(text)], stage / "notebooks" / f"{notebook.name}.ipynb")


def _name(record: dict[str, Any]) -> str:
    return record.get("claim", record)["name"]


def _tidy_cells(run: Executed) -> list[NotebookNode]:
    """One parameters cell with the values in force, and no warnings, bars or papermill notes."""
    values = {name: v for r in run.records("parameters") for name, v in r["values"].items()}
    values.pop("results", None)  # a folder on the builder's disk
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
    if cell.source.startswith("chapter.say(") and not cell.outputs:
        return shown
    if has_tag(cell, "parameters"):
        cell.metadata.tags.append("hide-input")
        cell.metadata.mystnb = {
            "code_prompt_show": "Show the parameters of this run",
            "code_prompt_hide": "Hide the parameters",
        }
    return [cell, *shown]


def _markdown(output: NotebookNode, files: Path) -> str:
    record = record_of(output)
    match record["kind"]:
        case "prose":
            return record["text"]
        case "provenance":
            return block("div", 'class="provenance"', record["text"])
        case "claim":
            return claim_card(Claim(**record["claim"]))
        case "table":
            table = f'<div class="scrolls" tabindex="0">{record["html"]}</div>'
            caption = block("div", 'class="result-note"', record["caption"])
            return block("div", 'class="result-table"', table, caption)
        case "figure":
            return _figure(record, output.data["image/png"], files)
    return ""


def _figure(record: dict[str, Any], wide: str, files: Path) -> str:
    name = record["name"]
    (files / f"{name}.png").write_bytes(base64.b64decode(wide))
    (files / f"{name}-narrow.png").write_bytes(base64.b64decode(record["narrow"]))
    for kind in ("csv", "pdf"):
        (files / f"{name}.{kind}").write_bytes(base64.b64decode(record[kind]))
    address = f"../downloads/{files.name}/{name}"
    picture = (
        f'<div><picture><source media="(max-width: 576px)" srcset="{address}-narrow.png">'
        f'<img src="{address}.png" alt="{escape(record["alt"])}" width="{record["width"]}">'
        "</picture></div>"
    )
    data = f'<a href="{address}.csv" download>Data (CSV)</a>'
    caption = block("figcaption", 'class="result-note"', f"{record['caption']} {data}")
    return block("figure", f'class="result" id="figure-{name}"', picture, caption)


def _links(name: str, repository: str | None) -> str:
    links = [f'<a href="../downloads/{name}.ipynb" download>Download the notebook</a>']
    if repository:
        links.append(f'<a href="{repository}/blob/HEAD/notebooks/{name}.py">Source</a>')
        if repository.startswith("https://github.com/"):
            colab = repository.replace("github.com", "colab.research.google.com/github", 1)
            links.append(
                f'<a href="{colab}/blob/{_NOTEBOOK_BRANCH}/{name}.ipynb">Open in Colab</a>'
            )
    return f'<p class="chapter-links">{" · ".join(links)}</p>'


def _installation(repository: str | None) -> NotebookNode:
    if repository is None:
        return new_markdown_cell(
            "This notebook needs the `isotropy-icl` package: run `pip install .` in its repository."
        )
    return new_code_cell(
        "import importlib.util\n\n"
        'if importlib.util.find_spec("isotropy_icl") is None:\n'
        f"    %pip install --quiet git+{repository}"
    )


def _write(cells: list[NotebookNode], path: Path) -> None:
    language = {"name": "python", "pygments_lexer": "ipython3", "file_extension": ".py"}
    metadata = nbformat.from_dict({"kernelspec": PORTABLE_KERNEL, "language_info": language})
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=[c for c in cells if c.source], metadata=metadata), path)
