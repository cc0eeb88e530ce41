"""Where slices run: in processes on this machine, or on a Dask cluster."""

import asyncio
import logging
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import torch

from isotropy_icl._devices import ONE_THREAD, free_memory, resolve_device, usable_cores, usable_gpus
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Experiment

_ATTEMPTS = 3
# By default glibc returns a training step's memory to the system, and faults it in again.
_WORKER = ONE_THREAD | {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Before any import, which might print.
_START = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.stdout, sys.path[:] = sys.stderr, sys.argv[1:]
from {__name__} import serve
serve(requests, replies)
"""


class Workers(NamedTuple):
    executor: Executor
    device: torch.device
    n_ready: Callable[[], int]  # how many can compute now


class ProcessPool(ThreadPoolExecutor):
    """Each thread hands its call to a worker process, and waits for the answer.

    The standard pool would run a user's script again in each worker, fail every call when one
    worker dies, and leave its workers running when the parent is killed.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._started: list[Any] = []
        self._idle: list[Any] = []  # a stack, so that a unit goes on where its model is loaded
        self._lock, self._is_open = threading.Lock(), True

    def submit(self, call: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        return super().submit(self._ask, call)

    def _ask(self, call: Callable[[], Any]) -> Any:
        for attempt in range(_ATTEMPTS):
            with self._lock:
                if not self._is_open:
                    raise CancelledError
                process = self._idle.pop() if self._idle and not attempt else self._start()
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                pickle.dump(call, process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
                self._idle.append(process)
                return answer
            process.kill()
        raise IclError(
            f"Its worker died {_ATTEMPTS} times (status {process.wait()}), perhaps for lack of "
            "memory. Try fewer --workers."
        )

    def _start(self) -> Any:
        command, pipe = [sys.executable, "-P", "-c", _START, *map(str, sys.path)], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | _WORKER)
        self._started.append(process)
        return process

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_open = False
        for process in self._started:
            process.kill()
        self.shutdown()
        for process in self._started:
            with suppress(OSError), process:  # closes its pipes, and waits for it
                pass


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """A local worker's whole life."""
    calls: SimpleQueue[Callable[[], Any]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            os._exit(0)  # the command ended or was killed, so nobody wants the answer

    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError):
        while True:
            pickle.dump(calls.get()(), replies)
            replies.flush()


def default_workers(experiment: Experiment, device: torch.device) -> int:
    """One a GPU or core. A process that has imported torch takes about a gigabyte."""
    if device.type == "cuda":
        return len(usable_gpus()) if device.index is None else 1
    most = experiment.CPU_WORKERS or sys.maxsize
    return max(1, min(most, usable_cores(), free_memory(device) // 10**9))


@contextmanager
def local_workers(count: int, device: torch.device) -> Iterator[Workers]:
    with ProcessPool(count) as pool:
        yield Workers(pool, device, lambda: count)


@contextmanager
def cluster_workers(address: str, device: str) -> Iterator[Workers]:
    """Waits for the cluster's first worker, which says what the device's name means there."""
    try:
        from distributed import Client, Security, comm
    except ImportError:
        raise IclError("--scheduler needs Dask: pip install 'isotropy-icl[cluster]'") from None
    lost = IclError(f"Lost the Dask scheduler at {address}. Run the same command again to resume.")

    async def knock() -> None:  # first, since a client that failed to start takes a minute to close
        options = Security().get_connection_args("client")
        await (await comm.connect(comm.resolve_address(address), **options)).close()

    def n_ready() -> int:
        with suppress(OSError, AttributeError, RuntimeError):  # as a closing client raises them
            if client.status == "running":
                workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
                return sum(worker["status"] == "running" for worker in workers.values())
        raise lost

    # Our messages say what went wrong. Dask's would add pages of tracebacks.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    # A state that is sent with its task outlives a killed worker. A scattered one would not.
    warnings.filterwarnings("ignore", "Sending large graph")
    try:
        asyncio.run(knock())
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address!r} ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://HOST:8786."
        ) from None
    try:
        try:
            resolved = client.submit(resolve_device, device, pure=False).result()
        except Exception as error:
            raise IclError(
                f"On the cluster at {address}: {error} (Its scheduler and workers need this "
                "version of isotropy-icl.)"
            ) from None
        yield Workers(client.get_executor(pure=False), resolved, n_ready)
    except CancelledError:
        raise lost from None
    finally:
        client.close()
