"""Workers of an existing Dask cluster, which need no access to the results folder.

A long unit runs as a chain of short tasks. Each ends when the unit saves its state; the state comes
back as the task's result and goes out again with the next task. So Dask's own retry of a killed
worker's task resumes the unit, and a cluster whose client is gone soon falls idle.
"""

import asyncio
import logging
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

import torch

from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.job import Event, Failure, Job, Saved
from isotropy_icl.runs.worker import compute_slice, worker_device

try:
    import dask
    from distributed import Client, Future, KilledWorker, Security
    from distributed.comm import connect, resolve_address
except ImportError:
    raise IclError("--scheduler needs Dask: pip install 'isotropy-icl[cluster]'") from None

_STALL_SECONDS = 60.0
_MORE_MEMORY = "Give each worker more memory with --memory-limit, or start fewer on each machine."


async def _knock(address: str) -> None:
    """Try the address first, since a client that failed to start takes a minute to close."""
    connection = await connect(resolve_address(address), **Security().get_connection_args("client"))
    await connection.close()


def _paused(workers: dict[str, Any]) -> set[str]:
    return {address for address, worker in workers.items() if worker["status"] == "paused"}


class ClusterWorkers:
    def __init__(
        self, address: str, device: str, memory: float, say: Callable[[str], None]
    ) -> None:
        self._address, self._say = address, say
        self._jobs: dict[Future, Job] = {}
        self._done: SimpleQueue[Future] = SimpleQueue()
        self._workers: dict[str, Any] | None = None  # as the scheduler last described them
        self._moving = time.monotonic()
        # Our messages say what went wrong. Dask's would add pages of tracebacks.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        say(f"Connecting to the Dask scheduler at {address}")
        try:
            asyncio.run(_knock(address))
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address!r} ({error}). Give the address that "
                "`dask scheduler` prints, such as tcp://HOST:8786."
            ) from None
        try:
            self.device = self._greet(device, memory)
        except BaseException:
            self.close()
            raise

    def _greet(self, device: str, memory: float) -> torch.device:
        greeting = self._client.submit(worker_device, device, pure=False)
        while True:
            answered = greeting.done()
            self._check_memory(memory)
            if answered:
                break
            time.sleep(0.1)
        try:
            return torch.device(greeting.result())
        except IclError as error:
            raise InputError(f"On the cluster at {self._address}: {error}") from None
        except Exception as error:
            raise IclError(
                f"The cluster at {self._address} could not run a task ({error!r}). Its scheduler "
                "and workers need the same version of isotropy-icl as this machine."
            ) from None

    def _lost_scheduler(self) -> IclError:
        return IclError(
            f"Lost the Dask scheduler at {self._address}. Finished units and saved states are "
            "kept: run the same command again to resume."
        )

    def _check_memory(self, memory: float) -> None:
        """A model stays loaded between units, so a worker that pauses for it never resumes."""
        share = dask.config.get("distributed.worker.memory.pause") or 1
        for address, worker in self._watch().items():
            if (limit := worker["memory_limit"]) and memory > share * limit:
                raise InputError(
                    f"A unit needs about {memory / 1e9:.1f} GB, but the worker {address} pauses at "
                    f"{share:.0%} of its {limit / 1e9:.1f} GB, so it needs a limit of "
                    f"{memory / share / 1e9:.1f} GB. {_MORE_MEMORY}"
                )

    def _watch(self) -> dict[str, Any]:
        """The workers as they are now. Says what holds the run up, and ends one that is stuck."""
        if self._client.status != "running":
            raise self._lost_scheduler()
        try:
            workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        except (OSError, AttributeError, RuntimeError):  # as a closing client raises them
            raise self._lost_scheduler() from None
        before, self._workers = self._workers, workers
        if not workers and before != {}:
            self._say("The cluster has no workers. Waiting for one.")
        if not before and any(worker["nthreads"] > 1 for worker in workers.values()):
            self._say("A worker computes one unit at a time. For more, start more processes.")
        for address in sorted(_paused(workers) - _paused(before or {})):
            self._say(f"The worker {address} has paused, near its memory limit.")
        busy = any(w["metrics"].get("task_counts", {}).get("executing") for w in workers.values())
        if busy or not _paused(workers):
            self._moving = time.monotonic()
        elif time.monotonic() - self._moving > _STALL_SECONDS:
            raise IclError(
                f"Nothing is being computed, and {len(_paused(workers))} of {len(workers)} workers "
                f"have paused for lack of memory. {_MORE_MEMORY} Finished units and saved states "
                "are kept."
            )
        return workers

    def has_room(self) -> bool:
        workers = self._watch()
        return len(self._jobs) < max(1, len(workers) - len(_paused(workers)))

    def submit(self, job: Job) -> None:
        name = f"{job.experiment.name}-{uuid4().hex}"
        with warnings.catch_warnings():
            # Data sent with the task outlives a killed worker. Scattered data would not.
            warnings.filterwarnings("ignore", "Sending large graph")
            try:
                future = self._client.submit(compute_slice, pickle.dumps(job), key=name)
            except Exception:
                self._watch()
                raise
        self._jobs[future] = job
        future.add_done_callback(self._done.put)

    def events(self, timeout: float) -> Iterator[tuple[Job, Event]]:
        try:
            future = self._done.get(timeout=timeout)
        except Empty:
            self._watch()
            return
        job, self._moving = self._jobs.pop(future), time.monotonic()
        event = self._event(future)
        yield job, event
        if isinstance(event, Saved):
            self.submit(replace(job, state=event.state))

    def _event(self, future: Future) -> Event:
        try:
            return pickle.loads(future.result())
        except CancelledError:
            raise self._lost_scheduler() from None
        except KilledWorker:
            return Failure("Each worker that tried it died, perhaps for lack of memory.")
        except Exception as error:
            self._watch()
            return Failure.of(error)

    def close(self) -> None:
        self._client.close()
