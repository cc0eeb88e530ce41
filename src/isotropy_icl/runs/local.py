"""Worker processes on this machine.

They are plain subprocesses, because ``multiprocessing`` would run a user's script again in each
worker, and its pools leave their workers running when the parent is killed.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from isotropy_icl._devices import (
    ONE_THREAD,
    free_memory,
    resolve_device,
    usable_cores,
    usable_gpus,
)
from isotropy_icl.runs.experiment import Experiment
from isotropy_icl.runs.job import Event, Failure, Finished, Job, Lost
from isotropy_icl.runs.worker import read_message, write_message

# Ctrl-C reaches the whole process group. The parent alone handles it.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from isotropy_icl.runs.worker import serve; serve()"
)


def busy_workers(n_units: int, device: str) -> int:
    """How many workers it takes to fill the GPUs, or else the cores."""
    name = str(resolve_device(device))
    places = usable_cores() if name == "cpu" else len(usable_gpus()) if name == "cuda" else 1
    return max(1, min(places, n_units))


def default_workers(experiment: Experiment[Any, Any], units: Sequence[Any], device: str) -> int:
    """As many of those as the machine's free memory holds."""
    by_memory = int(free_memory(torch.device("cpu")) / max(map(experiment.memory, units)))
    return max(1, min(busy_workers(len(units), device), by_memory))


class LocalWorkers:
    def __init__(self, count: int, device: str) -> None:
        self.device = resolve_device(device)
        self._count = count
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._jobs: dict[int, Job] = {}
        self._inbox: SimpleQueue[tuple[int, bytes | None]] = SimpleQueue()

    def has_room(self) -> bool:
        return len(self._jobs) < self._count

    def submit(self, job: Job) -> None:
        slot = next(slot for slot in range(self._count) if slot not in self._jobs)
        if slot not in self._processes:
            self._processes[slot] = self._start(slot)
        self._jobs[slot] = job
        pipe = self._processes[slot].stdin
        assert pipe
        with suppress(OSError):  # a dead worker is reported by its listener
            write_message(pipe, job)

    def _start(self, slot: int) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD,
        )

        def listen() -> None:
            assert process.stdout
            with process.stdout as pipe:
                while content := read_message(pipe):
                    self._inbox.put((slot, content))
            self._inbox.put((slot, None))

        threading.Thread(target=listen, daemon=True).start()
        return process

    def events(self, timeout: float) -> Iterator[tuple[Job, Event]]:
        try:
            slot, content = self._inbox.get(timeout=timeout)
        except Empty:
            return
        if content is None:
            status = self._stop(slot)
            cause = " (killed, perhaps for lack of memory)" if status == -9 else ""
            if slot in self._jobs:
                yield self._jobs.pop(slot), Lost(f"The worker ended with status {status}{cause}.")
            return
        event = pickle.loads(content)
        is_last = isinstance(event, Finished | Failure)
        yield self._jobs.pop(slot) if is_last else self._jobs[slot], event

    def _stop(self, slot: int) -> int:
        process = self._processes.pop(slot)
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
        try:
            return process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()

    def close(self) -> None:
        for slot in list(self._processes):
            self._stop(slot)
