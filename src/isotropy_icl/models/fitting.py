"""Training a reader's own model, on tasks of their choice."""

import copy
import math
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy
from tqdm import tqdm

from isotropy_icl._checks import flag, real_number, whole_number
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import InputError
from isotropy_icl.models.modules import in_mode, suited_to
from isotropy_icl.tasks.batch import Tasks, as_tasks, changed


@with_gradients()
def train(
    model: nn.Module,
    tasks: Tasks | Callable[[int], Tasks],
    steps: int = 1000,
    *,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.01,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Train ``model`` in place, on its own device, by AdamW on the query's cross-entropy.

    It returns the ``loss`` and ``accuracy`` of each ``step``. If the loss stops being finite,
    the model gets its old weights back and an error says so. A part that you froze, or put in
    evaluation mode, keeps its running statistics. Updates of 16-bit weights add up in float32.

    :param model: a module that takes :class:`Tasks` and returns ``[task, class]`` logits, such
        as your own or one from :func:`load_transformer`.
    :param tasks: a function that is given a fresh seed for each step and returns that step's
        tasks, or fixed tasks, from which each step draws ``batch_size``.
    :param seed: decides those seeds and draws, and the model's dropout.
    :param progress: show a progress bar with the recent loss and accuracy.

    >>> import isotropy_icl as icl
    >>> class Attention(torch.nn.Linear):
    ...     def forward(self, tasks):
    ...         return icl.linear_attention(tasks, self.weight)
    >>> tasks = icl.sample_tasks([5, 4, 3], [2, 2, 2], dim=4, query_class=None)
    >>> history = train(Attention(4, 4), tasks, steps=60, learning_rate=0.05, progress=False)
    >>> bool(history.accuracy.tail(10).mean() > 0.8)
    True
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {reprlib.repr(model)}.")
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    learning_rate = real_number("learning_rate", learning_rate, above=True)
    weight_decay = real_number("weight_decay", weight_decay)
    if max(learning_rate, weight_decay) > 1e15:  # their product would overflow float32
        raise InputError(f"{learning_rate=:g} and {weight_decay=:g} must each be at most 1e15.")
    random = np.random.default_rng(whole_number("seed", seed, 0))
    batches = _batches(tasks if callable(tasks) else as_tasks(tasks), batch_size, random)
    gpus = {weight.device.index or 0 for weight in model.parameters() if weight.is_cuda}
    history: list[tuple[float, float]] = []
    bar = tqdm(total=steps, desc="Training", unit="step", disable=not flag("progress", progress))
    with bar, torch.random.fork_rng(gpus), _in_training(model):
        on_gpus = [torch.cuda.default_generators[index] for index in gpus]
        for generator in [torch.default_generator, *on_gpus]:
            generator.manual_seed(int(random.integers(2**32)))
        if any(map(is_lazy, model.state_dict().values())):  # a first call gives them a shape
            with in_mode(model, training=False):
                model(suited_to(model, next(batches)))
        weights, start = _weights(model), copy.deepcopy(model.state_dict())
        # In 16 bits, a small step rounds to nothing. Other weights are their own sums.
        sums = [w.detach().float() if w.element_size() < 4 else w for w in weights]
        optimiser = torch.optim.AdamW(sums, learning_rate, weight_decay=weight_decay)
        for step in range(1, steps + 1):
            loss, accuracy = _loss_and_accuracy(model, suited_to(model, next(batches)))
            _update(weights, optimiser, loss)
            history.append((loss.item(), accuracy))
            # A step's loss comes before its update, so the last update needs a look of its own.
            spoilt = step == steps and not all(weight.isfinite().all() for weight in weights)
            if spoilt or not math.isfinite(history[-1][0]):
                model.load_state_dict(start)
                raise InputError(
                    f"The {'update is not finite' if spoilt else f'loss is {history[-1][0]}'} at "
                    f"step {step}, so the model is left as it was. "
                    f"Lower learning_rate, which is {learning_rate:g}, or see that the model gives "
                    "every class a finite logit."
                )
            recent = np.mean(history[-50:], axis=0)
            bar.set_postfix(loss=f"{recent[0]:.3f}", accuracy=f"{recent[1]:.3f}", refresh=False)
            bar.update()
    table = pd.DataFrame(history, range(1, steps + 1), ["loss", "accuracy"])
    return table.reset_index(names="step")


@contextmanager
def _in_training(model: nn.Module) -> Iterator[None]:
    """Training mode, but for the parts that the caller has set apart."""
    # A whole model in evaluation mode, as one is after loading, singles nothing out.
    apart = [part for part in model.modules() if model.training and not part.training]
    for part in model.modules():
        if {weight.requires_grad for weight in part.parameters()} == {False}:
            apart += [norm for norm in part.modules() if hasattr(norm, "running_mean")]
    with in_mode(model, training=True):
        for part in apart:
            part.training = False
        yield


def _weights(model: nn.Module) -> list[nn.Parameter]:
    weights = [
        p for p in model.parameters() if p.requires_grad and not (is_lazy(p) or p.is_inference())
    ]
    if not weights:
        raise InputError(
            f"The model {type(model).__name__} has no parameter to train. Each must require a "
            "gradient, and be made outside torch.inference_mode."
        )
    return weights


def _batches(
    tasks: Tasks | Callable[[int], Tasks], size: int, random: np.random.Generator
) -> Iterator[Tasks]:
    """Copies, since a model may work in place."""
    while True:
        if isinstance(tasks, Tasks):
            rows = random.choice(len(tasks), min(size, len(tasks)), replace=False)
            yield changed(tasks, itemgetter(torch.from_numpy(rows)))
        else:
            # Far above the seeds that people type, so no test set is trained on.
            yield changed(as_tasks(tasks(int(random.integers(2**31, 2**32)))), torch.clone)


def _loss_and_accuracy(model: nn.Module, tasks: Tasks) -> tuple[Tensor, float]:
    labels, shape = tasks.query_label.clone(), (len(tasks), tasks.n_classes)
    logits = model(tasks)
    if not (isinstance(logits, Tensor) and logits.shape == shape and logits.requires_grad):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise InputError(
            f"The model must return logits of shape {shape} that depend on its parameters, "
            f"but returned {found}."
        )
    labels = labels.to(logits.device)
    with torch_defaults():
        loss = F.cross_entropy(logits.float() if logits.element_size() < 4 else logits, labels)
    return loss, (logits.argmax(dim=1) == labels).float().mean().item()


@torch_defaults()
def _update(weights: list[nn.Parameter], optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    sums = optimiser.param_groups[0]["params"]
    short = [(own, wide) for own, wide in zip(weights, sums, strict=True) if own is not wide]
    for weight in weights:
        weight.grad = None  # only now, since a model's inner step may have left one
    loss.backward()
    for own, wide in short:
        wide.grad = None if own.grad is None else own.grad.float()
    optimiser.step()
    for own, wide in short:
        own.detach().copy_(wide)
    # Inside a caller's autocast, the next step would otherwise reuse the old weights.
    torch.clear_autocast_cache()
