"""Loading a trained transformer to try on one's own tasks."""

import shlex
from pathlib import Path
from typing import Any

import torch

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.training.protocol import logits_of
from isotropy_icl.experiments.transformer.experiment import EXPERIMENT
from isotropy_icl.experiments.transformer.measures import input_weights
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.tasks.sampling import Tasks


class TrainedTransformer:
    """Call it on tasks to get ``[task, class]`` logits. Made by :func:`load_transformer`."""

    def __init__(self, module: Transformer) -> None:
        self._module = module

    def __repr__(self) -> str:
        shape = self._module.architecture
        sizes = f"n_classes={shape.n_classes}, dim={shape.dim}, depth={shape.depth}"
        return f"TrainedTransformer({sizes})"

    def __call__(self, tasks: Tasks) -> torch.Tensor:
        if not isinstance(tasks, Tasks):
            raise InputError(f"The model takes sample_tasks' Tasks, not {type(tasks).__name__}.")
        shape = self._module.architecture
        if (tasks.n_classes, tasks.query.shape[1]) != (shape.n_classes, shape.dim):
            raise InputError(
                f"The model was trained with n_classes={shape.n_classes} and dim={shape.dim}, "
                f"so it cannot read {tasks!r}."
            )
        return logits_of(self._module, tasks)

    def key_query(self) -> torch.Tensor:
        """``[layer, head, dim, dim]``: each head's W, pulled back through the embedding."""
        return input_weights(self._module)


def load_transformer(
    n_classes: int = 10,
    depth: int = 1,
    seed: int = 0,
    *,
    profile: str = "recorded",
    results: str | Path | None = None,
    device: Device = "cpu",
    **settings: Any,
) -> TrainedTransformer:
    """A transformer of appendix J.1, from the shipped results or from your own. It trains nothing.

    :param results: a results folder to read alone.
    :param settings: whatever else was changed with ``--set`` when the model was trained.
    """
    seed = whole_number("seed", seed, 0)
    chosen = {
        "n_classes": whole_number("n_classes", n_classes, 2),
        "depth": whole_number("depth", depth),
    }
    seeds = dict.fromkeys(("seeds", "max_deep_seeds", "checkpoint_seeds"), seed + 1)
    plan = Plan.of(EXPERIMENT, profile, {**settings, **chosen, **seeds}, Store.at(results))
    key = next(key for key, unit in plan.units.items() if unit.seed == seed)
    path = plan.store.index(EXPERIMENT.name).get(key)
    record = plan.store.read(EXPERIMENT, path) if path else None
    model = EXPERIMENT.trained_model(record) if record else None
    if model is None:
        changed = {**settings, **chosen, **(seeds if seed else {"seeds": 1})}
        command = ["isotropy-icl", "run", "transformer", "--profile", profile]
        for name, value in changed.items():
            command += ["--set", f"{name}={value.tolist() if hasattr(value, 'tolist') else value}"]
        command += ["--results", str(results)] if results else []
        raise InputError(
            f"There is no checkpoint for n_classes={n_classes}, depth={depth}, seed={seed} with "
            f"these settings. Train it with: {shlex.join(command)}"
        )
    return TrainedTransformer(model.to(resolve_device(device)))
