"""Computing the missing units of a plan.

This process alone writes to the results folder, and only for units whose lock it holds. So it may
be killed at any moment, and two commands on one folder share the work.
"""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Protocol

import torch
from filelock import BaseFileLock

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import resolve_device
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs import encoding
from isotropy_icl.runs.failures import MOST_ALIKE, Streaks
from isotropy_icl.runs.job import Event, Failure, Finished, Job, Lost, Progressed, Saved
from isotropy_icl.runs.local import LocalWorkers, default_workers
from isotropy_icl.runs.plan import Plan, list_problems
from isotropy_icl.runs.progress import Progress

_SAVE_SECONDS = "20"
_MOST_DEATHS = 3  # of one job's workers, with no progress saved in between


class Executor(Protocol):
    device: torch.device

    def has_room(self) -> bool: ...
    def submit(self, job: Job) -> None: ...
    def events(self, timeout: float) -> Iterator[tuple[Job, Event]]: ...
    def close(self) -> None: ...


def _save_seconds() -> float:
    text = os.environ.get("ISOTROPY_ICL_SAVE_SECONDS", _SAVE_SECONDS)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"ISOTROPY_ICL_SAVE_SECONDS must be a number, not {text!r}.") from None


def run(
    plan: Plan[Any, Any],
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    *,
    log: bool = False,
) -> int:
    """Compute what is missing and return how many units that was. Failures are raised last.

    ``log`` prints lines of progress where a bar cannot be shown.
    """
    if workers is not None and scheduler is not None:
        raise InputError("Give --workers or --scheduler, not both: a cluster has its own workers.")
    if workers is not None:
        workers = whole_number("--workers", workers)
    if scheduler is None:
        resolve_device(device)
    plan.results()  # a damaged record is reported now, not hours later
    experiment, missing = plan.experiment, plan.missing()
    if not missing:
        return 0
    units = list(missing.values())
    experiment.check(plan.settings, units)
    plan.store.prepare(experiment.name, plan.inputs)

    costs = {key: max(experiment.cost(unit), 1e-9) for key, unit in missing.items()}
    with closing(Progress(experiment.name, costs, plan.store.started(), log=log)) as progress:
        executor: Executor
        if scheduler is None:
            workers = min(workers or default_workers(experiment, units, device), len(units))
            executor = LocalWorkers(workers, device)
            place = f"{workers} worker{'s' * (workers > 1)}"
        else:
            from isotropy_icl.runs.cluster import ClusterWorkers

            memory = max(map(experiment.memory, units))
            executor = ClusterWorkers(scheduler, device, memory, progress.say)
            place = "the cluster"
        with closing(executor):
            progress.say(
                f"{experiment.name}: computing {len(units)} of {len(plan.units)} units on {place} "
                f"({executor.device}), into {plan.store.folder}"
            )
            return _Run(plan, executor, progress).complete(missing)


class _Run:
    def __init__(self, plan: Plan[Any, Any], executor: Executor, progress: Progress) -> None:
        self.plan, self.store = plan, plan.store
        self.executor, self.progress = executor, progress
        self.save_seconds = _save_seconds()
        self.locks: dict[str, BaseFileLock] = {}
        self.deaths: Counter[str] = Counter()
        self.failures: dict[str, str] = {}
        self.streaks = Streaks()
        self.n_computed = self.n_untried = 0

    def complete(self, missing: dict[str, Any]) -> int:
        # Those that failed before go last, or their failing again would stop all the rest.
        waiting = deque(sorted(missing, key=self.store.has_log))
        said_waiting = False
        try:
            while waiting or self.locks:
                self.hand_out(waiting)
                if waiting and not self.locks and not said_waiting:
                    said_waiting = True
                    self.progress.say("Waiting for units that another command is computing.")
                for job, event in self.executor.events(timeout=0.2):
                    self.handle(job.key, event)
        finally:
            for lock in self.locks.values():
                self.store.unlock(lock, finished=False)
        if self.failures:
            untried = f"{self.n_untried} more were not tried, since {MOST_ALIKE} failed alike. "
            raise IclError(
                f"{len(self.failures)} of {len(missing)} units failed, and were not recorded. "
                f"{untried if self.n_untried else ''}Finished units are kept.\n"
                f"{list_problems(list(self.failures.values()))}"
            )
        return self.n_computed

    def hand_out(self, waiting: deque[str]) -> None:
        """Fill the free workers, in order. Units that another command holds keep their place."""
        held = []
        while waiting and self.executor.has_room():
            key = waiting.popleft()
            if self.streaks.is_hopeless(self.settings(key)):
                self.n_untried += 1
                self.progress.end(key, done=False)
                continue
            if not (lock := self.store.try_lock(key)):
                held.append(key)
                continue
            self.locks[key] = lock
            if self.plan.record_path(key).exists():
                self.release(key, finished=True)
            else:
                self.submit(key)
        waiting.extendleft(reversed(held))

    def submit(self, key: str) -> None:
        plan, device = self.plan, self.executor.device
        try:
            state = self.store.read_state(key)
        except encoding.DamagedError as error:
            state = None
            self.progress.say(f"{self.store.state_path(key)} {error}, so its unit starts again.")
        if state:
            header = encoding.state_header(state)
            self.progress.say(
                f"Resuming {self.label(key)} from {header['fraction']:.0%}."
                if header["device"] == device.type
                else f"{self.label(key)} was begun on {header['device']}, so it starts again."
            )
        self.executor.submit(
            Job(
                experiment=plan.experiment,
                key=key,
                unit=plan.units[key],
                identity=plan.identities[key],
                profile=plan.profile,
                device=str(device),
                save_seconds=self.save_seconds,
                inputs=plan.inputs,
                state=state,
            )
        )

    def label(self, key: str) -> str:
        return self.plan.experiment.label(self.plan.units[key])

    def settings(self, key: str) -> dict[str, Any]:
        return self.plan.identities[key]["unit"]

    def handle(self, key: str, event: Event) -> None:
        match event:
            case Progressed(fraction):
                self.progress.advance(key, fraction)
            case Saved(fraction, state):
                self.store.write_state(key, state)
                self.deaths[key] = 0
                self.progress.advance(key, fraction)
            case Lost(reason):
                self.deaths[key] += 1
                if self.deaths[key] < _MOST_DEATHS:
                    self.progress.say(f"{self.label(key)}: {reason} Trying again.")
                    self.submit(key)
                else:
                    self.fail(key, Failure(f"{reason} That happened {_MOST_DEATHS} times."))
            case Failure():
                self.fail(key, event)
            case Finished(record, checkpoint):
                self.store.write_record(self.plan.record_path(key), record, checkpoint)
                self.n_computed += 1
                self.streaks.succeeded(self.settings(key))
                self.release(key, finished=True)

    def fail(self, key: str, failure: Failure) -> None:
        message = f"{self.label(key)}: {failure.message}"
        log = self.store.write_log(key, failure.traceback or failure.message)
        if failure.traceback:
            message += f" (traceback in {log})"
        self.failures[key] = message
        self.streaks.failed(self.settings(key), failure.message)
        if len(self.failures) <= 3:
            self.progress.say(f"Failed: {message}")
        self.release(key, finished=False)

    def release(self, key: str, *, finished: bool) -> None:
        if finished:
            self.store.drop_states(key)
        self.store.unlock(self.locks.pop(key), finished=finished)
        self.progress.end(key, done=finished)
