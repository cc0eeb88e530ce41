"""What the two chapters on appendix J.1 share: their runs, and an account of what is on record."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from isotropy_icl._checks import Array
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.linear import LinearSettings, LinearUnit
from isotropy_icl.experiments.transformer import TransformerSettings, TransformerUnit
from isotropy_icl.experiments.transformer_protocol import frame_of
from isotropy_icl.runs.experiment import Record
from isotropy_icl.runs.plan import Results
from isotropy_icl.site.markup import listed

# Stands for linear attention where a model is named by its depth.
LINEAR = 0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def model_name(n_classes: int, depth: int) -> str:
    return f"K = {n_classes} with {plural(depth, 'layer') if depth else 'linear attention'}"


def no_runs(axes: Axes, title: str | None = None, text: str = "No run on record") -> None:
    """Keep a panel's place and title, and say that there is nothing to draw."""
    axes.set_title(title or axes.get_title())
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=1.5", "facecolor": "none", "edgecolor": "#bbbbbb"}
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes, bbox=box)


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
        return [record for record in found if _model_of(record.unit) == (n_classes, depth)]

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

    def title(self, n_classes: int, depth: int) -> str:
        n_seeds = len(self.records(n_classes, depth))
        kind = plural(depth, "layer") if depth else "linear"
        return f"K = {n_classes}, {kind} ({plural(n_seeds, 'seed')})"

    def account(self, profile: str) -> str:
        """Markdown: which runs the page shows, what they ran on, and which are missing."""
        records: list[Record[Any]] = [*self.transformer.records, *self.linear.records]
        missing = Counter(map(_model_of, [*self.transformer.missing, *self.linear.missing]))
        parts = [
            f"This page reads {plural(len(self.transformer.records), 'transformer run')} and "
            f"{plural(len(self.linear.records), 'run')} of linear attention"
        ]
        if records:
            steps = listed(sorted({f"{record.unit.steps:,}" for record in records}))
            kinds = {"cpu": "a CPU", "cuda": "a GPU"}
            devices = listed(sorted({kinds[record.provenance["device"]] for record in records}))
            origin = "recorded in advance" if profile == "recorded" else "trained"
            parts[0] += f", all of {steps} steps, {origin} on {devices}"
        if profile == "smoke":
            parts.append("They are far smaller than the paper's, and say nothing about it")
        if missing:
            gaps = [f"{plural(n, 'seed')} of {model_name(*m)}" for m, n in sorted(missing.items())]
            parts.append(f"**Planned runs that are not on record:** {listed(gaps)}")
        return ". ".join(parts) + "."


def _model_of(unit: Any) -> tuple[int, int]:
    return unit.n_classes, getattr(unit, "depth", LINEAR)
