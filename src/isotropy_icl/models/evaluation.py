"""Scoring any models on the same tasks."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor, nn

from isotropy_icl.errors import InputError
from isotropy_icl.models.modules import in_mode, suited_to
from isotropy_icl.stats import binomial_interval
from isotropy_icl.tasks.batch import Tasks, as_tasks


def evaluate(models: Mapping[str, Callable[[Tasks], Any]], tasks: Tasks) -> pd.DataFrame:
    """A row for each ``model``: its accuracy on ``tasks``, and its difference from the first.

    A model is any callable that takes the tasks and returns ``[task, class]`` logits, or
    ``[task]`` classes. A ``torch.nn.Module`` is run in evaluation mode, on its own device.
    Tied logits are settled by lot.

    ``low`` and ``high`` bound the ``accuracy`` (Clopper and Pearson's 95% interval).
    ``difference_low`` and ``difference_high`` bound the ``difference``, task by task (Bonett and
    Price's). Both take the ``n_tasks`` tasks to be independent.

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
    low, high = binomial_interval(right.sum(axis=1), n)
    # Only the tasks on which two models part count. One more on each side keeps the coverage.
    won = ((right & ~right[0]).sum(axis=1) + 1) / (n + 2)
    lost = ((~right & right[0]).sum(axis=1) + 1) / (n + 2)
    reach = ndtri(0.975) * np.sqrt((won + lost - (won - lost) ** 2) / (n + 2))
    reach[0] = 0
    return pd.DataFrame(
        {
            "model": list(models),
            "accuracy": right.mean(axis=1),
            "low": low,
            "high": high,
            "difference": right.mean(axis=1) - right[0].mean(),
            "difference_low": np.maximum(won - lost - reach, -1),
            "difference_high": np.minimum(won - lost + reach, 1),
            "n_tasks": n,
        }
    )


def _answers(name: str, model: Callable[[Tasks], Any], tasks: Tasks) -> NDArray[Any]:
    if not callable(model) or isinstance(model, type):
        raise InputError(f"The model {name!r} is {reprlib.repr(model)}, which cannot score tasks.")
    if isinstance(model, nn.Module):
        with in_mode(model, training=False), torch.no_grad():
            output = model(suited_to(model, tasks))
    else:
        output = model(tasks)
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
    # The first of the largest would favour class 0, which is where the query is by default.
    lots = np.random.default_rng(0).random(shape)
    return np.where(values == values.max(axis=1, keepdims=True), lots, -1).argmax(axis=1)
