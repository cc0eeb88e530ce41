"""How often linear attention misclassifies the query."""

from dataclasses import dataclass, field

import numpy as np
import torch

from isotropy_icl._checks import (
    Numbers,
    as_counts,
    as_dim,
    as_query_classes,
    as_spectrum,
    as_weight,
    flag,
    real_number,
    seeded_generator,
    whole_number,
)
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.stats import binomial_interval
from isotropy_icl.theory.logits import LogitSampler

# Numbers in one block of tasks: within the cache on a CPU, enough to fill a GPU.
_BLOCK_NUMBERS = {"cpu": 2**17, "cuda": 2**24}


@dataclass(frozen=True)
class Rate:
    """A simulated frequency with its exact (Clopper–Pearson) 95% interval."""

    value: float
    """The share of tasks in which the event happened."""
    low: float
    """The interval's lower end."""
    high: float
    """The interval's upper end, positive even when the event never happened."""
    n_tasks: int
    """The number of tasks drawn."""


@dataclass(frozen=True)
class ErrorRate(Rate):
    """The K-way error as a :class:`Rate`, with a breakdown by class."""

    pairwise: tuple[Rate, ...] = field(repr=False)
    """For each class, how often it outscores the query's class: what Theorems 5 and 6 bound."""
    mistaken_for: tuple[Rate, ...] = field(repr=False)
    """For each class, how often it is the wrong answer. These sum to the K-way error."""


@torch_defaults()
def error_rate(
    spectrum: Numbers,
    counts: Numbers,
    dim: int,
    query_class: Numbers | None = 0,
    weight: Numbers | None = None,
    n_tasks: int = 100_000,
    seed: int = 0,
    *,
    noise: float = 1.0,
    normalize_counts: bool = False,
    device: Device = "cpu",
) -> ErrorRate:
    r"""The error of :math:`\arg\max_k \hat\mu_k^\top W x` on tasks from Definition 1.

    The logits are drawn from their exact law, in O(K) time a task for W = I and O(d²) for any
    other W. Memory does not grow with ``n_tasks``. Ties are broken at random.

    :param query_class: a class, a list to draw from uniformly, or ``None`` for all classes.
    :param weight: the d × d matrix W; ``None`` is the identity.
    :param noise: the standard deviation of the input noise; Definition 1 has 1.
    :param normalize_counts: divide each logit by its class's count: averages in place of sums.

    >>> error = error_rate([4, 4, 4], counts=[3, 3, 3], dim=20)
    >>> error.low < error.value < error.high < 0.05
    True
    """
    values = as_spectrum(spectrum)
    n_classes = len(values)
    sizes = as_counts(counts, n_classes)
    dim = as_dim(dim, n_classes)
    query_classes = as_query_classes(query_class, n_classes)
    matrix = None if weight is None else torch.from_numpy(as_weight(weight, dim))
    n_tasks = whole_number("n_tasks", n_tasks)
    seed = whole_number("seed", seed, 0)
    device = resolve_device(device)
    draw_logits = LogitSampler(
        torch.from_numpy(values),
        dim,
        matrix,
        real_number("noise", noise),
        seeded_generator(seed, device),
    )

    divisor = np.maximum(sizes, 1) if flag("normalize_counts", normalize_counts) else sizes.max()
    gain = torch.tensor(sizes / divisor, dtype=torch.float32, device=device)
    spread = torch.tensor(np.sqrt(sizes) / divisor, dtype=torch.float32, device=device)
    block = max(64, _BLOCK_NUMBERS[device.type] // (n_classes if matrix is None else dim))
    shares = np.full(len(query_classes), 1 / len(query_classes))
    n_queries = np.random.default_rng(seed).multinomial(n_tasks, shares).tolist()

    outscores = torch.zeros(n_classes, dtype=torch.int64, device=device)
    wins = torch.zeros_like(outscores)
    for own, n_own in zip(query_classes, n_queries, strict=True):
        order = torch.arange(n_classes, device=device).roll(-own)
        for start in range(0, n_own, block):
            logits = draw_logits(min(block, n_own - start), gain[order], spread[order])
            beats = logits > logits[0]
            outscores[order] += beats.sum(dim=1)
            wins[order] += _count_winners(logits[:, beats.any(dim=0)])

    total = _rates([int(wins.sum())], n_tasks)[0]
    return ErrorRate(
        **vars(total),
        pairwise=_rates(outscores.tolist(), n_tasks),
        mistaken_for=_rates(wins.tolist(), n_tasks),
    )


def _count_winners(logits: torch.Tensor) -> torch.Tensor:
    return torch.bincount(logits.max(dim=0).indices, minlength=len(logits))


def _rates(hits: list[int], n_tasks: int) -> tuple[Rate, ...]:
    low, high = binomial_interval(hits, n_tasks)
    ends = zip(hits, low.tolist(), high.tolist(), strict=True)
    return tuple(Rate(seen / n_tasks, lower, upper, n_tasks) for seen, lower, upper in ends)
