"""What an experiment implements, and what it is given in return.

    settings of a profile -> units -> compute, once a unit -> records -> tidy table

A record is found again by its key: the experiment's name and ``revision``, the unit and the
shared inputs. ``compute`` is given nothing else, so that nothing else can change its numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import pandas as pd
from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    import torch

Tensors = Mapping[str, "torch.Tensor"]


class Settings(BaseModel):
    """The base of an experiment's settings, which ``--set`` changes, and of its units.

    A unit's fields make its key, except those that are ``None``. A field added to a unit later
    must therefore default to ``None``, meaning "as before", or existing records are not found.
    Validators raise ``ValueError`` or ``InputError``; the user sees the message.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )


S = TypeVar("S", bound=Settings)
U = TypeVar("U", bound=Settings)


@dataclass(frozen=True)
class Result:
    """What one unit found. A NaN or infinity anywhere in it fails the unit."""

    data: Mapping[str, Any]  # JSON values, stored as given: round them. Arrays become lists.
    precision: str  # of the arithmetic, such as "bfloat16"
    tensors: Tensors | None = None  # a checkpoint, stored beside the record as safetensors
    model_revision: str | None = None  # of a pretrained model


@dataclass(frozen=True)
class Record(Generic[U]):
    """A stored result."""

    unit: U
    data: dict[str, Any]
    provenance: dict[str, Any]  # commit, versions, device, hardware, precision, wall_seconds, ...
    path: Path
    checkpoint: Path | None  # for safetensors.torch.load_file
    inputs: Any = field(default=None, repr=False)  # see Experiment.inputs


@dataclass(frozen=True)
class State:
    """All that is needed to go on from the middle of a unit, random streams included."""

    tensors: Tensors  # saved from any device, restored on the CPU
    data: Mapping[str, Any]  # JSON values


@dataclass(frozen=True)
class Comparison:
    """Recorded numbers and their recomputation, which agree if no entry is beyond ``tolerance``."""

    what: str  # such as "loss of the first 20 steps"
    recorded: Any  # a number or an array of numbers
    recomputed: Any
    tolerance: float  # absolute; allow for other hardware and precision


class Context(Protocol):
    """A unit's link to the run. A long unit uses it so::

    state = context.restore()
    for step in range(state.data["step"] if state else 0, steps):
        ...
        context.progress((step + 1) / steps)
        if context.save_due():
            context.save(State(tensors, {"step": step + 1}))
    """

    device: "torch.device"
    inputs: Any  # see Experiment.inputs

    def progress(self, fraction: float) -> None:
        """Report the share done. Cheap enough for every step."""

    def save_due(self) -> bool:
        """Whether it is time to call ``save``. Cheap: ask at least every few seconds."""

    def save(self, state: State) -> None:
        """Keep the state, in the user's results folder, until the unit is finished.

        On a cluster this does not return: the unit goes on from ``restore``, in a new task.
        """

    def restore(self) -> State | None:
        """The last state that an interrupted attempt saved on this kind of device."""


class Experiment(ABC, Generic[S, U]):
    """Subclass this in ``experiments/NAME/experiment.py``, with an instance ``EXPERIMENT``.

    The instance is pickled to the workers, so it holds no state. A worker process computes one
    unit after another, and can keep a model in a module-level ``functools.lru_cache``.
    """

    name: str
    revision: int  # raise it only when the computation changes meaning
    unit_type: type[U]

    @abstractmethod
    def settings(self, profile: str) -> S:
        """The settings of ``recorded``, ``smoke`` or ``paper``."""

    @abstractmethod
    def units(self, settings: S) -> Sequence[U]:
        """The units, in the order in which they run. Quick, and needs no network or model."""

    @abstractmethod
    def label(self, unit: U) -> str:
        """A short name for messages and file names, such as "K5 depth1 seed0". Not in the key."""

    @abstractmethod
    def compute(self, unit: U, context: Context) -> Result:
        """Compute one unit, from random streams that the unit alone seeds.

        Raise an ``IclError`` for a failure that the user should read, such as a diverged loss.
        """

    @abstractmethod
    def table(self, records: Sequence[Record[U]]) -> pd.DataFrame:
        """The tidy table that ``export`` prints. With no records it still has its columns."""

    @abstractmethod
    def verify(self, record: Record[U], context: Context) -> Iterable[Comparison]:
        """Recompute a cheap part of a record. The store has already checked its checksums.

        An ``InputError``, as for a model that cannot be fetched, is reported as a skip.
        """

    def inputs(self, settings: S) -> Any:
        """Bulky JSON data that all units share, such as the rows of a user's word list.

        It is read where the command runs, sent to the workers as ``context.inputs`` and stored
        once. Its content is part of every key, so a unit need not name the file it came from.
        Dictionaries arrive with their keys sorted.
        """
        return None

    def check(self, settings: S, units: Sequence[U]) -> None:
        """Raise ``InputError`` now if the ``units`` that are about to be computed would fail."""

    def cost(self, unit: U) -> float:
        """Rough seconds on one CPU core. Estimates rescale it by the wall times on record."""
        return 1.0

    def memory(self, unit: U) -> float:
        """Rough peak bytes of a worker process, which the machine or a Dask worker must have."""
        return 1e9

    def verify_sample(self, records: Sequence[Record[U]]) -> Sequence[Record[U]]:
        """The records that ``verify`` recomputes by default: all with a checkpoint, and 3 more."""
        plain = [record for record in records if not record.checkpoint]
        spread = sorted({0, len(plain) // 2, len(plain) - 1}) if plain else []
        return [record for record in records if record.checkpoint] + [plain[i] for i in spread]

    def summary(self, records: Sequence[Record[U]]) -> str | None:
        """Text that ``run`` prints when every unit is done."""
        return None
