"""Scoring any models on the same tasks."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor, nn

from isotropy_icl._torch import with_gradients
from isotropy_icl.errors import InputError
from isotropy_icl.models.modules import in_mode, restored, suited_to
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.batch import Tasks, as_tasks, changed
from isotropy_icl.tasks.episodes import Episodes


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


@with_gradients()
def _call_module(model: nn.Module, tasks: Tasks) -> Any:
    """Gradients take much memory, so they are on only for a model that turns out to need them."""
    with in_mode(model, training=False):
        try:
            with restored(model), torch.no_grad():
                return model(suited_to(model, tasks))
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
        with restored(model):
            return model(suited_to(model, tasks))


def _answers(name: str, model: Callable[[Tasks], Any], tasks: Tasks) -> NDArray[Any]:
    if not callable(model) or isinstance(model, type):
        raise InputError(f"The model {name!r} is {reprlib.repr(model)}, which cannot score tasks.")
    if isinstance(model, nn.Module):
        output = _call_module(model, tasks)
    else:
        output = model(changed(tasks, lambda part: part.detach().clone()))
    try:
        values = np.array(
            output.detach().cpu().double().numpy() if isinstance(output, Tensor) else output, float
        )
    except (TypeError, ValueError):
        values = np.array(np.nan)

    shape = len(tasks), tasks.n_classes
    if values.shape == shape[:1] and np.isin(values, range(tasks.n_classes)).all():
        return values
    if values.shape != shape:
        found = f"shape {values.shape}" if values.ndim else reprlib.repr(output)
        raise InputError(
            f"The model {name!r} returned {found}, but must return logits of shape {shape}, or "
            f"a class from 0 to {tasks.n_classes - 1} for each task."
        )
    if np.isnan(values).any():
        task = np.isnan(values).any(axis=1).argmax()
        raise InputError(f"The model {name!r} returned NaN for task {task}.")
    largest = values == values.max(axis=1, keepdims=True)
    if (lost := (largest & np.isinf(values)).sum(axis=1) > 1).any():
        raise InputError(
            f"The model {name!r} returned {values[lost.argmax()].max()} as the largest logit of "
            f"several classes in task {lost.argmax()}. If they overflowed, scale the inputs down "
            "or use a wider precision."
        )
    # The first of the largest would favour class 0, which is where the query is by default.
    lots = np.random.default_rng(0).random(shape)
    return np.where(largest, lots, -1).argmax(axis=1)
