"""Running one notebook under papermill, in this interpreter."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError

from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import IclError
from isotropy_icl.site.sources import Notebook, has_tag

_KERNEL = "isotropy-icl-build"
PORTABLE_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


@dataclass(frozen=True)
class Executed(Notebook):
    seconds: float

    def records(self, kind: str) -> list[dict[str, Any]]:
        """What the notebook's `Chapter` showed, of one kind."""
        outputs = (output for cell in self.content.cells for output in cell.get("outputs", []))
        return [record for output in outputs if (record := record_of(output)).get("kind") == kind]


def record_of(output: nbformat.NotebookNode) -> dict[str, Any]:
    return output.get("metadata", {}).get(RECORD_KEY, {})


@contextmanager
def own_kernel(folder: Path) -> Iterator[None]:
    """Register this interpreter as a kernel, since ``python3`` may be another environment's."""
    spec = folder / "kernels" / _KERNEL / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({**PORTABLE_KERNEL, "argv": [*argv, "--log-level=CRITICAL"]}))
    # Progress bars would end up in the notebooks' outputs.
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with patch.dict(os.environ, JUPYTER_PATH=str(folder), **quiet):
        yield


def execute(notebook: Notebook, parameters: dict[str, Any], folder: Path, label: str) -> Executed:
    """Run the notebook and save it in ``folder``, also when it fails."""
    path = folder / f"{notebook.name}.ipynb"
    notebook.content.metadata.kernelspec = nbformat.from_dict(PORTABLE_KERNEL)
    # Papermill reads braces in a path as a template.
    output_path = str(path).replace("{", "{{").replace("}", "}}")
    # Both would log a traceback for a failure, or a Ctrl-C, that is reported below in words.
    for logger in ("papermill", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    bar = sys.stderr.isatty() and {"desc": label, "leave": False, "disable": False}
    start = time.perf_counter()
    try:
        content = papermill.execute_notebook(
            notebook.content,
            output_path,
            parameters=parameters,
            kernel_name=_KERNEL,
            progress_bar=bar,
            start_timeout=300,
        )
    except papermill.PapermillExecutionError as error:
        raise _failure(notebook, path, f"{error.ename}: {error.evalue}") from None
    except DeadKernelError:
        raise _failure(notebook, path, "The kernel died, perhaps for lack of memory.") from None
    # After Ctrl-C or sys.exit(), papermill returns half a notebook without complaint.
    if any(_status(cell) != "completed" for cell in content.cells):
        raise _failure(notebook, path, "It was interrupted, or it exited early.")
    return Executed(notebook.name, content, time.perf_counter() - start)


def _status(cell: nbformat.NotebookNode) -> str | None:
    return cell.metadata.get("papermill", {}).get("status")


def _failure(notebook: Notebook, path: Path, cause: str) -> IclError:
    cells = [
        cell
        for cell in nbformat.read(path, as_version=4).cells
        if not has_tag(cell, "injected-parameters")
        and not has_tag(cell, "papermill-error-cell-tag")
    ]
    stopped = [n for n, cell in enumerate(cells) if _status(cell) != "completed"]
    index = stopped[0] if stopped else len(cells) - 1
    first_line = next(iter(cells[index].source.splitlines()), "")
    return IclError(
        f"notebooks/{notebook.name}.py failed in cell {index + 1}, which begins `{first_line}`.\n"
        f"{cause}\nThe site was not changed. The notebook as far as it ran is {path}"
    )
