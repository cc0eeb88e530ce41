"""What the chapters on appendix J.1 share: their runs as tidy tables, with the seed as the unit."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array
from isotropy_icl._project import shipped_root
from isotropy_icl.errors import unknown_name
from isotropy_icl.experiments import get_experiment
from isotropy_icl.experiments.training.protocol import frame_of
from isotropy_icl.experiments.transformer.checkpoints import TrainedTransformer
from isotropy_icl.experiments.transformer.experiment import EXPERIMENT, TransformerUnit
from isotropy_icl.runs.experiment import Record
from isotropy_icl.runs.plan import Plan, Results
from isotropy_icl.runs.runner import run
from isotropy_icl.runs.store import Store
from isotropy_icl.stats import Check, Estimate

# Stands for linear attention where a model is named by its depth.
LINEAR = 0
RUN = ["n_classes", "depth", "seed"]
# Models of one seed that differ only in depth share their tasks and their first layer's start.
SEED = ["n_classes", "seed"]

_EXPERIMENTS = ("transformer", "linear", "initialisation")
_COLUMNS = {
    "curve": "step loss",
    "grid": "energy pattern stable_rank accuracy corrected_accuracy nearest_mean_accuracy",
    "heads": "pull_back layer head trace trace_ratio own_class",
    "pairs": "energy stable_rank query_count rival_count n_pairs model_gap head_gap head_error "
    "predicted_error",
}
_TEST = {
    "dim",
    "energies",
    "stable_ranks",
    "patterns",
    "minority_classes",
    "query",
    "shuffle_classes",
}


@dataclass(frozen=True, repr=False)
class Runs:
    found: dict[str, Results[Any, Any]]  # by experiment
    commands: dict[str, str]  # each computes an experiment's runs

    @classmethod
    def load(
        cls,
        profile: str,
        device: str,
        results: str | None,
        settings: Mapping[str, Any] | None,
        experiments: Sequence[str] = ("transformer", "linear"),
        **named: Any,
    ) -> Self:
        """Each experiment takes the settings that it has. One that none has is refused."""
        given = {**(settings or {}), **{k: v for k, v in named.items() if v is not None}}
        fields = {n: dict(get_experiment(n).settings("recorded")) for n in _EXPERIMENTS}
        known = {name for names in fields.values() for name in names}
        if unknown := [name for name in given if name not in known]:
            raise unknown_name("setting", unknown[0], known)
        found, commands, store = {}, {}, Store.at(results or None)
        for name in experiments:
            own = {k: v for k, v in given.items() if k in fields[name]}
            plan = Plan.of(get_experiment(name), profile, own, store)
            if profile != "recorded":
                run(plan, device, log=True)
            found[name] = plan.results()
            if name == "transformer" and profile == "recorded" and not settings:
                # Deep seeds beyond the profile's own are shown if there are any, and never missed.
                every_seed = Plan.of(EXPERIMENT, profile, own | {"max_deep_seeds": None}, store)
                found[name] = replace(found[name], records=every_seed.results().records)
            command = ["isotropy-icl", "run", name, "--profile", profile]
            for key in own:
                command += ["--set", f"{key}={json.dumps(getattr(plan.settings, key))}"]
            commands[name] = shlex.join(command + ["--results", str(results)] * bool(results))
        return cls(found, commands)

    def __repr__(self) -> str:
        return f"Runs({', '.join(map(repr, self.found.values()))})"

    @property
    def transformer(self) -> Results[Any, Any]:
        return self.found["transformer"]

    @property
    def linear(self) -> Results[Any, Any]:
        return self.found["linear"]

    @property
    def class_counts(self) -> list[int]:
        return list(dict.fromkeys(self.transformer.settings.n_classes))

    @property
    def depths(self) -> list[int]:
        return sorted(set(self.transformer.settings.depth))

    def unit(self, n_classes: int) -> TransformerUnit:
        """A run with this many classes, finished or not. All of them share its test grid."""
        units = EXPERIMENT.units(self.transformer.settings)
        return next(unit for unit in units if unit.n_classes == n_classes)

    def title(self, n_classes: int, depth: int) -> str:
        n = sum(model_of(record.unit) == (n_classes, depth) for record in self._records)
        kind = depth_name(depth) if depth else "linear"
        return f"K = {n_classes}, {kind} ({n} seed{'s' * (n != 1)})"

    def table(self, name: str) -> pd.DataFrame:
        """``curve``, ``grid``, ``heads`` or ``pairs`` of each run. Linear attention has depth 0."""
        return _table(self._records, name)

    def trace_ratios(self) -> pd.DataFrame:
        """Every head's trace ratio during training, from step 0."""
        rows = []
        for record in self._records:
            curve, labels = record.data["curve"], (*model_of(record.unit), record.unit.seed)
            steps = [0, *curve["step"]]
            ratios = [record.data["initial_trace_ratio"], *curve["trace_ratio"]]
            for (at, layer, head), ratio in np.ndenumerate([np.atleast_2d(r) for r in ratios]):
                rows.append((*labels, steps[at], layer + 1, head + 1, ratio))
        return _frame(rows, [*RUN, "step", "layer", "head", "trace_ratio"])

    def matrices(self) -> dict[tuple[int, int, int], Array]:
        """W as ``[layer, head, dim, dim]``, by number of classes, depth and seed."""
        return {
            (*model_of(record.unit), record.unit.seed): np.array(
                record.data.get("key_query") or [[record.data["weight"]]]
            )
            for record in self._records
        }

    def trained(self, n_classes: int) -> dict[str, TrainedTransformer]:
        """The transformers of seed 0 whose weights are kept, by name."""
        return {
            depth_name(record.unit.depth): TrainedTransformer(model)
            for record in self.transformer.records
            if (record.unit.n_classes, record.unit.seed) == (n_classes, 0)
            and (model := EXPERIMENT.trained_model(record))
        }

    def shipped_grid(self) -> pd.DataFrame:
        """To set beside a reader's own runs: the shipped ones that took the same test."""
        folder = (shipped_root() / "results").resolve()
        tests = [
            record.unit.model_dump(include=_TEST)
            for record in self._records
            if not record.path.resolve().is_relative_to(folder)
        ]
        shipped = self.load("recorded", "cpu", str(folder), None)._records if tests else []
        comparable = [
            record
            for record in shipped
            if record.unit.model_dump(include=_TEST) in tests
            and model_of(record.unit)[1] in (LINEAR, *self.depths)
        ]
        return _table(comparable, "grid")

    def provenance(self) -> str:
        """The seeds of each model, what they ran on, and how to compute those that are missing."""
        parts = []
        for name, found in self.found.items():
            if found.records:
                kinds = {"cpu": "a CPU", "cuda": "a GPU"}
                devices = sorted({kinds[record.provenance["device"]] for record in found.records})
                parts.append(
                    f"The runs of `{name}` took {found.settings.steps:,} steps on "
                    f"{' or '.join(devices)}: {_seeds(record.unit for record in found.records)}."
                )
            if found.missing:
                parts.append(
                    f"**Not on record for `{name}`:** {_seeds(found.missing)}. "
                    f"Compute them with ``` {' '.join(self.commands[name].splitlines())} ```."
                )
        return "\n\n".join(parts)

    @property
    def _records(self) -> list[Record[Any]]:
        return [*self.transformer.records, *self.linear.records]


