"""Training and scoring a reader's own models, on tasks of their choice."""

import copy
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy
from tqdm import tqdm

from isotropy_icl._checks import flag, real_number, whole_number
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import InputError
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.batch import Tasks, as_tasks, changed
from isotropy_icl.tasks.episodes import Episodes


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
    random = np.random.default_rng(whole_number("seed", seed, 0))

    def draw() -> Tasks:
        if callable(tasks):
            # Far above the seeds that people type, so no test set is trained on.
            return _suited_to(model, as_tasks(tasks(int(random.integers(2**31, 2**32)))))
        rows = random.choice(len(as_tasks(tasks)), min(batch_size, len(tasks)), replace=False)
        return _suited_to(model, changed(tasks, lambda part: part[torch.from_numpy(rows)]))

    gpus = {weight.device.index or 0 for weight in model.parameters() if weight.is_cuda}
    history: list[tuple[int, float, float]] = []
    bar = tqdm(total=steps, desc="Training", unit="step", disable=not flag("progress", progress))
    with bar, torch.random.fork_rng(gpus), _in_mode(model, training=True):
        on_gpus = [torch.cuda.default_generators[index] for index in gpus]
        for generator in [torch.default_generator, *on_gpus]:
            generator.manual_seed(int(random.integers(2**32)))
        if any(map(is_lazy, model.state_dict().values())):  # a first call gives them a shape
            with _in_mode(model, training=False):
                model(draw())
        weights = [w for w in model.parameters() if w.requires_grad and not is_lazy(w)]
        if not weights:
            raise InputError(f"The model {type(model).__name__} has no parameter to train.")
        start = copy.deepcopy(model.state_dict())
        # In 16 bits, a small step rounds to nothing, so the steps add up in a float32 copy.
        wide = {w: w.detach().float() for w in weights if w.element_size() < 4}
        sums = [wide.get(weight, weight) for weight in weights]
        optimiser = torch.optim.AdamW(sums, learning_rate, weight_decay=weight_decay)
        for step in range(1, steps + 1):
            history.append((step, *_step(model, draw(), optimiser, wide)))
            _, loss, accuracy = np.mean(history[-50:], axis=0)
            # A step's loss comes before its update, so the last update needs a look of its own.
            spoilt = step == steps and not all(weight.isfinite().all() for weight in weights)
            if spoilt or not np.isfinite(loss):
                model.load_state_dict(start)
                raise InputError(
                    f"The loss or the update is not finite at step {step}, so the model is left as "
                    f"it was. Lower learning_rate, which is {learning_rate:g}, or see that the "
                    "model gives every class a finite logit."
                )
            bar.set_postfix(loss=f"{loss:.3f}", accuracy=f"{accuracy:.3f}", refresh=False)
            bar.update()
    return pd.DataFrame(history, columns=["step", "loss", "accuracy"])


def _step(
    model: nn.Module, tasks: Tasks, optimiser: torch.optim.AdamW, wide: dict[nn.Parameter, Tensor]
) -> tuple[float, float]:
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
        model.zero_grad()  # only now, since a model's inner step may have left a gradient
        loss.backward()
        for weight, total in wide.items():
            total.grad = None if weight.grad is None else weight.grad.float()
        optimiser.step()
        for weight, total in wide.items():
            weight.detach().copy_(total)
    torch.clear_autocast_cache()  # or, in a caller's autocast, the next step reuses old weights
    return loss.item(), (logits.argmax(dim=1) == labels).float().mean().item()


def evaluate(models: Mapping[str, Callable[[Tasks], Any]], tasks: Tasks) -> pd.DataFrame:
    """A row for each ``model``: its accuracy on ``tasks``, and its difference from the first.

    A model is any callable that takes the tasks and returns ``[task, class]`` logits, or
    ``[task]`` classes. Each gets its own copy of the tasks. A ``torch.nn.Module`` is run in
    evaluation mode, on its own device, and keeps its weights even if it learns from the examples.
    Tied logits are settled by lot.

    ``low`` and ``high`` bound the ``accuracy`` (Clopper and Pearson's 95% interval).
    ``difference_low`` and ``difference_high`` bound the ``difference``, task by task (Bonett and
    Price's). Both widen for tasks that repeat a query, and for the examples that the tasks of
    :func:`diagnose` share. Otherwise the ``n_tasks`` tasks are taken to be independent.

    >>> import isotropy_icl as icl
    >>> tasks = icl.sample_tasks([9, 7, 5], counts=[8, 2, 1], dim=10, query_class=2)
    >>> table = evaluate({"linear": icl.linear_attention, "mean": icl.nearest_mean}, tasks)
    >>> table.model.tolist(), bool(table.difference_low[1] > 0)
    (['linear', 'mean'], True)
    """
    if not (isinstance(models, Mapping) and models):
        raise InputError(
            "models must map names to models, as in {'mean': nearest_mean}, "
            f"not {reprlib.repr(models)}."
        )
    truth, n = as_tasks(tasks).query_label.cpu().numpy(), len(tasks)
    right = np.array([_answers(name, model, tasks) == truth for name, model in models.items()])
    episodes = Episodes.behind(tasks)
    accuracy = share(right.T, episodes)
    low, high = accuracy.interval()
    # Only the tasks on which two models part count. One more on each side keeps the coverage.
    won = ((right & ~right[0]).sum(axis=1) + 1) / (n + 2)
    lost = ((~right & right[0]).sum(axis=1) + 1) / (n + 2)
    variance = (won + lost - (won - lost) ** 2) / (n + 2)
    if episodes is not None:
        variance += episodes.shared_variance((1.0 * right - right[0]).T)
    reach = stdtrit(accuracy.degrees_of_freedom, 0.975) * np.sqrt(variance)
    reach[0] = 0
    return pd.DataFrame(
        {
            "model": list(models),
            "accuracy": accuracy.value,
            "low": low,
            "high": high,
            "difference": accuracy.value - accuracy.value[0],
            "difference_low": np.maximum(won - lost - reach, -1),
            "difference_high": np.minimum(won - lost + reach, 1),
            "n_tasks": n,
        }
    )


