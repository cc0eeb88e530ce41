"""Appendix J.1's transformer and test grid, after training on four mixes of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal, get_args

from isotropy_icl.experiments.training.protocol import Point, Row, accuracy_of, logits_of, tasks_at
from isotropy_icl.experiments.training.settings import NOT_EMPTY
from isotropy_icl.experiments.training_mix.recipe import MixedRecipe
from isotropy_icl.experiments.transformer.experiment import (
    SMOKE,
    TransformerSettings,
    TransformerTraining,
    TransformerUnit,
    transformer_units,
)
from isotropy_icl.models.baselines import nearest_mean
from isotropy_icl.models.transformer import Transformer

Mix = Literal["balanced", "counts", "spectra", "both"]


class MixSettings(TransformerSettings):
    mixes: Annotated[tuple[Mix, ...], NOT_EMPTY] = get_args(Mix)


class MixUnit(TransformerUnit):
    mix: Mix

    def recipe(self) -> MixedRecipe:
        """Random spectra span the test grid's own, which gives them their best chance to help."""
        span = min(self.stable_ranks), max(self.stable_ranks)
        return MixedRecipe(
            **asdict(super().recipe()),
            random_counts=self.mix in ("counts", "both"),
            stable_ranks=span if self.mix in ("spectra", "both") else None,
        )


class MixExperiment(TransformerTraining[MixSettings, MixUnit]):
    """A seed's test tasks are those of the same seed in ``transformer`` and ``linear``."""

    name = "training_mix"
    revision = 1
    unit_type = MixUnit
    table_settings = ("mix", "n_classes", "depth", "seed", "steps")
    table_measures = ("accuracy", "corrected_accuracy", "nearest_mean_accuracy")

    def settings(self, profile: str) -> MixSettings:
        # Three examples a class make a training prompt as long as a test prompt.
        design = {"n_classes": (10,), "depth": (1,), "examples_per_class": 3, "checkpoint_seeds": 0}
        sizes: dict[str, dict[str, Any]] = {
            "smoke": {**SMOKE, "steps": 40, "stable_ranks": (1.5, 3.0)},
            # Half of appendix J.1's steps, at twice its learning rate.
            "recorded": {"steps": 5000, "learning_rate": 2e-4},
            "paper": {},
        }
        return MixSettings.model_validate(sizes[profile] | design)

    def units(self, settings: MixSettings) -> Sequence[MixUnit]:
        return [
            MixUnit(**dict(unit), mix=mix)
            for unit in transformer_units(settings)
            for mix in dict.fromkeys(settings.mixes)
        ]

    def label(self, unit: MixUnit) -> str:
        return f"{unit.mix} {super().label(unit)}"

    def measure(self, unit: MixUnit, model: Transformer, point: Point) -> Mapping[str, list[Row]]:
        tasks = tasks_at(unit, point)
        logits = logits_of(model, tasks)
        row = {
            "accuracy": accuracy_of(logits, tasks),
            "corrected_accuracy": accuracy_of(logits - tasks.class_counts().log(), tasks),
            "nearest_mean_accuracy": accuracy_of(nearest_mean(tasks), tasks),
        }
        return {"grid": [row]}


EXPERIMENT = MixExperiment()
