"""Appendix J.1's data, optimiser and test grid, shared by the transformer and linear attention."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from isotropy_icl._checks import as_dim, as_spectrum
from isotropy_icl.errors import InputError
from isotropy_icl.models.recipe import Recipe
from isotropy_icl.runs.experiment import Settings
from isotropy_icl.tasks.patterns import MINORITY_CLASSES, label_pattern
from isotropy_icl.tasks.spectra import spiked_spectrum, training_spectrum

NOT_EMPTY = Field(min_length=1)

# The first energy is the paper's. For K = 5 the second is that of the training tasks.
_ENERGIES = {5: (120.0, 240.0), 10: (480.0,)}
_TOP_STABLE_RANK = {5: 3.5, 10: 6.0}


class _Common(Settings):
    dim: PositiveInt = 20
    examples_per_class: PositiveInt = 10
    steps: PositiveInt = 10_000
    batch_size: PositiveInt = 128
    learning_rate: PositiveFloat = 1e-4
    weight_decay: float = Field(default=0.01, ge=0)
    distinct_batches: PositiveInt | None = None
    test_tasks: PositiveInt = 1000
    shuffle_classes: bool = True
    query: Literal["minority", "any"] = "minority"


class TrainingUnit(_Common):
    """One training run and its test grid, with nothing left to look up."""

    n_classes: int
    seed: int
    spectrum: tuple[float, ...]
    energies: tuple[float, ...]
    stable_ranks: tuple[float, ...]
    patterns: tuple[tuple[int, ...], ...]
    minority_classes: int

    def recipe(self) -> Recipe:
        return Recipe(**{name: getattr(self, name) for name in Recipe.__dataclass_fields__})


class TrainingSettings(_Common):
    """``None`` stands for the paper's value at each number of classes."""

    n_classes: Annotated[tuple[Annotated[int, Field(ge=2)], ...], NOT_EMPTY] = (5, 10)
    seeds: int = Field(default=10, ge=1, le=10_000)
    spectrum: tuple[float, ...] | None = None
    energies: Annotated[tuple[PositiveFloat, ...], NOT_EMPTY] | None = None
    stable_ranks: Annotated[tuple[float, ...], NOT_EMPTY] | None = None
    patterns: Annotated[tuple[tuple[PositiveInt, ...], ...], NOT_EMPTY] | None = None
    minority_classes: PositiveInt | None = None

    @model_validator(mode="after")
    def _fits_every_class_count(self) -> Self:
        for n_classes in self.n_classes:
            self._resolved(n_classes)
        return self

    def unit_fields(self) -> Iterator[dict[str, Any]]:
        """The fields of a ``TrainingUnit`` for each seed and number of classes."""
        common = {name: getattr(self, name) for name in _Common.model_fields}
        resolved = [self._resolved(n_classes) for n_classes in self.n_classes]
        for seed in range(self.seeds):
            for fields in resolved:
                yield {**common, **fields, "seed": seed}

    def _resolved(self, n_classes: int) -> dict[str, Any]:
        as_dim(self.dim, n_classes)
        fields = _paper_values(n_classes) if n_classes in _ENERGIES else {}
        names = ("spectrum", "energies", "stable_ranks", "patterns", "minority_classes")
        fields |= {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if absent := [name for name in names if name not in fields]:
            raise InputError(
                f"the paper has values for 5 and 10 classes only, so n_classes={n_classes} "
                f"also needs the settings {', '.join(absent)}"
            )
        as_spectrum(fields["spectrum"])
        for name, rows in [("spectrum", [fields["spectrum"]]), ("patterns", fields["patterns"])]:
            for row in rows:
                if len(row) != n_classes:
                    raise InputError(
                        f"{name} has {len(row)} entries in {list(row)}, but n_classes is "
                        f"{n_classes}; set n_classes={len(row)} or give one entry a class"
                    )
        if fields["minority_classes"] > n_classes:
            raise InputError(f"minority_classes must be at most n_classes = {n_classes}")
        for name in ("energies", "stable_ranks"):
            fields[name] = tuple(dict.fromkeys(fields[name]))
        for stable_rank in fields["stable_ranks"]:
            as_spectrum(spiked_spectrum(n_classes, stable_rank, max(fields["energies"])))
        return {**fields, "n_classes": n_classes}


def _paper_values(n_classes: int) -> dict[str, Any]:
    return {
        "spectrum": tuple(training_spectrum(n_classes).tolist()),
        "energies": _ENERGIES[n_classes],
        "stable_ranks": tuple(r / 2 for r in range(3, int(2 * _TOP_STABLE_RANK[n_classes]) + 1)),
        "patterns": tuple(tuple(label_pattern(n_classes, p)) for p in range(1, 6)),
        "minority_classes": len(MINORITY_CLASSES[n_classes]),
    }
