"""Train, test, resume and replay: what the transformer and linear experiments do alike."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from isotropy_icl._devices import require_memory
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import IclError
from isotropy_icl.experiments.training.settings import TrainingUnit
from isotropy_icl.models.recipe import TASKS_A_DRAW, as_tokens
from isotropy_icl.models.training import Trainer, fastest_dtype
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.runs.experiment import Comparison, Context, Experiment, Record, Result, S, State
from isotropy_icl.tasks.sampling import Tasks, sample_tasks
from isotropy_icl.tasks.spectra import spiked_spectrum

T = TypeVar("T", bound=TrainingUnit)
Row = dict[str, Any]

_CURVE_POINTS = 100
_FIRST_LOSSES = 20
_SIZES = {
    "dim",
    "examples_per_class",
    "steps",
    "batch_size",
    "test_tasks",
    "depth",
    "width",
    "feedforward",
}
_TEST_TOKENS = {"cpu": 4096, "cuda": 65_536}
# A deep transformer's fast form holds a score for every pair of tokens.
_LONG_PROMPT = 1000


class Point(NamedTuple):
    energy: float
    pattern: int  # from 1
    stable_rank: float


def grid(unit: TrainingUnit) -> list[Point]:
    patterns = range(1, len(unit.patterns) + 1)
    return [Point(*p) for p in itertools.product(unit.energies, patterns, unit.stable_ranks)]


def query_classes(unit: TrainingUnit, counts: Sequence[int]) -> list[int]:
    by_size = sorted(range(len(counts)), key=lambda k: -counts[k])
    return by_size[-unit.minority_classes :] if unit.query == "minority" else by_size


def tasks_at(unit: TrainingUnit, point: Point) -> Tasks:
    """Drawn on the CPU, so that every model and device of one seed meets the same tasks."""
    counts = unit.patterns[point.pattern - 1]
    bits = np.array([point.energy, point.stable_rank]).view(np.uint64).tolist()
    return sample_tasks(
        spiked_spectrum(unit.n_classes, point.stable_rank, point.energy),
        counts,
        unit.dim,
        unit.test_tasks,
        query_classes(unit, counts),
        unit.recipe().stream("test", *bits, *counts),
        shuffle_classes=unit.shuffle_classes,
    )


def token_blocks(model: nn.Module, tasks: Tasks) -> Iterable[Tensor]:
    device = next(model.parameters()).device
    tokens = as_tokens(tasks)
    size = max(1, _TEST_TOKENS[device.type] // tokens.shape[1])
    return (block.to(device, torch.float32) for block in tokens.split(size))


@torch.no_grad()
def logits_of(model: nn.Module, tasks: Tasks) -> Tensor:
    """``[task, class]`` on the CPU, computed in float32 with no dropout."""
    deep = isinstance(model, Transformer) and model.architecture.depth > 1
    long = tasks.labels.shape[1] > _LONG_PROMPT
    forward: Any = model.plain_forward if deep and long else model
    return torch.cat([forward(tokens) for tokens in token_blocks(model, tasks)]).cpu()


def accuracy_of(logits: Tensor, tasks: Tasks) -> float:
    return round((logits.argmax(dim=1) == tasks.query_label).sum().item() / len(tasks), 6)


def rounded(values: Tensor, digits: int = 4) -> Any:
    return values.detach().cpu().double().numpy().round(digits).tolist()


class TrainingExperiment(Experiment[S, T]):
    """A record's data holds ``first_losses``, and tables as lists by column.

    ``curve`` has the training loss and accuracy, averaged since the point before. ``grid`` has
    the test accuracy at each point.
    """

    table_settings: tuple[str, ...]
    table_measures: tuple[str, ...]

    @abstractmethod
    def new_model(self, unit: T) -> nn.Module:
        """The model before training."""

    @abstractmethod
    def trained_model(self, record: Record[T]) -> nn.Module | None:
        """The model that was tested, if the record keeps its weights."""

    @abstractmethod
    def trace_ratios(self, model: Any) -> Tensor:
        """Tr W / ‖W‖_F, which the curve follows."""

    @abstractmethod
    def round_weights(self, model: nn.Module) -> None:
        """Round to what a record can hold, so that the tested model is the one on record."""

    @abstractmethod
    def measure(self, unit: T, model: Any, point: Point) -> Mapping[str, list[Row]]:
        """The rows that one test point adds to each table."""

    @abstractmethod
    def result(self, unit: T, model: Any, data: dict[str, Any], precision: str) -> Result:
        """Add what is read from the final weights."""

    def dtype(self, unit: T, device: torch.device) -> torch.dtype:
        return torch.float32

    @abstractmethod
    def model_numbers(self, unit: T) -> float:
        """Roughly how many floats the model, its training and its record need at the peak."""

    def _bytes(self, unit: T) -> float:
        width = unit.dim + unit.n_classes
        drawn = max(TASKS_A_DRAW, unit.batch_size) * (unit.examples_per_class + 1) * unit.n_classes
        tested = unit.test_tasks * (max(map(sum, unit.patterns)) + unit.n_classes)
        return 4 * (self.model_numbers(unit) + 4 * width * (drawn + tested) + 2 * unit.steps)

    def memory(self, unit: T) -> float:
        return 9e8 + self._bytes(unit)

    @torch_defaults()
    @with_gradients()
    def compute(self, unit: T, context: Context) -> Result:
        sizes = unit.model_dump(include=_SIZES)
        request = f"Training with {', '.join(f'{name}={size}' for name, size in sizes.items())}"
        require_memory(self._bytes(unit), request, context.device)
        model = self.new_model(unit).to(context.device).eval()
        state = context.restore()
        if state:
            done = dict(state.data)
        else:
            precision = str(self.dtype(unit, context.device)).removeprefix("torch.")
            ratios = rounded(self.trace_ratios(model), 3)
            done = {"step": 0, "point": 0, "precision": precision, "tables": {}, "start": ratios}
        trainer = Trainer(model, unit.recipe(), getattr(torch, done["precision"]))
        scores = torch.zeros(unit.steps, 2, device=context.device)
        if state:
            scores.copy_(state.tensors["scores"])
            trainer.load_state(state.tensors)
        points = grid(unit)
        tables = done["tables"]

        def advance(counter: str) -> None:
            done[counter] += 1
            # In steps: testing has no backward pass, and its prompts are shorter.
            weight = unit.test_tasks / unit.batch_size / 4
            whole = unit.steps + weight * len(points)
            context.progress((done["step"] + weight * done["point"]) / whole)
            if context.save_due():
                context.save(State({**trainer.state(), "scores": scores}, done))

        window = math.ceil(unit.steps / _CURVE_POINTS)
        for index in range(done["step"], unit.steps):
            scores[index] = trainer.step(index)
            if (index + 1) % window == 0 or index + 1 == unit.steps:
                loss, accuracy = rounded(scores[index - index % window : index + 1].mean(dim=0), 5)
                _refuse_divergence(unit, index + 1, loss, scores[0, 0].item())
                ratios = rounded(self.trace_ratios(model), 3)
                row = {"step": index + 1, "loss": loss, "accuracy": accuracy, "trace_ratio": ratios}
                _append(tables, "curve", [row])
            advance("step")

        self.round_weights(model)
        for point in points[done["point"] :]:
            for name, rows in self.measure(unit, model, point).items():
                _append(tables, name, [{**point._asdict(), **row} for row in rows])
            advance("point")
        data = {
            "first_losses": rounded(scores[:_FIRST_LOSSES, 0], 6),
            "initial_trace_ratio": done["start"],
            **tables,
        }
        return self.result(unit, model, data, done["precision"])

    def table(self, records: Sequence[Record[T]]) -> pd.DataFrame:
        columns = [*self.table_settings, *Point._fields, "counts", "n_tasks", *self.table_measures]
        frames = [
            frame_of(record, "grid").assign(
                counts=[
                    " ".join(map(str, record.unit.patterns[pattern - 1]))
                    for pattern in record.data["grid"]["pattern"]
                ],
                n_tasks=record.unit.test_tasks,
                **{name: getattr(record.unit, name) for name in self.table_settings},
            )[columns]
            for record in records
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)

    @torch_defaults()
    @with_gradients()
    def verify(self, record: Record[T], context: Context) -> Iterable[Comparison]:
        return list(self.comparisons(record, context))

    def comparisons(self, record: Record[T], context: Context) -> Iterator[Comparison]:
        yield self._replay(record)
        unit, model = record.unit, self.trained_model(record)
        if model is None:
            return
        points = grid(unit)
        chosen = np.unique(np.linspace(0, len(points) - 1, 6).round().astype(int))
        model.to(context.device)
        tasks = (tasks_at(unit, points[index]) for index in chosen)
        yield Comparison(
            f"accuracy at {len(chosen)} of {len(points)} test points",
            [record.data["grid"]["accuracy"][index] for index in chosen],
            [accuracy_of(logits_of(model, batch), batch) for batch in tasks],
            # Other hardware may break a near tie the other way.
            tolerance=0.001 + 1.5 / unit.test_tasks,
        )

    def _replay(self, record: Record[T], n_steps: int = 5) -> Comparison:
        """On the CPU, in the recorded precision if the CPU has it."""
        unit, cpu = record.unit, torch.device("cpu")
        recorded = record.data["first_losses"][:n_steps]
        mixed = record.provenance["precision"] != "float32"
        dtype = fastest_dtype(cpu) if mixed else torch.float32
        trainer = Trainer(self.new_model(unit), unit.recipe(), dtype)
        losses = [trainer.step(index)[0].item() for index in range(len(recorded))]
        what = f"loss of the first {len(losses)} steps"
        if record.provenance["device"] == "cpu":
            return Comparison(what, recorded, losses, tolerance=0.005 if mixed else 0.0005)
        # A GPU drew other tasks and masks, so the two agree only within sampling error.
        tolerance = 5 / math.sqrt(unit.batch_size * len(losses))
        return Comparison(f"mean {what}", np.mean(recorded), np.mean(losses), tolerance)


def frame_of(record: Record[T], table: str) -> pd.DataFrame:
    """One of a record's tables, with the columns that tell runs apart."""
    labels = record.unit.model_dump(include={"n_classes", "depth", "seed"})
    return pd.DataFrame(record.data.get(table, {})).assign(**labels)


def _append(tables: dict[str, dict[str, list[Any]]], name: str, rows: Iterable[Row]) -> None:
    for row in rows:
        for column, value in row.items():
            tables.setdefault(name, {}).setdefault(column, []).append(value)


def _refuse_divergence(unit: TrainingUnit, step: int, loss: float, first_loss: float) -> None:
    """A spike may pass, but not a loss that is not finite or that ends far above its start."""
    ceiling = 5 * max(first_loss, math.log(unit.n_classes)) if step == unit.steps else math.inf
    if not loss < ceiling:
        raise IclError(
            f"Training diverged: the loss went from {first_loss:.3g} to {loss:.3g} by step {step}. "
            f"Lower the setting learning_rate, which is {unit.learning_rate:g}."
        )
