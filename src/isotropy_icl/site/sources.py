"""The book's sources: finding them, reading their notebooks, and copying them out."""

import ast
import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import jupytext
import yaml
from nbformat import NotebookNode
from sphinx_external_toc.parsing import MalformedError, parse_toc_data

from isotropy_icl._project import shipped_root
from isotropy_icl.errors import InputError, unknown_name

ARCHIVE = "isotropy-icl.zip"
# By pattern, so that nothing else that a reader keeps beside the sources is published.
_BOOK = ("_config.yml", "_toc.yml", "book/_*", "book/_static/**/*", "book/*.bib", "book/paper.yml")
_PROJECT = (
    *("pyproject.toml", "requirements.txt", "Makefile", "LICENSE", "README.md", "CHANGELOG.md"),
    *("CITATION.cff", "results/*/**/*", "tests/**/*.py", "tests/**/*.json", "benchmarks/*.py"),
    ".ci/*",
)
_PACKAGE = ("*.py", "py.typed", "[!_]*/**/*.py", "*/data/*")


@dataclass(frozen=True)
class Notebook:
    """A chapter. Once a build has run it, ``content.metadata.build`` says how."""

    name: str
    content: NotebookNode

    @property
    def title(self) -> str:
        prose = (cell.source for cell in self.content.cells if cell.cell_type == "markdown")
        headings = (line for text in prose for line in text.splitlines() if line.startswith("# "))
        return next(headings, self.name).removeprefix("# ")

    @property
    def parameters(self) -> dict[str, Any]:
        """Each parameter's type, by name. It must be built in."""
        source = next((c.source for c in self.content.cells if has_tag(c, "parameters")), "")
        try:
            lines = _declarations(source)
            return {name: eval(ast.unparse(line.annotation), {}) for name, line in lines.items()}
        except (SyntaxError, NameError) as error:
            raise InputError(f"Cannot read the parameters cell of {self.name}: {error}") from None


def _declarations(source: str) -> dict[str, ast.AnnAssign]:
    lines = (line for line in ast.parse(source).body if isinstance(line, ast.AnnAssign))
    return {ast.unparse(line.target): line for line in lines}


def with_values(source: str, values: Mapping[str, Any]) -> str:
    """The parameters cell with ``values`` in place of its defaults, and its comments kept."""
    lines = source.encode().splitlines()  # ast counts columns in bytes
    for name, node in reversed(_declarations(source).items()):
        if name in values and node.end_lineno:
            line = f"{name}: {ast.unparse(node.annotation)} = {values[name]!r}".encode()
            comment = lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [line + comment]
    return b"\n".join(lines).decode()


def has_tag(cell: NotebookNode, *tags: str) -> bool:
    return any(tag in cell.metadata.get("tags", []) for tag in tags)


def find_sources() -> Path:
    """The current folder if it holds a copy of the book, and otherwise the shipped one."""
    parts = ("_config.yml", "_toc.yml", "book", "notebooks")
    return Path.cwd() if all(Path(part).exists() for part in parts) else shipped_root()


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold names with values, not {content!r}.")
    return content


def _pages(root: Path) -> list[str]:
    """The source of each page in the table of contents, in its order."""
    try:
        entries = parse_toc_data(read_yaml(root / "_toc.yml"))
    except MalformedError as error:
        raise InputError(f"{root / '_toc.yml'} is not a table of contents: {error}") from None
    return [
        f"notebooks/{_chapter_name(entry)}.py"
        if entry.startswith("notebooks/")
        else f"book/{entry.removesuffix('.md')}.md"
        for entry in entries
    ]


def _chapter_name(path: str) -> str:
    """A name may hold dots, as in ``setting.v2``."""
    return Path(path).name.removesuffix(".py").removesuffix(".ipynb")


def read_notebooks(root: Path, only: Sequence[str] = ()) -> list[Notebook]:
    """The notebooks that the table of contents lists, or those of them that ``only`` names."""
    paths = {_chapter_name(page): root / page for page in _pages(root) if page.endswith(".py")}
    notebooks = []
    for name in dict.fromkeys(map(_chapter_name, only)) or paths:
        if name not in paths:
            raise unknown_name("notebook", name, paths)
        try:
            text = paths[name].read_text(encoding="utf-8-sig")
            notebooks.append(Notebook(name, jupytext.reads(text, fmt="py:percent")))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read {paths[name]}, which _toc.yml lists: {error}") from None
    return notebooks


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The files' paths from ``folder``. Unlike pathlib, glob skips hidden ones."""
    found = (glob.glob(each, root_dir=folder, recursive=True) for each in patterns)  # noqa: PTH207
    return sorted({name for names in found for name in names if (folder / name).is_file()})


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _matching(folder, patterns)}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write all of them, or none if one would replace another file."""
    new = {folder / name: content for name, content in files.items()}
    for path in filter(Path.exists, list(new)):
        if not path.is_file() or path.read_bytes() != new.pop(path):
            raise InputError(f"{path} already exists, so nothing was written. Use another folder.")
    for path, content in new.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def book_patterns(root: Path) -> list[str]:
    """What a copy of the book consists of."""
    return [*_BOOK, *map(glob.escape, _pages(root))]


def write_archive(root: Path, path: Path) -> None:
    """The library, its recorded results and the book in ``root``, as pip installs them."""
    parts = [
        (root, "", book_patterns(root)),
        (shipped_root(), "", list(_PROJECT)),
        (Path(__file__).parents[1], "src/isotropy_icl", list(_PACKAGE)),
    ]
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for folder, place, patterns in parts:
            for name in _matching(folder, patterns):
                archive.write(folder / name, Path("isotropy-icl", place, name))
