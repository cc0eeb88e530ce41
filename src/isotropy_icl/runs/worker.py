"""Where workers start. Nothing heavy is imported until there is a job."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import IO, Any


def write_message(pipe: IO[bytes], message: Any) -> None:
    content = pickle.dumps(message)
    pipe.write(len(content).to_bytes(8) + content)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> bytes | None:
    """One pickled message, or ``None`` once the other process is gone."""
    size = int.from_bytes(pipe.read(8))
    content = pipe.read(size)
    return content if size and len(content) == size else None


def serve() -> None:
    """A local worker: jobs arrive on standard input, and events leave on standard output."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever an experiment prints must stay out of the replies
    sys.stdout = sys.stderr
    jobs: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        while content := read_message(requests):
            jobs.put(content)
        os._exit(0)  # the command ended or was killed, so nobody wants the result

    def send(event: Any) -> None:
        try:
            write_message(replies, event)
        except OSError:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        send(_compute(jobs.get(), send))


def _compute(content: bytes, send: Callable[[Any], None]) -> Any:
    from isotropy_icl._devices import claim_device
    from isotropy_icl.runs.job import compute_job

    job = pickle.loads(content)
    return compute_job(replace(job, device=claim_device(job.device)), send)


class _Paused(BaseException):
    """Unwinds a unit once it has saved its state."""


# Torch's thread count and default generator belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


def compute_slice(content: bytes) -> bytes:
    """A Dask task: compute a job until it finishes or saves its state, and return that event."""
    from isotropy_icl.runs.job import Saved

    def pause_when_saved(event: Any) -> None:
        if isinstance(event, Saved):
            raise _Paused(event)

    with _ONE_AT_A_TIME:
        try:
            return pickle.dumps(_compute(content, pause_when_saved))
        except _Paused as paused:
            return pickle.dumps(paused.args[0])


def worker_device(device: str) -> str:
    """A Dask task: what the cluster makes of the device's name."""
    from isotropy_icl._devices import resolve_device

    return str(resolve_device(device))
