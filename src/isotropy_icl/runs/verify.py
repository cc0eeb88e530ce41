"""Checking records: the checksums of all, and a recomputation of a sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from isotropy_icl._devices import resolve_device
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Comparison, Experiment, Record, State
from isotropy_icl.runs.job import Failure, one_thread
from isotropy_icl.runs.store import Store, use_records


@dataclass
class Report:
    n_checked: int = 0
    n_recomputed: int = 0
    n_skipped: int = 0
    problems: list[str] = field(default_factory=list)


@dataclass
class PlainContext:
    """A context that reports and saves nothing."""

    device: torch.device
    inputs: Any = None

    def progress(self, fraction: float) -> None:
        pass

    def save_due(self) -> bool:
        return False

    def save(self, state: State) -> None:
        pass

    def restore(self) -> State | None:
        return None


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value, dtype=float)


def _judge(comparison: Comparison) -> tuple[bool, str]:
    recorded, recomputed = _numbers(comparison.recorded), _numbers(comparison.recomputed)
    if recorded.shape != recomputed.shape or not recorded.size:
        return False, f"{comparison.what} has shape {recorded.shape}, against {recomputed.shape}"
    gap = np.abs(recorded - recomputed).max()
    text = f"{comparison.what} differs by {gap:.3g} (allowed {comparison.tolerance:.3g})"
    return bool(gap <= comparison.tolerance), text


def _recompute(
    experiment: Experiment[Any, Any], record: Record[Any], device: torch.device
) -> list[tuple[bool, str]]:
    with one_thread():
        comparisons = experiment.verify(record, PlainContext(device, record.inputs))
        return [_judge(comparison) for comparison in comparisons]


def verify(
    experiment: Experiment[Any, Any],
    store: Store,
    report: Report,
    say: Callable[[str], None],
    device: str = "auto",
    *,
    everything: bool = False,
) -> None:
    """Check every record of the experiment in the store, whatever its settings."""
    resolved, name = resolve_device(device), experiment.name
    files = store.files(name)
    records: list[Record[Any]] = []
    for _, path in files:
        try:
            records += filter(None, [store.read(experiment, path)])
        except IclError as error:
            report.problems.append(str(error))
            say(f"FAILED   {error}")
    report.n_checked += len(files)
    sample: Sequence[Record[Any]] = records
    if records and not everything:
        sample = use_records(experiment.verify_sample, records) or records[:1]
    say(f"{name}: read {len(files)} records against their checksums, recomputing {len(sample)}")
    if files and not records:
        report.n_skipped += len(files)
        say(f"skipped  {name}: no sound record is of this version's revision.")
    for record in sample:
        label = f"{name} {experiment.label(record.unit)}"
        try:
            verdicts = _recompute(experiment, record, resolved)
        except InputError as error:
            report.n_skipped += 1
            say(f"skipped  {label}: {error}")
            continue
        except Exception as error:
            verdicts = [(False, f"recomputing it failed: {Failure.of(error).message}")]
        report.n_recomputed += bool(verdicts)
        report.n_skipped += not verdicts
        for agrees, text in verdicts:
            say(f"{'ok' if agrees else 'FAILED':8} {label}: {text}")
            if not agrees:
                report.problems.append(f"{record.path}: {text}.")
