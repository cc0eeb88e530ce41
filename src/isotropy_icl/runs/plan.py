"""The units that a profile and its overrides ask for, and what is on record of them."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import pandas as pd

from isotropy_icl._project import check_profile
from isotropy_icl._values import apply_overrides
from isotropy_icl.runs.experiment import Experiment, Json, Record, Settings, SettingsT, UnitT
from isotropy_icl.runs.formats import damaged, digest, key_of, to_json
from isotropy_icl.runs.store import Store

T = TypeVar("T")

_LONGEST_LABEL = 80  # in a file's name


class Plan(Generic[SettingsT, UnitT]):
    def __init__(
        self,
        experiment: Experiment[SettingsT, UnitT],
        profile: str,
        overrides: Mapping[str, object],
        store: Store,
    ) -> None:
        self.experiment = experiment
        self.profile = check_profile(profile)
        self.store = store
        self.settings = apply_overrides(experiment.PROFILES[profile], overrides)

        # Sorted, because the digest ignores the order of keys.
        inputs = to_json(experiment.inputs(self.settings), sort_keys=True)
        self.inputs = json.loads(inputs)
        self._inputs_digest = None if self.inputs is None else digest(self.inputs)

        units = experiment.units(self.settings, self.inputs)
        self.units = {key_of(self.identity(unit)): unit for unit in units}

    def identity(self, unit: Settings) -> dict[str, Json]:
        """The fields of a record that say what was computed."""
        return {
            "experiment": self.experiment.name,
            "revision": self.experiment.REVISION,
            "unit": unit.model_dump(mode="json", exclude_none=True),
            "inputs": self._inputs_digest,
        }

    def label(self, key: str) -> str:
        return self.experiment.label(self.units[key])

    def path(self, key: str) -> Path:
        """Where a new record goes."""
        words = re.findall(r"[A-Za-z0-9_]+", self.label(key))
        name = "-".join(words)[-_LONGEST_LABEL:].strip("-") or "unit"
        return self.store.folder / self.experiment.name / f"{name}.{key}.json"

    def changes(self) -> dict[str, Json]:
        """The settings that differ from the profile's."""
        usual = self.experiment.PROFILES[self.profile].model_dump(mode="json")
        chosen = self.settings.model_dump(mode="json")
        return {name: value for name, value in chosen.items() if value != usual[name]}

    def command(self, verb: str = "run") -> str:
        """The command line that computes this plan, or does something else with it."""
        words = ["isotropy-icl", verb, self.experiment.name, "--profile", self.profile]
        for name, value in self.changes().items():
            words += ["--set", f"{name}={to_json(value)}"]
        if len(self.store.folders) == 1:
            words += ["--results", str(self.store.folder)]
        return shlex.join(words)

    def missing(self) -> dict[str, UnitT]:
        index = self.store.index(self.experiment.name)
        return {key: unit for key, unit in self.units.items() if key not in index}

    def results(self) -> "Results[SettingsT, UnitT]":
        index = self.store.index(self.experiment.name)
        paths = [index[key] for key in self.units if key in index]
        missing = [unit for key, unit in self.units.items() if key not in index]
        return Results(self, self.settings, self._read(paths), missing)

    def other_records(self) -> list[Record[UnitT]]:
        """The records of this experiment in the store that were made with other settings."""
        index = self.store.index(self.experiment.name)
        paths = [path for key, path in index.items() if key not in self.units]
        return self._read(sorted(paths))

    def _read(self, paths: Iterable[Path]) -> list[Record[UnitT]]:
        """Records of another revision are left out."""
        records = (self.store.read(self.experiment, path) for path in paths)
        return [record for record in records if record]


@dataclass(frozen=True, repr=False)
class Results(Generic[SettingsT, UnitT]):
    """What is on record for some settings, in the experiment's order, and what is not."""

    plan: Plan[SettingsT, UnitT]
    settings: SettingsT
    records: list[Record[UnitT]]
    missing: list[UnitT]

    @cached_property
    def table(self) -> pd.DataFrame:
        return use_records(self.plan.experiment.table, self.records)

    def describe(self) -> str:
        """What is on record, and the command that computes the rest."""
        name = self.plan.experiment.name
        n_found = len(self.records)
        n_planned = n_found + len(self.missing)
        text = f"The experiment `{name}` has {n_found} of {n_planned} runs on record"

        devices = sorted({record.provenance["device"] for record in self.records})
        if devices:
            text += f", computed on {' and '.join(devices)}"
        if self.missing:
            text += f". Compute the rest with ``` {self.plan.command()} ```"
        return f"{text}."

    def __repr__(self) -> str:
        name = self.plan.experiment.name
        return f"<{name}: {len(self.records)} records, {len(self.missing)} missing>"


def use_records(use: Callable[[Sequence[Record]], T], records: Sequence[Record]) -> T:
    """``use(records)``. A record whose data lacks what that needs is named, with no traceback."""
    try:
        return use(records)
    except (LookupError, TypeError, ValueError) as error:
        if len(records) == 1:
            raise damaged(records[0].path, f"has missing or unusable data ({error!r})") from None

        for record in records:  # to find the one at fault
            use_records(use, [record])
        raise
