"""The units that a profile and its overrides ask for, and what is on record of them."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from isotropy_icl._project import check_profile
from isotropy_icl._values import apply_overrides
from isotropy_icl.runs.experiment import Experiment, Record, Settings
from isotropy_icl.runs.store import Store, damaged, digest, key_of, to_json


class Plan:
    def __init__(
        self, experiment: Experiment, profile: str, overrides: Mapping[str, Any], store: Store
    ) -> None:
        self.experiment, self.profile, self.store = experiment, check_profile(profile), store
        self.settings: Any = apply_overrides(experiment.PROFILES[profile], overrides)
        # Sorted, because the digest ignores the order of keys.
        self.inputs = json.loads(to_json(experiment.inputs(self.settings), sort_keys=True))
        self._inputs_digest = None if self.inputs is None else digest(self.inputs)
        units = experiment.units(self.settings, self.inputs)
        self.units: dict[str, Any] = {key_of(self.identity(unit)): unit for unit in units}

    def identity(self, unit: Settings) -> dict[str, Any]:
        """The fields of a record that say what was computed."""
        return {
            "experiment": self.experiment.name,
            "revision": self.experiment.REVISION,
            "unit": unit.model_dump(mode="json", exclude_none=True),
            "inputs": self._inputs_digest,
        }

    def path(self, key: str) -> Path:
        words = re.findall(r"[A-Za-z0-9_]+", self.experiment.label(self.units[key]))
        name = "-".join(words)[-80:].strip("-") or "unit"
        return self.store.folder / self.experiment.name / f"{name}.{key}.json"

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the profile's, as JSON values."""
        usual = self.experiment.PROFILES[self.profile].model_dump(mode="json")
        return {k: v for k, v in self.settings.model_dump(mode="json").items() if v != usual[k]}

    def command(self) -> str:
        words = ["isotropy-icl", "run", self.experiment.name, "--profile", self.profile]
        for name, value in self.changes().items():
            words += ["--set", f"{name}={to_json(value)}"]
        alone = len(self.store.folders) == 1
        return shlex.join([*words, "--results", str(self.store.folder)] if alone else words)

    def missing(self) -> dict[str, Any]:
        index = self.store.index(self.experiment.name)
        return {key: unit for key, unit in self.units.items() if key not in index}

    def results(self) -> "Results":
        index = self.store.index(self.experiment.name)
        records = self._read(index[key] for key in self.units if key in index)
        missing = [unit for key, unit in self.units.items() if key not in index]
        return Results(self, self.settings, records, missing)

    def other_records(self) -> list[Record]:
        """The records of this experiment in the store that were made with other settings."""
        index = self.store.index(self.experiment.name)
        return self._read(sorted(path for key, path in index.items() if key not in self.units))

    def _read(self, paths: Iterable[Path]) -> list[Record]:
        return [record for path in paths if (record := self.store.read(self.experiment, path))]


@dataclass(frozen=True, repr=False)
class Results:
    """What is on record for some settings, in the experiment's order, and what is not."""

    plan: Plan
    settings: Any
    records: list[Record]
    missing: list[Any]

    @cached_property
    def table(self) -> pd.DataFrame:
        return use_records(self.plan.experiment.table, self.records)

    def describe(self) -> str:
        """What is on record, and the command that computes the rest."""
        name, n_found = self.plan.experiment.name, len(self.records)
        text = f"Runs of `{name}` on record: {n_found} of {n_found + len(self.missing)}"
        devices = sorted({record.provenance["device"] for record in self.records})
        text += f", computed on {' and '.join(devices)}." if devices else "."
        return text + f" Compute the rest with ``` {self.plan.command()} ```." * bool(self.missing)

    def __repr__(self) -> str:
        name = self.plan.experiment.name
        return f"<{name}: {len(self.records)} records, {len(self.missing)} missing>"


def use_records(use: Callable[[Sequence[Record]], Any], records: Sequence[Record]) -> Any:
    """``use(records)``. A record whose data lacks what that needs is named, with no traceback."""
    try:
        return use(records)
    except (LookupError, TypeError, ValueError) as error:
        if len(records) == 1:
            raise damaged(records[0].path, f"has missing or unusable data ({error!r})") from None
        for record in records:
            use_records(use, [record])
        raise


def export_table(experiment: Experiment, records: Sequence[Record]) -> pd.DataFrame:
    """The experiment's table, and a column for each further setting that tells its runs apart."""
    table = use_records(experiment.table, records)
    extra = {k: cells for k, cells in _differing(experiment, records).items() if k not in table}
    runs = defaultdict(list)
    for record, *cells in zip(records, *extra.values(), strict=True):
        runs[tuple(cells)].append(record)
    parts = [
        part.assign(**dict(zip(extra, values, strict=True)))
        for values, alike in runs.items()
        if extra and len(part := experiment.table(alike))
    ]
    if len(parts) < 2:
        return table
    table = pd.concat(parts, ignore_index=True)
    # Only records that give no row may have differed.
    return table.drop(columns=[name for name in extra if table[name].nunique() == 1])


def _differing(experiment: Experiment, records: Sequence[Record]) -> dict[str, list[Any]]:
    """Each record's value of the settings that differ, save those that only follow the design.

    The spectrum, say, follows the number of classes. Such a setting takes only the values that it
    has by default, and the same one in all units of one label.
    """
    labels = [experiment.label(record.unit) for record in records]
    defaults = _columns(Plan(experiment, "recorded", {}, Store.at()).units.values())
    found = {}
    for name, cells in _columns(record.unit for record in records).items():
        by_label = len(set(zip(labels, cells, strict=True))) == len(set(labels))
        if len(set(cells)) > 1 and not (by_label and set(cells) <= set(defaults[name])):
            found[name] = cells
    shared = {id(record.inputs): record.inputs for record in records}
    files = {key: f"inputs/{digest(inputs)[:12]}" for key, inputs in shared.items()}
    if len(set(files.values())) > 1:
        found["inputs"] = [files[id(record.inputs)] for record in records]
    return found


def _columns(units: Iterable[Settings]) -> dict[str, list[Any]]:
    """The units' values of each setting. A list is JSON text, as ``--set`` takes it."""
    columns = defaultdict(list)
    for unit in units:
        for name, value in unit.model_dump(mode="json").items():
            cell = to_json(value, sort_keys=True) if isinstance(value, list | dict) else value
            columns[name].append("" if cell is None else cell)  # NaN would make floats of the rest
    return columns
