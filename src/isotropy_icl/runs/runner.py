"""Computing the missing units of a plan.

This process alone writes to the results folder, and only for units whose lock it holds. So it may
be killed at any moment, and two commands on one folder share the work.
"""

import os
import time
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from filelock import BaseFileLock
from tqdm import tqdm

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import resolve_device
from isotropy_icl._values import read_value
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.executors import Workers, cluster_workers, default_workers, local_workers
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.progress import Backlog, say, someone_watches
from isotropy_icl.runs.worker import Failure, Finished, Job, Saved, compute_slice, read_saved

_MOST_ALIKE = 3  # failures in a row, after which a unit's twins are not tried
_LOG_SECONDS = 30.0


def first_ten(problems: list[str]) -> str:
    return "\n".join(problems[:10] + [f"... and {len(problems) - 10} more."] * (len(problems) > 10))


def run(
    plan: Plan, device: str = "auto", workers: int | None = None, scheduler: str | None = None
) -> int:
    """Compute what is missing and return how many units that was. Failures are raised last."""
    if workers is not None and scheduler is not None:
        raise InputError("Give --workers or --scheduler, not both: a cluster has its own workers.")
    if scheduler is None:
        resolved = resolve_device(device)
        usual = default_workers(plan.experiment, resolved)
        workers = usual if workers is None else whole_number("--workers", workers)
    found = plan.results()  # a damaged record is reported now, and not hours later
    skipped = plan.experiment.check(found.missing, plan.inputs) if found.missing else {}
    reasons = list(dict.fromkeys(skipped.values()))
    if len(skipped) == len(plan.units):
        raise InputError("\n".join(reasons))
    for reason in reasons:
        say(reason)
    if not (keys := [key for key, unit in plan.missing().items() if unit not in skipped]):
        return 0
    plan.store.prepare(plan.experiment.name, plan.inputs)
    if scheduler is not None:
        say(f"Connecting to the Dask scheduler at {scheduler}, and waiting for a worker.")
    with (
        local_workers(min(workers or 1, len(keys)), resolved)
        if scheduler is None
        else cluster_workers(scheduler, device)
    ) as pool:
        return _Run(plan, keys, pool).complete()


