"""Appendix J.1: softmax transformers across stable rank, label imbalance and depth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from safetensors.torch import load_file
from torch import Tensor, nn

from isotropy_icl.errors import InputError
from isotropy_icl.experiments.training.protocol import (
    Point,
    Row,
    TrainingExperiment,
    rounded,
    tasks_at,
)
from isotropy_icl.experiments.training.settings import NOT_EMPTY, TrainingSettings, TrainingUnit
from isotropy_icl.experiments.transformer.measures import head_table, input_weights, point_rows
from isotropy_icl.models.inspection import trace_ratio
from isotropy_icl.models.training import fastest_dtype
from isotropy_icl.models.transformer import Architecture, Transformer
from isotropy_icl.runs.experiment import Comparison, Context, Record, Result, S, Settings


class _Network(Settings):
    heads: PositiveInt = 2
    width: PositiveInt = 128
    feedforward: PositiveInt = 512
    dropout: float = Field(default=0.1, ge=0, lt=1)
    norm: Literal["post", "pre"] = "post"
    mask: Literal["none", "query"] = "none"
    embedding: Literal["linear", "padding"] = "linear"
    readout: Literal["linear", "label_rows"] = "linear"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class TransformerSettings(TrainingSettings, _Network):
    depth: Annotated[tuple[PositiveInt, ...], NOT_EMPTY] = (1, 3, 5)
    max_deep_seeds: PositiveInt | None = None  # for models of more than one layer
    checkpoint_seeds: NonNegativeInt = 1  # this many seeds keep their weights

    @model_validator(mode="after")
    def _is_wide_enough(self) -> Self:
        if self.width % self.heads:
            raise InputError(f"width = {self.width} must be a multiple of heads = {self.heads}")
        rows = self.dim + max(self.n_classes)
        if self.width < rows and (self.embedding, self.readout) != ("linear", "linear"):
            raise InputError(
                f"a fixed embedding or readout needs width of at least dim + n_classes = {rows}, "
                f"not {self.width}"
            )
        return self


class TransformerUnit(TrainingUnit, _Network):
    depth: int
    checkpoint: bool

    def architecture(self) -> Architecture:
        return Architecture(**{k: getattr(self, k) for k in Architecture.__dataclass_fields__})


U = TypeVar("U", bound=TransformerUnit)

SMOKE = {
    "depth": (1, 2),
    "seeds": 2,
    "max_deep_seeds": 1,
    "width": 32,
    "feedforward": 32,
    "examples_per_class": 3,
    "dim": 10,
    "steps": 250,
    "batch_size": 64,
    "learning_rate": 6e-3,
    "precision": "float32",
    "test_tasks": 100,
    "stable_ranks": (1.5, 2.5, 3.5),
}


def transformer_units(settings: TransformerSettings) -> list[TransformerUnit]:
    network = {name: getattr(settings, name) for name in _Network.model_fields}
    deep_seeds = settings.max_deep_seeds or settings.seeds
    units = [
        TransformerUnit(
            **fields, **network, depth=depth, checkpoint=seed < settings.checkpoint_seeds
        )
        for fields in settings.unit_fields()
        for depth in settings.depth
        if (seed := fields["seed"]) < deep_seeds or depth == 1
    ]
    # The quick models first, then a seed of every deep model before the next seed of any.
    return sorted(units, key=lambda u: (u.depth > 1, u.seed, u.depth, u.n_classes))


class TransformerTraining(TrainingExperiment[S, U]):
    """What every experiment that trains this transformer does alike."""

    def label(self, unit: U) -> str:
        return f"K{unit.n_classes} depth{unit.depth} seed{unit.seed}"

    def cost(self, unit: U) -> float:
        tokens = unit.steps * unit.batch_size * unit.n_classes * unit.examples_per_class
        layer_weights = unit.width * (4 * unit.width + 2 * unit.feedforward)
        return tokens * (8e-7 + 6e-11 * layer_weights * (unit.depth - 1))

    def model_numbers(self, unit: U) -> float:
        layer_weights = unit.width * (4 * unit.width + 2 * unit.feedforward)
        weights = unit.width * (unit.dim + unit.n_classes) + unit.depth * layer_weights
        key_query = unit.depth * unit.heads * max(unit.dim + unit.n_classes, unit.width) ** 2
        scores = (unit.depth - 1) * unit.heads * (unit.n_classes * unit.examples_per_class) ** 2
        return 6 * weights + 20 * key_query + 4 * scores

    def dtype(self, unit: U, device: torch.device) -> torch.dtype:
        return fastest_dtype(device) if unit.precision == "auto" else getattr(torch, unit.precision)

    def new_model(self, unit: U) -> Transformer:
        return Transformer(unit.architecture(), unit.recipe().stream("weights"))

    def trained_model(self, record: Record[U]) -> Transformer | None:
        if record.checkpoint is None:
            return None
        model = self.new_model(record.unit)
        model.load_state_dict(load_file(record.checkpoint))
        return model.eval()

    def trace_ratios(self, model: Transformer) -> Tensor:
        return trace_ratio(input_weights(model))

    def round_weights(self, model: nn.Module) -> None:
        model.load_state_dict(_in_half(model))

    def result(self, unit: U, model: Transformer, data: dict[str, Any], precision: str) -> Result:
        return Result(data, precision, _in_half(model) if unit.checkpoint else None)


class TransformerExperiment(TransformerTraining[TransformerSettings, TransformerUnit]):
    """Its records also hold ``key_query``, ``heads`` and ``pairs``: see ``measures``."""

    name = "transformer"
    revision = 1
    unit_type = TransformerUnit
    table_settings = ("n_classes", "depth", "seed", "steps")
    table_measures = ("accuracy", "corrected_accuracy", "head_accuracy", "predicted_accuracy")

    def settings(self, profile: str) -> TransformerSettings:
        if profile == "smoke":
            return TransformerSettings.model_validate(SMOKE)
        return TransformerSettings(max_deep_seeds=3 if profile == "recorded" else None)

    def units(self, settings: TransformerSettings) -> Sequence[TransformerUnit]:
        return transformer_units(settings)

    def measure(
        self, unit: TransformerUnit, model: Transformer, point: Point
    ) -> Mapping[str, list[Row]]:
        accuracies, pairs = point_rows(model, tasks_at(unit, point))
        return {"grid": [accuracies], "pairs": pairs if point.energy == unit.energies[0] else []}

    def result(
        self, unit: TransformerUnit, model: Transformer, data: dict[str, Any], precision: str
    ) -> Result:
        recipe = unit.recipe()
        heads = head_table(model, recipe.sample(min(unit.test_tasks, 500), recipe.stream("probe")))
        data = {**data, "heads": heads, "key_query": rounded(input_weights(model), 5)}
        return super().result(unit, model, data, precision)

    def comparisons(
        self, record: Record[TransformerUnit], context: Context
    ) -> Iterator[Comparison]:
        yield from super().comparisons(record, context)
        if model := self.trained_model(record):
            recomputed = input_weights(model).numpy()
            yield Comparison("key-query matrices", record.data["key_query"], recomputed, 1e-4)


def _in_half(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.half() for name, weight in model.state_dict().items()}


EXPERIMENT = TransformerExperiment()
