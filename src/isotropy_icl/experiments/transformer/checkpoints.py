"""Loading a trained transformer to try on one's own tasks."""

import shlex
from pathlib import Path
from typing import Any

import torch

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.training.protocol import logits_of
from isotropy_icl.experiments.transformer.experiment import EXPERIMENT
from isotropy_icl.experiments.transformer.measures import input_weights
from isotropy_icl.models.dropout import Dropout
from isotropy_icl.models.recipe import as_tokens
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.tasks.batch import Tasks, as_tasks


class TrainedTransformer(torch.nn.Module):
    """Call it on tasks to get ``[task, class]`` logits. Made by :func:`load_transformer`.

    It is a ``torch.nn.Module``, which :func:`train` can fine-tune. Outside training mode, its
    logits are on the CPU and carry no gradient.
    """

    def __init__(self, module: Transformer) -> None:
        super().__init__()
        self.network = module
        self.eval()

    def __repr__(self) -> str:
        shape = self.network.architecture
        sizes = f"n_classes={shape.n_classes}, dim={shape.dim}, depth={shape.depth}"
        return f"TrainedTransformer({sizes})"

    @torch_defaults()
    def forward(self, tasks: Tasks) -> torch.Tensor:
        """:meta private:"""
        shape = self.network.architecture
        if (as_tasks(tasks).n_classes, tasks.query.shape[1]) != (shape.n_classes, shape.dim):
            raise InputError(
                f"The model was trained with n_classes={shape.n_classes} and dim={shape.dim}, "
                f"so it cannot read {tasks!r}."
            )
        if not self.training:
            logits = logits_of(self.network, tasks)
            if not logits.isfinite().all():
                raise InputError("The model's logits overflow float32. Scale the inputs down.")
            return logits
        weight = self.network.embed.weight
        drop = Dropout(shape.dropout, weight.device)
        drop.reseed(int(torch.randint(2**62, ())))
        return self.network(as_tokens(tasks).to(weight), drop)

    @torch_defaults()
    def key_query(self) -> torch.Tensor:
        """``[layer, head, dim, dim]``: each head's W, pulled back through the embedding."""
        return input_weights(self.network)


@torch_defaults()
@with_gradients()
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
