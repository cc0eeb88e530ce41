"""The units that a profile and its overrides ask for, and which of them are on record."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import pandas as pd

from isotropy_icl._project import check_profile
from isotropy_icl._values import apply_overrides
from isotropy_icl.errors import IclError
from isotropy_icl.runs import encoding
from isotropy_icl.runs.experiment import Experiment, Record, S, U
from isotropy_icl.runs.store import Store, use_records


@dataclass(frozen=True, repr=False)
class Results(Generic[S, U]):
    """What is on record for some settings, in the experiment's order, and what is not."""

    experiment: Experiment[S, U]
    settings: S
    records: list[Record[U]]
    missing: list[U]
    store: Store

    @cached_property
    def table(self) -> pd.DataFrame:
        return use_records(self.experiment.table, self.records)

    def summary(self) -> str | None:
        return use_records(self.experiment.summary, self.records)

    def describe(self) -> str:
        """Markdown for a page: what is on record, and the command that computes the rest."""
        name, found = self.experiment.name, len(self.records)
        text = f"Runs of `{name}` on record: {found} of {found + len(self.missing)}"
        devices = sorted({record.provenance["device"] for record in self.records})
        text += f", computed on {' and '.join(devices)}." if devices else "."
        if not self.missing:
            return text
        usual, command = self.experiment.settings("recorded"), ["isotropy-icl", "run", name]
        for setting, value in self.settings.model_dump(mode="json").items():
            if getattr(self.settings, setting) != getattr(usual, setting):
                command += ["--set", f"{setting}={json.dumps(value)}"]
        if len(self.store.folders) == 1:
            command += ["--results", str(self.store.folders[0])]
        return f"{text} **Compute the rest** with ``` {shlex.join(command)} ```."

    def __repr__(self) -> str:
        return f"<{self.experiment.name}: {len(self.records)} records, {len(self.missing)} missing>"


def list_problems(problems: list[str], most: int = 10) -> str:
    more = [f"... and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join(problems[:most] + more)


@dataclass(frozen=True)
class Plan(Generic[S, U]):
    experiment: Experiment[S, U]
    profile: str
    settings: S
    inputs: Any
    units: dict[str, U]  # by key, in running order
    identities: dict[str, dict[str, Any]]
    store: Store

    @classmethod
    def of(
        cls, experiment: Experiment[S, U], profile: str, overrides: Mapping[str, Any], store: Store
    ) -> "Plan[S, U]":
        settings = apply_overrides(experiment.settings(check_profile(profile)), overrides)
        # Sorted, because the digest ignores the order of keys.
        inputs = json.loads(encoding.to_json(experiment.inputs(settings), canonical=True))
        digest = None if inputs is None else encoding.digest_json(inputs)
        units, identities = {}, {}
        for unit in experiment.units(settings):
            identity = encoding.identity(experiment.name, experiment.revision, unit, digest)
            key = encoding.key_of(identity)
            units[key], identities[key] = unit, identity
        return cls(experiment, profile, settings, inputs, units, identities, store)

    def record_path(self, key: str) -> Path:
        label = self.experiment.label(self.units[key])
        return self.store.record_path(self.experiment.name, label, key)

    def missing(self) -> dict[str, U]:
        index = self.store.index(self.experiment.name)
        return {key: unit for key, unit in self.units.items() if key not in index}

    def results(self) -> Results[S, U]:
        index = self.store.index(self.experiment.name)
        records = self._read(index[key] for key in self.units if key in index)
        missing = [unit for key, unit in self.units.items() if key not in index]
        return Results(self.experiment, self.settings, records, missing, self.store)

    def other_records(self) -> list[Record[U]]:
        """The records of this experiment in the store that were made with other settings."""
        index = self.store.index(self.experiment.name)
        return self._read(sorted(path for key, path in index.items() if key not in self.units))

    def _read(self, paths: Iterable[Path]) -> list[Record[U]]:
        records, problems = [], []
        for path in paths:
            try:
                records.append(self.store.read(self.experiment, path))
            except IclError as error:
                problems.append(str(error))
        if problems:
            raise IclError(list_problems(list(dict.fromkeys(problems))))
        return [record for record in records if record]