class _Run:
    def __init__(self, plan: Plan, keys: list[str], pool: Workers) -> None:
        self.plan, self.store, self.pool, self.n_units = plan, plan.store, pool, len(keys)
        seconds = os.environ.get("ISOTROPY_ICL_SAVE_SECONDS", 20)
        self.save_seconds = read_value("ISOTROPY_ICL_SAVE_SECONDS", seconds, float)
        # Those that failed before go last, or their failing again would stop all the rest.
        self.waiting = sorted(keys, key=lambda key: (self.store.work / f"{key}.log").exists())
        self.running: dict[Future[Any], str] = {}
        self.locks: dict[str, BaseFileLock] = {}
        self.backlog = Backlog(plan, keys, pool.device)
        self.failures: list[str] = []
        self.streaks: dict[str, list[str]] = defaultdict(list)  # a kind's failures since a success
        self.n_computed = self.n_untried = 0

    def complete(self) -> int:
        name, n_workers = self.plan.experiment.name, self.pool.n_ready()
        say(
            f"{name}: computing {self.n_units} of {len(self.plan.units)} units on {n_workers} "
            f"worker{'s' * (n_workers != 1)} ({self.pool.device}), into {self.store.folder}"
        )
        bar = tqdm(desc=name, bar_format="{desc}", leave=False, disable=not someone_watches())
        logged = time.monotonic()
        try:
            while self.waiting or self.running:
                self.hand_out(n_workers := self.pool.n_ready())
                if not self.running:
                    time.sleep(0.2 * bool(self.waiting))
                bar.set_description_str(line := f"{name}: {self.progress(n_workers)}")
                if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    say(line)
                done = wait(self.running, 1, FIRST_COMPLETED).done
                while done:  # none is kept, or Dask would recompute it when its worker dies
                    self.receive(done.pop())
        finally:
            bar.close()
            for lock in self.locks.values():
                lock.release()
        if self.failures:
            untried = f"{self.n_untried} more were not tried, since {_MOST_ALIKE} failed alike. "
            raise IclError(
                f"{len(self.failures)} of {self.n_units} units failed, and were not recorded. "
                f"{untried * bool(self.n_untried)}Finished units are kept.\n"
                + first_ten(self.failures)
            )
        return self.n_computed

    def progress(self, n_workers: int) -> str:
        n_ended = self.n_units - len(shares := self.backlog.shares)
        share = (n_ended + sum(shares.values())) / self.n_units
        text = f"{share:.0%}, {n_ended}/{self.n_units} units"
        if not n_workers:
            return f"{text}. Waiting: the cluster's workers left, or paused for lack of memory."
        if self.waiting and not self.running:
            return f"{text}. Waiting for units that another command is computing."
        left = self.backlog.time_left(n_workers)
        return f"{text}, {left} left" if left else text

    def hand_out(self, n_workers: int) -> None:
        """Fill the free workers, in order. Units that another command holds keep their place."""
        for key in list(self.waiting):
            if len(self.running) >= n_workers:
                return
            streak = self.streaks[self.backlog.kinds[key]]
            if streak and streak.count(streak[-1]) >= _MOST_ALIKE:
                self.waiting.remove(key)
                del self.backlog.shares[key]
                self.n_untried += 1
            elif lock := self.store.try_lock(key):
                self.waiting.remove(key)
                self.locks[key] = lock
                if self.plan.path(key).exists():
                    self.store.tidy(key)
                    self.release(key)
                else:
                    self.submit(key, self.resume(key))

    def resume(self, key: str) -> bytes:
        if not (path := self.store.work / f"{key}.saved").exists():
            return b""
        before, label = read_saved(saved := path.read_bytes()), self.label(key)
        # Each kind of device has its own random streams, so a state does not carry over.
        if before and before[0]["device"] == self.pool.device.type:
            say(f"Resuming {label} from {before[0]['share_done']:.0%}.")
            return saved
        fault = f"was begun on {before[0]['device']}" if before else f"has a damaged state, {path}"
        say(f"{label} {fault}, so it starts again.")
        return b""

    def submit(self, key: str, saved: bytes) -> None:
        plan, device = self.plan, str(self.pool.device)
        what = plan.experiment.module, plan.identity(plan.units[key]), plan.inputs
        job = Job(*what, plan.profile, device, self.save_seconds)
        self.running[self.pool.executor.submit(partial(compute_slice, job, saved))] = key

    def receive(self, future: Future[Any]) -> None:
        kind = self.backlog.kinds[key := self.running.pop(future)]
        outcome = Failure.of(error) if (error := future.exception()) else future.result()
        if isinstance(outcome, Saved):
            self.store.write(self.store.work / f"{key}.saved", outcome.state)
            self.backlog.shares[key] = outcome.share_done
            return self.submit(key, outcome.state)
        if isinstance(outcome, Finished):
            self.store.add(self.plan.path(key), outcome.record, outcome.checkpoint)
            self.backlog.seconds[kind].append(outcome.wall_seconds)
            self.streaks[kind].clear()
            self.n_computed += 1
        else:
            log = self.store.work / f"{key}.log"
            self.store.write(log, (outcome.traceback or outcome.message).encode(errors="replace"))
            details = f" (traceback in {log})" if outcome.traceback else ""
            self.failures.append(f"{self.label(key)}: {outcome.message}{details}")
            say(f"Failed: {self.failures[-1]}")
            # The first sentence, since CUDA goes on to say how much memory was free.
            self.streaks[kind].append(outcome.message.partition(". ")[0])
        self.release(key)

    def release(self, key: str) -> None:
        self.locks.pop(key).release()
        del self.backlog.shares[key]

    def label(self, key: str) -> str:
        return self.plan.experiment.label(self.plan.units[key])
