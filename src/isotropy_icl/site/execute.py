"""Running notebooks side by side under papermill, in this interpreter."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
import psutil
from nbclient.exceptions import DeadKernelError

from isotropy_icl._devices import ONE_THREAD, free_memory, resolve_device, usable_cores
from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import IclError
from isotropy_icl.site.sources import Notebook, has_tag

_KERNEL = "isotropy-icl-build"
PORTABLE_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# Roughly the most that a chapter needs, in bytes.
_MEMORY = {"smoke": 3e9, "recorded": 2e9, "paper": 12e9}


@dataclass(frozen=True)
class Executed(Notebook):
    seconds: float
    date: str
    profile: str
    hardware: str
    commit: str | None
    changed: bool  # by --set
    kept: bool = False  # from an earlier build

    def records(self, kind: str) -> list[dict[str, Any]]:
        """What the notebook's `Chapter` showed, of one kind."""
        outputs = (output for cell in self.content.cells for output in cell.get("outputs", []))
        return [record for output in outputs if (record := record_of(output)).get("kind") == kind]


def record_of(output: nbformat.NotebookNode) -> dict[str, Any]:
    return output.get("metadata", {}).get(RECORD_KEY, {})


def default_workers(profile: str, device: str) -> int:
    """A chapter for each core, as far as the memory of the machine and its GPU allows."""
    free = min(free_memory(resolve_device(each)) for each in ("cpu", device))
    return max(1, min(usable_cores(), int(free / _MEMORY[profile])))


def execute_all(
    notebooks: list[Notebook],
    parameters: Mapping[str, dict[str, Any]],
    work: Path,
    workers: int,
    keep_going: bool,
) -> dict[str, tuple[nbformat.NotebookNode, float]]:
    """Each notebook as it ran, and its seconds. All are saved in ``work/executed``."""
    (work / "executed").mkdir(parents=True)
    # Both would log a traceback for a failure, or a Ctrl-C, that is reported in words.
    for logger in ("papermill", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    finished, failures = {}, []
    with _own_kernel(work), ThreadPoolExecutor(workers) as pool:
        names = {
            pool.submit(_execute, notebook, parameters[notebook.name], work): notebook.name
            for notebook in notebooks
        }
        try:
            for number, future in enumerate(as_completed(names), 1):
                try:
                    finished[names[future]] = future.result()
                    outcome = f"{future.result()[1]:.0f} s"
                except IclError as error:
                    if not keep_going:
                        raise
                    failures.append(str(error))
                    outcome = "failed"
                print(f"[{number}/{len(names)}] {names[future]}: {outcome}", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in names):
                _stop_kernels(work)
                time.sleep(0.2)
    if failures:
        raise IclError("\n\n".join(failures))
    return finished


@contextmanager
def _own_kernel(folder: Path) -> Iterator[None]:
    """Register this interpreter as a kernel, since ``python3`` may be another environment's."""
    spec = folder / "kernels" / _KERNEL / "kernel.json"
    spec.parent.mkdir(parents=True, exist_ok=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({**PORTABLE_KERNEL, "argv": [*argv, "--log-level=CRITICAL"]}))
    # Progress bars would end up in the notebooks' outputs.
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with patch.dict(os.environ, JUPYTER_PATH=str(folder), **quiet, **ONE_THREAD):
        yield


def _stop_kernels(folder: Path) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get("JUPYTER_PATH") == str(folder):
                child.kill()


def _execute(
    notebook: Notebook, parameters: dict[str, Any], work: Path
) -> tuple[nbformat.NotebookNode, float]:
    path = work / "executed" / f"{notebook.name}.ipynb"
    notebook.content.metadata.kernelspec = nbformat.from_dict(PORTABLE_KERNEL)
    start = time.perf_counter()
    try:
        content = papermill.execute_notebook(
            notebook.content,
            str(path).replace("{", "{{").replace("}", "}}"),  # papermill reads it as a template
            parameters=parameters,
            kernel_name=_KERNEL,
            progress_bar=False,
            stderr_file=sys.stderr,  # pages leave warnings and progress out
            start_timeout=300,
        )
    except papermill.PapermillExecutionError as error:
        raise _failure(notebook, path, f"{error.ename}: {error.evalue}") from None
    except DeadKernelError:
        raise _failure(notebook, path, "The kernel died, perhaps for lack of memory.") from None
    # After Ctrl-C or sys.exit(), papermill returns half a notebook without complaint.
    if any(_status(cell) != "completed" for cell in content.cells):
        raise _failure(notebook, path, "It was interrupted, or it exited early.")
    return content, time.perf_counter() - start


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
