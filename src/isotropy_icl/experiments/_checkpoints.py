"""The trained transformers of appendix J.1, for a reader to call."""

from pathlib import Path

import torch

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import InputError
from isotropy_icl.experiments import make_plan
from isotropy_icl.experiments._train_and_test import input_weights, logits_of, trained_model
from isotropy_icl.models.fast_transformer import Dropout
from isotropy_icl.models.rules import as_tokens
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.tasks.batch import Tasks, as_tasks


class TrainedTransformer(torch.nn.Module):
    """The model that :func:`load_transformer` returns.

    Call it on tasks to get ``[task, class]`` logits. It is a ``torch.nn.Module``, which
    :func:`train` can fine-tune. Outside training mode, its logits are on the CPU and carry no
    gradient.

    :param module: the network, which :func:`load_transformer` fills with its weights.

    >>> import isotropy_icl as icl
    >>> model = icl.load_transformer(n_classes=5, depth=1)
    >>> model
    TrainedTransformer(n_classes=5, dim=20, depth=1)
    >>> model(icl.sample_tasks(icl.training_spectrum(5), [3] * 5, dim=20, n_tasks=8)).shape
    torch.Size([8, 5])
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
        _, dim = as_tasks(tasks).query.shape
        if tasks.n_classes != shape.n_classes or dim != shape.dim:
            raise InputError(
                f"The model was trained with n_classes={shape.n_classes} and dim={shape.dim}, "
                f"so it cannot read {tasks!r}."
            )

        if self.training:
            return self._with_dropout(tasks)

        logits = logits_of(self.network, tasks)
        if not logits.isfinite().all():
            raise InputError("The model's logits overflow float32. Scale the inputs down.")
        return logits

    def _with_dropout(self, tasks: Tasks) -> torch.Tensor:
        weight = self.network.embed.weight
        drop = Dropout(self.network.architecture.dropout, weight.device)
        drop.reseed(int(torch.randint(2**62, ())))
        return self.network(as_tokens(tasks).to(weight), drop)

    @torch_defaults()
    def key_query(self) -> torch.Tensor:
        """Each head's W: the matrix with which it compares an example with the query.

        :returns: ``[layer, head, dim, dim]``, pulled back through the embedding to the inputs.

        >>> import isotropy_icl as icl
        >>> icl.load_transformer(n_classes=5, depth=3).key_query().shape
        torch.Size([3, 2, 20, 20])
        """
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
    **settings: object,
) -> TrainedTransformer:
    """A transformer of appendix J.1, from the shipped results or from your own. It trains nothing.

    :param n_classes: the number of classes that it was trained on. 5 and 10 are shipped.
    :param depth: its number of layers. 1, 3 and 5 are shipped.
    :param seed: which training run. Only seed 0 is shipped.
    :param profile: the profile that it was trained at.
    :param results: a results folder to read alone. By default, the shipped results and
        ``./isotropy-results`` are read.
    :param device: where it computes.
    :param settings: whatever else was changed with ``--set`` when it was trained.
    :returns: the model. If there is none, the error gives the command that trains it.

    >>> import isotropy_icl as icl
    >>> model = icl.load_transformer(n_classes=5, depth=1)
    >>> spectrum = icl.training_spectrum(5)
    >>> tasks = icl.sample_tasks(spectrum, [10] * 5, dim=20, n_tasks=4, query_class=2)
    >>> model(tasks).argmax(dim=1)
    tensor([2, 2, 2, 2])
    """
    chosen = {
        "n_classes": whole_number("n_classes", n_classes, 2),
        "depth": whole_number("depth", depth),
    }
    # The run that keeps this seed's weights, and those of all before it.
    n_seeds = whole_number("seed", seed, 0) + 1
    chosen |= dict.fromkeys(("seeds", "max_deep_seeds", "checkpoint_seeds"), n_seeds)

    plan = make_plan("transformer", profile, settings | chosen, results)
    for record in plan.results().records:
        model = trained_model(record) if record.unit.seed == seed else None
        if isinstance(model, Transformer):
            return TrainedTransformer(model.to(resolve_device(device)))

    raise InputError(
        f"There is no checkpoint for n_classes={n_classes}, depth={depth}, seed={seed} with "
        f"these settings. Train it with: {plan.command()}"
    )
