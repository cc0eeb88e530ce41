"""Running notebooks side by side under papermill, in this interpreter."""

import logging
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from isotropy_icl._devices import ONE_THREAD, free_memory, resolve_device, usable_cores
from isotropy_icl.errors import IclError
from isotropy_icl.site.sources import Notebook, has_tag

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


def default_workers(profile: str, device: str) -> int:
    """A chapter for each core, as far as the memory of the machine and its GPU allows."""
    free = min(free_memory(resolve_device(each)) for each in ("cpu", device))
    return max(1, min(usable_cores(), int(free / _MEMORY[profile])))


def execute_all(
    notebooks: list[Notebook],
    parameters: Mapping[str, dict[str, Any]],
    folder: Path,
    workers: int,
    keep_going: bool,
) -> list[Notebook]:
    """The notebooks as they ran. Papermill's own, a failed one too, are left in ``folder``."""
    folder.mkdir(parents=True)
    # Both would log a traceback for a failure, or a Ctrl-C, that is reported in words.
    for logger in ("papermill", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    with ThreadPoolExecutor(workers) as pool:
        names = {pool.submit(_execute, n, parameters[n.name], folder): n.name for n in notebooks}
        try:
            for number, future in enumerate(as_completed(names), 1):
                failed = keep_going and future.exception()
                outcome = "failed" if failed else run_time(future.result())
                print(f"[{number}/{len(names)}] {names[future]}: {outcome}", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in names):
                _stop_kernels()
                time.sleep(0.2)
    if failures := [str(future.exception()) for future in names if future.exception()]:
        raise IclError("\n\n".join(failures))
    return [future.result() for future in names]


def run_time(run: Notebook) -> str:
    return f"{run.content.metadata.papermill.duration:.0f} s"


def _stop_kernels() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if set(_START) <= set(child.cmdline()):
                child.kill()


def _execute(notebook: Notebook, parameters: dict[str, Any], folder: Path) -> Notebook:
    """Without papermill's cells and notes, and without warnings or progress bars."""
    path = folder / f"{notebook.name}.ipynb"
    cause = ""
    try:
        papermill.execute_notebook(
            notebook.content,
            str(path).replace("{", "{{").replace("}", "}}"),  # papermill reads it as a template
            parameters=parameters,
            kernel_name="python3",
            language="python",
            kernel_manager_class=_OwnKernel,
            progress_bar=False,
            stderr_file=sys.stderr,
            start_timeout=300,
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}"
    except DeadKernelError:
        cause = "The kernel died, perhaps for lack of memory."
    ran, added = nbformat.read(path, 4), ("injected-parameters", "papermill-error-cell-tag")
    ran.cells = [cell for cell in ran.cells if not has_tag(cell, *added)]
    # After Ctrl-C or sys.exit(), papermill returns half a notebook without complaint.
    if cause or any(cell.metadata.papermill.status != "completed" for cell in ran.cells):
        number = max(1, sum(bool(cell.metadata.papermill.start_time) for cell in ran.cells))
        start = ran.cells[number - 1].source.partition("\n")[0]
        raise IclError(
            f"notebooks/{notebook.name}.py failed in cell {number}, which begins `{start}`.\n"
            f"{cause or 'It was interrupted, or it exited early.'}\n"
            f"The site was not changed. The notebook as far as it ran is {path}"
        )
    for cell in ran.cells:
        cell.metadata = {"tags": cell.metadata.tags}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_chatter(output)]
    return Notebook(notebook.name, ran)


def _is_chatter(output: nbformat.NotebookNode) -> bool:
    is_widget = any("jupyter.widget" in kind for kind in output.get("data", {}))
    return is_widget or output.get("name") == "stderr"
