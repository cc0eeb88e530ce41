"""Finding the book's sources, reading its notebooks, and copying them out for editing."""

import ast
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jupytext
import yaml
from nbformat import NotebookNode

from isotropy_icl._project import shipped_root
from isotropy_icl.errors import InputError, unknown_name

SOURCE_FILES = ("_config.yml", "_toc.yml")
SOURCE_FOLDERS = ("book", "notebooks")


@dataclass(frozen=True)
class Notebook:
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
        cells = [cell for cell in self.content.cells if has_tag(cell, "parameters")]
        try:
            lines = _declarations(cells[0].source) if cells else {}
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


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def find_sources() -> Path:
    """The current folder if it holds a copy of the book, and otherwise the shipped one."""
    here = Path.cwd()
    return (
        here
        if all((here / part).exists() for part in SOURCE_FILES + SOURCE_FOLDERS)
        else shipped_root()
    )


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold names with values, not {content!r}.")
    return content


def listed_pages(root: Path) -> list[Path]:
    """The source of each page in the table of contents."""
    return [
        root / "notebooks" / f"{_chapter_name(entry)}.py"
        if entry.startswith("notebooks/")
        else root / "book" / f"{entry.removesuffix('.md')}.md"
        for entry in _listed_files(read_yaml(root / "_toc.yml"))
    ]


def _chapter_name(path: str) -> str:
    """A name may hold dots, as in ``setting.v2``."""
    return Path(path).name.removesuffix(".py").removesuffix(".ipynb")


def read_notebooks(root: Path) -> list[Notebook]:
    """The notebooks that the table of contents lists, in its order."""
    notebooks = []
    for path in listed_pages(root):
        try:
            if path.suffix == ".py":
                text = path.read_text(encoding="utf-8-sig")
                notebooks.append(Notebook(path.stem, jupytext.reads(text, fmt="py:percent")))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"_toc.yml lists {path}, which cannot be read: {error}") from None
    return notebooks


def select(notebooks: list[Notebook], only: Sequence[str]) -> list[Notebook]:
    names = [notebook.name for notebook in notebooks]
    for asked in only:
        if _chapter_name(asked) not in names:
            raise unknown_name("notebook", asked, names)
    wanted = set(map(_chapter_name, only)) or set(names)
    return [notebook for notebook in notebooks if notebook.name in wanted]


def copy_sources(folder: Path) -> None:
    """Copy the shipped sources into ``folder``, or nothing at all if one would replace a file."""
    root = shipped_root()
    copies = {folder / path.relative_to(root): path for path in source_files(root)}
    for target, source in copies.items():
        if target.exists() and not (
            target.is_file() and target.read_bytes() == source.read_bytes()
        ):
            raise InputError(f"{target} already exists, so nothing was copied. Use another folder.")
    for target, source in copies.items():
        if not target.exists():
            copy_file(source, target)


def source_files(root: Path) -> list[Path]:
    inside = (path for folder in SOURCE_FOLDERS for path in sorted((root / folder).rglob("*")))
    return [root / name for name in SOURCE_FILES] + [
        path
        for path in inside
        if path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(root).parts)
    ]


def copy_file(source: Path, target: Path) -> None:
    """Copy the content alone, since an installed source may be read-only."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _listed_files(node: Any) -> list[str]:
    if isinstance(node, dict):
        own = [str(node[key]) for key in ("root", "file") if key in node]
        return own + _listed_files(list(node.values()))
    return [name for item in node for name in _listed_files(item)] if isinstance(node, list) else []
