"""Running notebooks side by side under papermill, in this interpreter."""

import logging
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from isotropy_icl._devices import ONE_THREAD, free_memory, resolve_device, usable_cores
from isotropy_icl.chapter.notebook import RECORD_KEY
from isotropy_icl.errors import IclError
from isotropy_icl.site.sources import Notebook

PORTABLE_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_START = ["-m", "ipykernel_launcher", "--log-level=CRITICAL", "-f"]
# Progress bars would end up in the notebooks' outputs.
_QUIET = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
# Roughly the most that a chapter needs, in bytes.
_MEMORY = {"smoke": 3e9, "recorded": 2e9, "paper": 12e9}


class _OwnKernel(AsyncKernelManager):
    """This interpreter, since the kernel named ``python3`` may be another environment's."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, *_START, "{connection_file}"]
        return KernelSpec(argv=argv, env=ONE_THREAD | _QUIET)


@dataclass(frozen=True)
class Executed(Notebook):
    profile: str
    origin: str  # what a later build says of it
    commit: str | None
    changed: bool  # by --set
    kept: bool = False  # from an earlier build

    def records(self, *kinds: str) -> list[dict[str, Any]]:
        """What the notebook's `Chapter` showed, of these kinds."""
        outputs = (output for cell in self.content.cells for output in cell.get("outputs", []))
        return [record for record in map(record_of, outputs) if record.get("kind") in kinds]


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
) -> dict[str, nbformat.NotebookNode]:
    """Each notebook as it ran. All are saved in ``work/executed``."""
    (work / "executed").mkdir(parents=True)
    # Both would log a traceback for a failure, or a Ctrl-C, that is reported in words.
    for logger in ("papermill", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    finished, failures = {}, []
    with ThreadPoolExecutor(workers) as pool:
        names = {
            pool.submit(_execute, notebook, parameters[notebook.name], work): notebook.name
            for notebook in notebooks
        }
        try:
            for number, future in enumerate(as_completed(names), 1):
                try:
                    finished[names[future]] = future.result()
                    outcome = f"{future.result().metadata.papermill.duration:.0f} s"
                except IclError as error:
                    if not keep_going:
                        raise
                    failures.append(str(error))
                    outcome = "failed"
                print(f"[{number}/{len(names)}] {names[future]}: {outcome}", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in names):
                _stop_kernels()
                time.sleep(0.2)
    if failures:
        raise IclError("\n\n".join(failures))
    return finished


def _stop_kernels() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.cmdline()[1:-1] == _START:
                child.kill()


def _execute(notebook: Notebook, parameters: dict[str, Any], work: Path) -> nbformat.NotebookNode:
    path = work / "executed" / f"{notebook.name}.ipynb"
    notebook.content.metadata.kernelspec = nbformat.from_dict(PORTABLE_KERNEL)
    try:
        content = papermill.execute_notebook(
            notebook.content,
            str(path).replace("{", "{{").replace("}", "}}"),  # papermill reads it as a template
            parameters=parameters,
            kernel_manager_class=_OwnKernel,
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
    return content


def _status(cell: nbformat.NotebookNode) -> str | None:
    return cell.metadata.get("papermill", {}).get("status")


def _failure(notebook: Notebook, path: Path, cause: str) -> IclError:
    added = {"injected-parameters", "papermill-error-cell-tag"}
    cells = [
        c for c in nbformat.read(path, 4).cells if added.isdisjoint(c.metadata.get("tags", []))
    ]
    stopped = [n for n, cell in enumerate(cells) if _status(cell) != "completed"]
    index = stopped[0] if stopped else len(cells) - 1
    first_line = next(iter(cells[index].source.splitlines()), "")
    return IclError(
        f"notebooks/{notebook.name}.py failed in cell {index + 1}, which begins `{first_line}`.\n"
        f"{cause}\nThe site was not changed. The notebook as far as it ran is {path}"
    )
