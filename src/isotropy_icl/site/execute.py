"""Running notebooks side by side under papermill, in this interpreter."""

import logging
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine, NotebookExecutionManager, papermill_engines

from isotropy_icl._devices import ONE_THREAD, free_memory, resolve_device, usable_cores
from isotropy_icl.errors import IclError
from isotropy_icl.site.sources import Notebook, has_tag

_START = ["-m", "ipykernel_launcher", "--log-level=CRITICAL", "-f"]
# Progress bars would end up in the notebooks' outputs.
_QUIET = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
# Roughly the most that a chapter needs, in bytes.
_MEMORY = {"smoke": 3e9, "recorded": 2e9, "paper": 12e9}
_PAPERMILLS_TAGS = ("injected-parameters", "papermill-error-cell-tag")

# A notebook's parameters, by name.
Values = dict[str, object]


class _OwnKernel(AsyncKernelManager):
    """This interpreter, since the kernel named ``python3`` may be another environment's."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, *_START, "{connection_file}"]
        return KernelSpec(argv=argv, env=ONE_THREAD | _QUIET)


class _SavingOnce(NBClientEngine):
    """An engine that saves the notebook only when its run ends, for whatever reason.

    By default, papermill writes the whole notebook, with its figures, before and after every cell.
    Its own switch for that would leave no notebook at all when a kernel dies. So this engine hides
    the path while the cells run, and papermill's last save finds the path again.
    """

    @classmethod
    def execute_managed_notebook(
        cls, manager: NotebookExecutionManager, kernel_name: str, **options: object
    ) -> None:
        path = manager.output_path
        manager.output_path = None
        try:
            super().execute_managed_notebook(manager, kernel_name, **options)
        finally:
            manager.output_path = path


papermill_engines.register(_SavingOnce.__name__, _SavingOnce)


def default_workers(profile: str, device: str) -> int:
    """A chapter for each core, as far as the memory of the machine and its GPU allows."""
    free = min(free_memory(resolve_device(each)) for each in ("cpu", device))
    n_fitting = int(free / _MEMORY[profile])
    return max(1, min(usable_cores(), n_fitting))


def execute_all(
    notebooks: list[Notebook],
    parameters: Mapping[str, Values],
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
        names = {}
        for notebook in notebooks:
            future = pool.submit(_execute, notebook, parameters[notebook.name], folder)
            names[future] = notebook.name
        try:
            for number, future in enumerate(as_completed(names), 1):
                is_passed_over = keep_going and future.exception()
                outcome = "failed" if is_passed_over else run_time(future.result())
                print(f"[{number}/{len(names)}] {names[future]}: {outcome}", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in names):
                _stop_kernels()
                time.sleep(0.2)

    failures = [str(future.exception()) for future in names if future.exception()]
    if failures:
        raise IclError("\n\n".join(failures))
    return [future.result() for future in names]


def run_time(run: Notebook) -> str:
    return f"{run.content.metadata.papermill.duration:.0f} s"


def _stop_kernels() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if set(_START) <= set(child.cmdline()):
                child.kill()


def _execute(notebook: Notebook, parameters: Values, folder: Path) -> Notebook:
    """Without papermill's cells and notes, and without warnings or progress bars."""
    path = folder / f"{notebook.name}.ipynb"
    cause = ""
    try:
        papermill.execute_notebook(
            notebook.content,
            str(path).replace("{", "{{").replace("}", "}}"),  # papermill reads it as a template
            parameters=parameters,
            engine_name=_SavingOnce.__name__,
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

    ran = nbformat.read(path, as_version=4)
    ran.cells = [cell for cell in ran.cells if not has_tag(cell, *_PAPERMILLS_TAGS)]
    # After Ctrl-C or sys.exit(), papermill returns half a notebook without complaint.
    is_complete = all(cell.metadata.papermill.status == "completed" for cell in ran.cells)
    if cause or not is_complete:
        raise _failure(ran, path, cause or "It was interrupted, or it exited early.")

    for cell in ran.cells:
        cell.metadata = {"tags": cell.metadata.tags}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_chatter(output)]
    return Notebook(notebook.name, ran)


def _failure(ran: nbformat.NotebookNode, path: Path, cause: str) -> IclError:
    started = [cell for cell in ran.cells if cell.metadata.papermill.start_time]
    number = max(1, len(started))
    first_line, _, _ = ran.cells[number - 1].source.partition("\n")
    return IclError(
        f"notebooks/{path.stem}.py failed in cell {number}, which begins `{first_line}`.\n"
        f"{cause}\nThe site was not changed. The notebook as far as it ran is {path}"
    )


def _is_chatter(output: nbformat.NotebookNode) -> bool:
    is_widget = any("jupyter.widget" in kind for kind in output.get("data", {}))
    return is_widget or output.get("name") == "stderr"
