"""The first steps of appendix J.1's transformers, each seed from two starting points."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch

from isotropy_icl.experiments.training.protocol import Point, Row
from isotropy_icl.experiments.training.settings import NOT_EMPTY
from isotropy_icl.experiments.transformer.experiment import (
    SMOKE,
    TransformerSettings,
    TransformerTraining,
    TransformerUnit,
    transformer_units,
)
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.runs.experiment import Record, Result

# As in the experiment `transformer`; with every Wᴼ negated; with every layer a copy of the first.
Start = Literal["usual", "negated", "clones"]


class InitialisationSettings(TransformerSettings):
    """The transformer's, so that a run from the usual start is the beginning of one of those."""

    starts: Annotated[tuple[Start, ...], NOT_EMPTY] | None = None  # None: see `units`
    all_deep_models: bool = True  # false: deep models only for the smallest number of classes


class InitialisationUnit(TransformerUnit):
    start: Start


class InitialisationExperiment(TransformerTraining[InitialisationSettings, InitialisationUnit]):
    """Nothing is tested. A record holds each head's trace ratio before and after training."""

    name = "initialisation"
    revision = 1
    unit_type = InitialisationUnit

    def settings(self, profile: str) -> InitialisationSettings:
        # By step 200 the shipped curves show the sign that a head ends with.
        sizes: dict[str, dict[str, Any]] = {
            "smoke": SMOKE | {"steps": 20},
            "recorded": {"steps": 200, "depth": (1, 3), "seeds": 16, "max_deep_seeds": 10},
            "paper": {"steps": 200, "seeds": 40},
        }
        return InitialisationSettings(**sizes[profile], all_deep_models=profile == "paper")

    def units(self, settings: InitialisationSettings) -> Sequence[InitialisationUnit]:
        """Unless ``starts`` is set, one layer is paired with its negation, and more with clones."""
        units = [
            InitialisationUnit.model_validate(dict(unit) | {"checkpoint": False, "start": start})
            for unit in transformer_units(settings)
            if settings.all_deep_models
            or unit.depth == 1
            or unit.n_classes == min(settings.n_classes)
            for start in settings.starts or ("usual", "negated" if unit.depth == 1 else "clones")
        ]
        return sorted(units, key=lambda unit: unit.seed)

    def label(self, unit: InitialisationUnit) -> str:
        return f"{super().label(unit)} {unit.start}"

    @torch.no_grad()
    def new_model(self, unit: InitialisationUnit) -> Transformer:
        model = super().new_model(unit)
        layers = model.encoder.layers
        for layer in layers:
            if unit.start == "negated":
                layer.self_attn.out_proj.weight.neg_()
            elif unit.start == "clones":
                layer.load_state_dict(layers[0].state_dict())
        return model

    def measure(
        self, unit: InitialisationUnit, model: Transformer, point: Point
    ) -> Mapping[str, list[Row]]:
        return {}

    def result(
        self, unit: InitialisationUnit, model: Transformer, data: dict[str, Any], precision: str
    ) -> Result:
        kept = {name: data[name] for name in ("first_losses", "initial_trace_ratio")}
        return Result({**kept, "trace_ratio": data["curve"]["trace_ratio"][-1]}, precision)

    def table(self, records: Sequence[Record[InitialisationUnit]]) -> pd.DataFrame:
        run = ["n_classes", "depth", "seed", "start", "steps"]
        rows = [
            [
                *(getattr(record.unit, name) for name in run),
                *(layer + 1, head + 1, record.data["initial_trace_ratio"][layer][head], ratio),
            ]
            for record in records
            for (layer, head), ratio in np.ndenumerate(record.data["trace_ratio"])
        ]
        columns = [*run, "layer", "head", "initial_trace_ratio", "trace_ratio"]
        return pd.DataFrame(rows, columns=columns)


EXPERIMENT = InitialisationExperiment()
