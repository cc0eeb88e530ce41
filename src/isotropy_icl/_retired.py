"""What only notebooks copied from an earlier release still use. They reach it through `_moved`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from isotropy_icl._checks import Array
from isotropy_icl.chapter import listed, plural
from isotropy_icl.experiments.training.protocol import frame_of
from isotropy_icl.experiments.transformer import runs
from isotropy_icl.experiments.transformer.runs import model_of
from isotropy_icl.runs.experiment import Record


def model_name(n_classes: int, depth: int) -> str:
    return f"K = {n_classes} with {plural(depth, 'layer') if depth else 'linear attention'}"


def no_runs(axes: Axes, title: str | None = None, text: str = "No run on record") -> None:
    """Keep a panel's place and title, and say that there is nothing to draw."""
    axes.set_title(title or axes.get_title())
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=1.5", "facecolor": "none", "edgecolor": "#bbbbbb"}
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes, bbox=box)


class Runs(runs.Runs):
    def records(self, n_classes: int, depth: int) -> list[Record[Any]]:
        return [record for record in self._records if model_of(record.unit) == (n_classes, depth)]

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

    def account(self, profile: str) -> str:
        """Markdown: which runs the page shows, what they ran on, and which are missing."""
        records = self._records
        missing = Counter(map(model_of, [*self.transformer.missing, *self.linear.missing]))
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
