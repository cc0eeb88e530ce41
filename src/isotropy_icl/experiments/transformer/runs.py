"""What the two chapters on appendix J.1 share: their runs, as tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.linear.experiment import LinearSettings, LinearUnit
from isotropy_icl.experiments.training.protocol import frame_of
from isotropy_icl.experiments.transformer.experiment import TransformerSettings, TransformerUnit
from isotropy_icl.runs.experiment import Record
from isotropy_icl.runs.plan import Results

# Stands for linear attention where a model is named by its depth.
LINEAR = 0


@dataclass(frozen=True, repr=False)
class Runs:
    transformer: Results[TransformerSettings, TransformerUnit]
    linear: Results[LinearSettings, LinearUnit]

    @classmethod
    def load(
        cls,
        profile: str,
        device: str,
        results: str | None,
        others: Mapping[str, Any] | None,
        **named: Any,
    ) -> "Runs":
        """Each experiment takes the settings it has. One that neither has is refused."""
        settings = {**(others or {}), **{k: v for k, v in named.items() if v is not None}}
        linear = {k: v for k, v in settings.items() if k in LinearSettings.model_fields}
        transformer = {
            k: v
            for k, v in settings.items()
            if k in TransformerSettings.model_fields or k not in linear
        }
        return cls(
            load_results("transformer", profile, transformer, device, results),
            load_results("linear", profile, linear, device, results),
        )

    def __repr__(self) -> str:
        return f"Runs({self.transformer!r}, {self.linear!r})"

    @property
    def class_counts(self) -> list[int]:
        return list(dict.fromkeys(self.transformer.settings.n_classes))

    @property
    def depths(self) -> list[int]:
        return sorted(set(self.transformer.settings.depth))

    def unit(self, n_classes: int) -> TransformerUnit:
        """A run with this many classes, finished or not. All of them share its test grid."""
        units = [record.unit for record in self.transformer.records] + self.transformer.missing
        return next(unit for unit in units if unit.n_classes == n_classes)

    def records(self, n_classes: int, depth: int) -> list[Record[Any]]:
        found: list[Record[Any]] = [*self.transformer.records, *self.linear.records]
        return [record for record in found if model_of(record.unit) == (n_classes, depth)]

    def frame(self, table: str, n_classes: int, depth: int) -> pd.DataFrame:
        """One table of every finished run of a model. Empty, with no columns, if there is none."""
        return self.joined(frame_of(record, table) for record in self.records(n_classes, depth))

    @staticmethod
    def joined(frames: Iterable[pd.DataFrame], columns: Sequence[str] = ()) -> pd.DataFrame:
        """The frames' rows, or else an empty frame with ``columns``."""
        filled = [frame for frame in frames if len(frame)]
        if not filled:
            return pd.DataFrame(columns=list(columns), dtype=float)
        return pd.concat(filled, ignore_index=True)

    def grid(self, n_classes: int, depth: int, column: str = "accuracy", energy: int = 0) -> Array:
        """``[seed, pattern, stable rank]``, by rising stable rank, at the energy of that index."""
        unit = self.unit(n_classes)
        shape = (-1, len(unit.energies), len(unit.patterns), len(unit.stable_ranks))
        values = [record.data["grid"][column] for record in self.records(n_classes, depth)]
        return np.reshape(values, shape)[:, energy][..., np.argsort(unit.stable_ranks)]


def model_of(unit: Any) -> tuple[int, int]:
    return unit.n_classes, getattr(unit, "depth", LINEAR)
