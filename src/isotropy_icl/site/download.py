"""What a reader takes away: a chapter that runs by itself, its figures, and the site's sources."""

import base64
import copy
import re
from pathlib import Path, PurePosixPath
from zipfile import ZIP_DEFLATED, ZipFile

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from isotropy_icl import __version__
from isotropy_icl._project import shipped_root
from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import InputError
from isotropy_icl.site.execute import record_of
from isotropy_icl.site.sources import has_tag, listed_pages

ARCHIVE = "downloads/isotropy-icl.zip"
# By pattern, so that nothing else that a reader keeps beside the sources is published.
_BOOK = ("_config.yml", "_toc.yml", "book/_*", "book/_static/**/*", "book/*.bib", "book/paper.yml")
_PROJECT = (
    *("pyproject.toml", "requirements.txt", "Makefile", "LICENSE", "README.md", "CHANGELOG.md"),
    *("CITATION.cff", "results/[!.]*/**/*", "tests/**/*.py", "tests/**/*.json", "benchmarks/*.py"),
    ".ci/*",
)
_PACKAGE = ("*.py", "py.typed", "[!_]*/**/*.py", "*/data/*")

# A Markdown link with no scheme, outside code.
_LOCAL_LINK = re.compile(r"(`+).*?\1|\[([^][]+)\]\(([\w./-]+\.(?:ipynb|md))(#[\w-]*)?\)", re.DOTALL)


def write_archive(root: Path, path: Path) -> None:
    """The library, its recorded results and the book in ``root``, as pip installs them."""
    parts = [
        (root, "", _BOOK),
        (shipped_root(), "", _PROJECT),
        (Path(__file__).parents[1], "src/isotropy_icl", _PACKAGE),
    ]
    files = {page.relative_to(root): page for page in listed_pages(root)}
    for folder, place, patterns in parts:
        found = (file for pattern in patterns for file in folder.glob(pattern))
        files |= {place / file.relative_to(folder): file for file in found}
    path.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, file in sorted(files.items()):
            if file.is_file() and not file.name.startswith("."):
                archive.write(file, "isotropy-icl" / name)


def standalone(
    cells: list[NotebookNode], repository: str, commit: str | None
) -> list[NotebookNode]:
    sources = repository and f"{repository}/blob/{commit or 'HEAD'}"
    cells = copy.deepcopy(cells)
    for cell in cells:
        if cell.cell_type == "markdown":
            cell.source = _reachable(cell.source, sources)
        if has_tag(cell, "hide-input") or has_tag(cell, "solution"):
            cell.metadata.update(jupyter={"source_hidden": True}, cellView="form")
        for output in cell.get("outputs", []):
            output.get("metadata", {}).pop(RECORD_KEY, None)
            if text := output.get("data", {}).get("text/markdown"):
                output.data["text/markdown"] = _reachable(text, sources)
                output.data["text/plain"] = output.data["text/markdown"]
    return [_installation(repository, commit), *cells]


def _reachable(markdown: str, sources: str) -> str:
    """The book's other pages are not beside a download: link to their sources, or to nothing."""

    def relink(found: re.Match[str]) -> str:
        _, text, target, anchor = found.groups("")
        if not (target and sources):
            return text or found[0]
        if target.endswith(".ipynb"):
            return f"[{text}]({sources}/notebooks/{PurePosixPath(target).stem}.py)"
        return f"[{text}]({sources}/book/{target.removeprefix('../')}{anchor})"

    return _LOCAL_LINK.sub(relink, markdown)


def _installation(repository: str, commit: str | None) -> NotebookNode:
    release = f"isotropy-icl {__version__}" + (f", commit {commit[:12]}" if commit else "")
    if not repository:
        name = PurePosixPath(ARCHIVE).name
        return new_markdown_cell(
            f"This notebook needs {release}. The chapter's web page offers it under *its library*, "
            f"as [{name}]({name}). Save that beside this file, and run `pip install ./{name}`."
        )
    return new_code_cell(
        f"# Built with {release}. An installed copy is left as it is.\n"
        "import importlib.util\nimport sys\n\n"
        "# Colab has all that a chapter needs, and the site's builder would replace its packages.\n"
        'flags = "--no-deps" if "google.colab" in sys.modules else ""\n'
        'if importlib.util.find_spec("isotropy_icl") is None:\n'
        f"    %pip install --quiet {{flags}} git+{repository}" + (f"@{commit}" if commit else "")
    )


def figure_files(output: NotebookNode) -> dict[str, bytes]:
    """The picture as PNG and PDF, and its data as CSV, by file name."""
    record = record_of(output)
    encoded = {"png": output.data["image/png"], "pdf": record["pdf"], "csv": record["csv"]}
    name = Path(record["name"]).name
    return {f"{name}.{kind}": base64.b64decode(text) for kind, text in encoded.items()}


def save_figures(notebook: Path, folder: Path) -> list[str]:
    """Write every figure's files, or none if one would replace another file."""
    try:
        outputs = [o for cell in nbformat.read(notebook, 4).cells for o in cell.get("outputs", [])]
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise InputError(f"{notebook} is not an .ipynb notebook.") from None
    files: dict[str, bytes] = {}
    for output in outputs:
        files |= figure_files(output) if "pdf" in record_of(output) else {}
    if not files:
        raise InputError(f"{notebook} holds no figure of a chapter. Run it with papermill first.")
    for name, content in files.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise InputError(f"{folder / name} already exists. Move it, or use another --to.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return list(files)
