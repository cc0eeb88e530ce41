"""Checking records: the checksums of all, and a recomputation of a sample."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from isotropy_icl._devices import resolve_device
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Comparison, Experiment, Record
from isotropy_icl.runs.plan import use_records
from isotropy_icl.runs.runner import first_ten
from isotropy_icl.runs.store import Store
from isotropy_icl.runs.worker import Failure, alone


def verify(
    experiments: Sequence[Experiment], store: Store, device: str, everything: bool, strict: bool
) -> None:
    """Check and print on every record in the store, whatever its settings. Raises at the end."""
    resolved, problems, n = resolve_device(device), [], Counter[str]()
    for experiment in experiments:
        name, files, records = experiment.name, store.files(experiment.name), list[Record]()
        for path in files:
            try:
                records += filter(None, [store.read(experiment, path)])
            except IclError as error:
                problems.append(str(error))
        choose = experiment.verify_sample or _usual_sample
        sample = (
            records if everything or not records else use_records(choose, records) or records[:1]
        )
        print(
            f"{name}: read {len(files)} records against their checksums, recomputing {len(sample)}"
        )
        n["read"] += len(files)
        if files and not records:
            n["skipped"] += len(files)
            print(f"skipped  {name}: no sound record is of this version's revision.")
        for record in sample:
            verdicts = _recompute(experiment, record, resolved)
            n["recomputed" if verdicts and verdicts[0][0] != "skipped" else "skipped"] += 1
            for verdict, text in verdicts:
                print(f"{verdict:8} {name} {experiment.label(record.unit)}: {text}", flush=True)
                problems += [f"{record.path}: {text}."] * (verdict == "FAILED")
    if problems:
        raise IclError(f"Verification failed.\n{first_ten(problems)}")
    if not n["read"]:
        raise InputError(f"No records to verify in {' or '.join(map(str, store.folders))}.")
    if n["skipped"] and strict:
        raise IclError(f"{n['skipped']} records could not be recomputed here.")
    skipped = f" {n['skipped']} could not be recomputed here." if n["skipped"] else ""
    print(f"{n['read']} records are intact. {n['recomputed']} were recomputed and agree.{skipped}")


def _usual_sample(records: Sequence[Record]) -> list[Record]:
    """All that have a checkpoint, and three more."""
    plain = [record for record in records if not record.checkpoint]
    spread = sorted({0, len(plain) // 2, len(plain) - 1}) if plain else []
    return [record for record in records if record.checkpoint] + [plain[i] for i in spread]


def _recompute(
    experiment: Experiment, record: Record, device: torch.device
) -> list[tuple[str, str]]:
    try:
        with alone():
            return [judge(comparison) for comparison in experiment.verify(record, device)]
    except InputError as error:
        return [("skipped", str(error))]
    except Exception as error:
        return [("FAILED", f"recomputing it failed: {Failure.of(error).message}")]


def judge(comparison: Comparison) -> tuple[str, str]:
    what, tolerance = comparison.what, comparison.tolerance
    recorded, recomputed = (np.asarray(numbers, dtype=float) for numbers in comparison[1:3])
    if recorded.shape != recomputed.shape or not recorded.size:
        return "FAILED", f"{what} has shape {recorded.shape}, against {recomputed.shape}"
    gap = np.abs(recorded - recomputed).max()
    text = f"{what} differs by {gap:.3g} (allowed {tolerance:.3g})"
    return "ok" if gap <= tolerance else "FAILED", text
