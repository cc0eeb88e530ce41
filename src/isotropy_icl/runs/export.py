"""Taking results out of a store: as a CSV table, or as files for another results folder."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from isotropy_icl.errors import IclError
from isotropy_icl.runs import encoding
from isotropy_icl.runs.experiment import Experiment, Record
from isotropy_icl.runs.store import Store, key_in, use_records


def export_table(experiment: Experiment[Any, Any], records: Sequence[Record[Any]]) -> pd.DataFrame:
    """The experiment's table, and a column for each further setting that tells its runs apart."""
    table = use_records(experiment.table, records)
    extra = {
        name: cells for name, cells in _differing(experiment, records).items() if name not in table
    }
    if not extra:
        return table
    runs = defaultdict(list)
    for record, *cells in zip(records, *extra.values(), strict=True):
        runs[tuple(cells)].append(record)
    parts = []
    for values, alike in runs.items():
        if len(part := experiment.table(alike)):
            parts.append(part.assign(**dict(zip(extra, values, strict=True))))
    if len(parts) < 2:
        return table
    table = pd.concat(parts, ignore_index=True)
    # Only records that give no row may have differed.
    return table.drop(columns=[name for name in extra if table[name].nunique() == 1])


def _differing(
    experiment: Experiment[Any, Any], records: Sequence[Record[Any]]
) -> dict[str, list[Any]]:
    """Each record's value of the settings that differ, save those that only follow the design.

    The spectrum, say, follows the number of classes. Such a setting takes only the values that it
    has by default, and the same one in all units of one label.
    """
    labels = [experiment.label(record.unit) for record in records]
    defaults = _settings(experiment.units(experiment.settings("recorded")))
    found = {}
    for name, cells in _settings([record.unit for record in records]).items():
        by_label = len(set(zip(labels, cells, strict=True))) == len(set(labels))
        if len(set(cells)) > 1 and not (by_label and set(cells) <= set(defaults.get(name, []))):
            found[name] = cells
    shared = {id(record.inputs): record.inputs for record in records}
    files = {key: f"inputs/{encoding.digest_json(inputs)[:12]}" for key, inputs in shared.items()}
    if len(set(files.values())) > 1:
        found["inputs"] = [files[id(record.inputs)] for record in records]
    return found


def _settings(units: Sequence[Any]) -> dict[str, list[Any]]:
    """The units' values of each setting. A list is JSON text, as ``--set`` takes it."""
    columns = defaultdict(list)
    for unit in units:
        for name, value in unit.model_dump(mode="json").items():
            if isinstance(value, list | dict):
                value = encoding.to_json(value, canonical=True)
            # Beside NaN, whole numbers would turn into floats.
            columns[name].append("" if value is None else value)
    return columns


def copy_records(experiment: str, records: Sequence[Record[Any]], target: Store) -> int:
    """Copy records with their checkpoints and inputs. Returns how many the target lacked."""
    present, n_copied = target.index(experiment), 0
    for record in records:
        key = key_in(record.path)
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
