"""The files of the figures in an executed notebook."""

import base64
from pathlib import Path

import nbformat

from isotropy_icl.errors import InputError
from isotropy_icl.site.execute import record_of


def figure_files(output: nbformat.NotebookNode) -> dict[str, bytes]:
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
