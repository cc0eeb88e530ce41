"""Taking results out of a store: as a CSV table, or as files for another results folder."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from isotropy_icl.errors import IclError
from isotropy_icl.runs.experiment import Experiment, Record
from isotropy_icl.runs.store import Store


def export_table(experiment: Experiment[Any, Any], records: Sequence[Record[Any]]) -> pd.DataFrame:
    return experiment.table(records)


def copy_records(experiment: str, records: Sequence[Record[Any]], target: Store) -> int:
    """Copy records with their checkpoints and inputs. Returns how many the target lacked."""
    present, n_copied = target.index(experiment), 0
    for record in records:
        key = record.path.suffixes[-2].removeprefix(".")
        if key in present:
            continue
        target.prepare(experiment, record.inputs)
        if not (lock := target.try_lock(key)):
            raise IclError(f"A run is computing {record.path.name} in {target.folder}. Try later.")
        try:
            checkpoint = record.checkpoint.read_bytes() if record.checkpoint else None
            path = target.folder / experiment / record.path.name
            target.write_record(path, record.path.read_bytes(), checkpoint)
        except BaseException:
            target.unlock(lock, finished=False)
            raise
        target.unlock(lock, finished=True)
        n_copied += 1
    return n_copied