def share(hits: NDArray[np.bool_], episodes: Episodes | None) -> Estimate:
    """The mean of each column of ``[task, column]``. Tasks that share rows count for fewer."""
    if episodes is None:
        return Estimate.frequency(hits.sum(axis=0), len(hits))
    value, n_queries = hits.mean(axis=0), episodes.n_queries
    inside = (value * n_queries + 1) / (n_queries + 2)  # a rate of 0 or 1 shows no variance
    spread = inside * (1 - inside)
    worth = spread / (spread / len(hits) + episodes.shared_variance(hits))
    return Estimate(value, np.sqrt(value * (1 - value) / worth), max(n_queries - 1, 1), worth)


def _answers(name: str, model: Callable[[Tasks], Any], tasks: Tasks) -> NDArray[Any]:
    if not callable(model) or isinstance(model, type):
        raise InputError(f"The model {name!r} is {reprlib.repr(model)}, which cannot score tasks.")
    if isinstance(model, nn.Module):
        output = _call_module(model, tasks)
    else:
        output = model(changed(tasks, lambda part: part.detach().clone()))
    values = np.array(np.nan)
    with suppress(TypeError, ValueError):
        values = np.array(output.tolist() if isinstance(output, Tensor) else output, float)

    shape = len(tasks), tasks.n_classes
    if values.shape == shape[:1] and np.isin(values, range(tasks.n_classes)).all():
        return values
    if values.shape != shape:
        found = f"shape {values.shape}" if values.ndim else reprlib.repr(output)
        raise InputError(
            f"The model {name!r} returned {found}, but must return logits of shape {shape}, or "
            f"a class from 0 to {tasks.n_classes - 1} for each task."
        )
    largest = values == values.max(axis=1, keepdims=True)
    undecided = np.isnan(values).any(axis=1) | ((largest & np.isinf(values)).sum(axis=1) > 1)
    if undecided.any():
        task = undecided.argmax()
        raise InputError(
            f"The model {name!r} picks no class in task {task}, where its largest logit is "
            f"{values[task].max()}. If it overflowed, scale the inputs down or widen the precision."
        )
    # The first of the largest would favour class 0, which is where the query is by default.
    lots = np.random.default_rng(0).random(shape)
    return np.where(largest, lots, -1).argmax(axis=1)


@with_gradients()
def _call_module(model: nn.Module, tasks: Tasks) -> Any:
    """Gradients take much memory, so they are on only for a model that turns out to need them."""
    with _in_mode(model, training=False):
        try:
            with _restored(model), torch.no_grad():
                return model(_suited_to(model, tasks))
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
        with _restored(model):
            return model(_suited_to(model, tasks))


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Afterwards its weights, buffers and gradients are as they were. Lazy layers stay made."""
    before = [
        (module, name, tensor, tensor.detach().to("cpu", copy=True), tensor.grad)
        for module in model.modules()
        for name, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]
        if not is_lazy(tensor)
    ]
    model.zero_grad()
    try:
        yield
    finally:
        model.zero_grad()
        for module, name, tensor, value, gradient in before:
            setattr(module, name, tensor)
            if tensor.is_sparse or not torch.equal(tensor.cpu(), value):
                tensor.data = value.to(tensor.device)
            tensor.grad = gradient


@contextmanager
def _in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """The parts that the caller has set apart, or frozen, stay in evaluation mode."""
    before = {part: part.training for part in model.modules()}
    # A whole model in evaluation mode, as one is after loading, singles nothing out.
    apart = [part for part in before if model.training and not part.training]
    for part in before:
        if {weight.requires_grad for weight in part.parameters()} == {False}:
            apart += [norm for norm in part.modules() if hasattr(norm, "running_mean")]
    model.train(training)
    for part in apart:
        part.training = False
    try:
        yield
    finally:
        for part, mode in before.items():
            part.training = mode


def _suited_to(model: nn.Module, tasks: Tasks) -> Tasks:
    """A copy of the tasks, on the model's device and in its precision, with no gradient."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), tasks.query)
    copied = changed(tasks, lambda part: part.detach().to(weight.device, copy=True))
    return changed(copied, lambda part: part.to(weight) if part.is_floating_point() else part)
