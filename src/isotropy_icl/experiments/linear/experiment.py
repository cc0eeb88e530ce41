"""Appendix J.1.2: one layer of linear attention, trained and tested like the transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from isotropy_icl.experiments.training.protocol import (
    Point,
    Row,
    TrainingExperiment,
    accuracy_of,
    logits_of,
    rounded,
    tasks_at,
)
from isotropy_icl.experiments.training.settings import TrainingSettings, TrainingUnit
from isotropy_icl.models.baselines import nearest_mean
from isotropy_icl.models.inspection import trace_ratio
from isotropy_icl.models.linear_model import LinearAttention
from isotropy_icl.runs.experiment import Record, Result

_DIGITS = 5


class LinearSettings(TrainingSettings):
    initial_std: float = Field(default=0.02, ge=0)


class LinearUnit(TrainingUnit):
    initial_std: float


class LinearExperiment(TrainingExperiment[LinearSettings, LinearUnit]):
    """Its records also hold ``weight``, the trained W."""

    name = "linear"
    revision = 1
    unit_type = LinearUnit
    table_settings = ("n_classes", "seed", "steps")
    table_measures = ("accuracy", "nearest_mean_accuracy")

    def settings(self, profile: str) -> LinearSettings:
        if profile == "smoke":
            return LinearSettings(
                seeds=2,
                dim=10,
                examples_per_class=3,
                steps=250,
                batch_size=64,
                learning_rate=6e-3,
                test_tasks=100,
                stable_ranks=(1.5, 2.5, 3.5),
            )
        return LinearSettings()

    def units(self, settings: LinearSettings) -> Sequence[LinearUnit]:
        return [
            LinearUnit(**fields, initial_std=settings.initial_std)
            for fields in settings.unit_fields()
        ]

    def label(self, unit: LinearUnit) -> str:
        return f"K{unit.n_classes} seed{unit.seed}"

    def cost(self, unit: LinearUnit) -> float:
        return 3e-7 * unit.steps * unit.batch_size * unit.n_classes * unit.examples_per_class

    def model_numbers(self, unit: LinearUnit) -> float:
        return 20 * unit.dim**2  # most of it is W as Python numbers and as JSON

    def new_model(self, unit: LinearUnit) -> LinearAttention:
        return LinearAttention(unit.dim, unit.initial_std, unit.recipe().stream("weights"))

    def trained_model(self, record: Record[LinearUnit]) -> LinearAttention:
        model = self.new_model(record.unit)
        model.load_state_dict({"weight": torch.tensor(record.data["weight"])})
        return model

    def trace_ratios(self, model: LinearAttention) -> Tensor:
        return trace_ratio(model.weight)

    def round_weights(self, model: nn.Module) -> None:
        weight = rounded(model.get_parameter("weight"), _DIGITS)
        model.load_state_dict({"weight": torch.tensor(weight)})

    def measure(self, unit: LinearUnit, model: nn.Module, point: Point) -> Mapping[str, list[Row]]:
        tasks = tasks_at(unit, point)
        row = {
            "accuracy": accuracy_of(logits_of(model, tasks), tasks),
            "nearest_mean_accuracy": accuracy_of(nearest_mean(tasks), tasks),
        }
        return {"grid": [row]}

    def result(
        self, unit: LinearUnit, model: LinearAttention, data: dict[str, Any], precision: str
    ) -> Result:
        return Result({**data, "weight": rounded(model.weight, _DIGITS)}, precision)


EXPERIMENT = LinearExperiment()