def model_of(unit: Any) -> tuple[int, int]:
    return unit.n_classes, getattr(unit, "depth", LINEAR)


def depth_name(depth: int) -> str:
    return f"{depth:g} layer{'s' * (depth != 1)}" if depth else "linear attention"


def over_seeds(table: pd.DataFrame, column: str, *by: str) -> pd.DataFrame:
    """The mean of ``column`` for each value of ``by``, with the interval that seeds allow.

    The rows of one seed are averaged first, and count once.
    """
    rows = []
    for key, group in table.groupby(list(by)) if by else [((), table)] * (len(table) > 0):
        samples = group.groupby(SEED)[column].mean()
        rows.append([*key, len(samples), *Estimate.mean(samples).columns(column).values()])
    return _frame(rows, [*by, "n_seeds", *Estimate(0, 0).columns(column)])


def trend(
    compare: Callable[[Estimate, float], Check],
    table: pd.DataFrame,
    column: str,
    along: str,
    *by: str,
) -> Check:
    """Whether ``column`` rises (``at_least``) or falls (``at_most``), from changes within seeds.

    It passes if each curve of ``by`` ends clearly beyond its start. It fails if, for some number
    of classes, one clearly takes a step the wrong way.
    """
    curves = table.groupby([*SEED, *by, along])[column].mean()
    steps = curves.groupby([*SEED, *by]).diff().dropna().reset_index()
    net = steps.groupby([*SEED, *by], as_index=False)[[column]].sum()
    turns = compare(Estimate.read(over_seeds(steps, column, "n_classes", *by, along), column), 0)
    ends = compare(Estimate.read(over_seeds(net, column, *by), column), 0)
    return turns if turns.passed is False else ends


def _frame(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Numeric even with no rows, so that a page with no runs still computes."""
    return pd.DataFrame(rows, columns=list(columns), dtype=None if rows else float)


def _table(records: Iterable[Record[Any]], name: str) -> pd.DataFrame:
    columns = [*RUN, *_COLUMNS[name].split()]
    frames = [
        frame_of(record, name).assign(depth=model_of(record.unit)[1])
        for record in records
        if name in record.data
    ]
    return pd.concat(frames or [_frame([], columns)], ignore_index=True).reindex(columns=columns)


def _seeds(units: Iterable[Any]) -> str:
    by_model: dict[tuple[int, int], set[int]] = {}
    for unit in units:
        by_model.setdefault(model_of(unit), set()).add(unit.seed)
    parts = []
    for (n_classes, depth), found in sorted(by_model.items()):
        seeds = sorted(found)
        unbroken = len(seeds) == seeds[-1] - seeds[0] + 1 > 2
        which = f"{seeds[0]} to {seeds[-1]}" if unbroken else ", ".join(map(str, seeds))
        model = f"K = {n_classes}" + f" with {depth_name(depth)}" * (depth != LINEAR)
        parts.append(f"{len(seeds)} seed{'s' * (len(seeds) > 1)} ({which}) of {model}")
    return "; ".join(parts)
