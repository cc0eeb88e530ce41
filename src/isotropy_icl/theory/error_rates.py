"""How often linear attention misclassifies the query, from logits drawn without a Haar matrix.

Work in the basis of V's columns, and let u be the query class's row of U. The query is
y = λ⊙u + noise, and VᵀWV sends it to some r. Class k's centre scores hₖ = uₖ·(λ⊙r), where the
other rows uₖ are a uniformly random frame orthogonal to u. So the rivals' scores are a uniformly
random direction times the part of λ⊙r that u leaves over. The noise in the examples adds an
independent Gaussian of size |r| to each. Coordinates past the K-th matter only through their
length, which is why the cost for W = I does not depend on d.

Tensors are ``[coordinate, task]``, so that sums over the short axis vectorise.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from isotropy_icl import _checks
from isotropy_icl._checks import Numbers, flag, real_number, whole_number
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.stats import binomial_interval

# Numbers in one block of tasks: within the cache on a CPU, enough to fill a GPU.
_BLOCK_NUMBERS = {"cpu": 2**17, "cuda": 2**24}
_TINY = 1e-30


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
    values, sizes, dim = _checks.as_problem(spectrum, counts, dim)
    n_classes, n_tasks = len(values), whole_number("n_tasks", n_tasks)
    query_classes = _checks.as_query_classes(query_class, n_classes)
    matrix = None if weight is None else torch.from_numpy(_checks.as_weight(weight, dim))
    device, noise = resolve_device(device), real_number("noise", noise)
    generator = _checks.seeded_generator(seed, device)
    draw_logits = _LogitSampler(torch.from_numpy(values), dim, matrix, noise, generator)

    divisor = np.maximum(sizes, 1) if flag("normalize_counts", normalize_counts) else sizes.max()
    gain = torch.tensor(sizes / divisor, dtype=torch.float32, device=device)
    spread = torch.tensor(np.sqrt(sizes) / divisor, dtype=torch.float32, device=device)
    block = max(64, _BLOCK_NUMBERS[device.type] // (n_classes if matrix is None else dim))
    shares = np.full(len(query_classes), 1 / len(query_classes))
    n_queries = np.random.default_rng(int(seed)).multinomial(n_tasks, shares).tolist()

    outscores = torch.zeros(n_classes, dtype=torch.int64, device=device)
    wins = torch.zeros_like(outscores)
    for own, n_own in zip(query_classes, n_queries, strict=True):
        order = torch.arange(n_classes, device=device).roll(-own)
        for start in range(0, n_own, block):
            logits = draw_logits(min(block, n_own - start), gain[order], spread[order])
            beats = logits > logits[0]
            outscores[order] += beats.sum(dim=1)
            winners = logits[:, beats.any(dim=0)].max(dim=0).indices
            wins[order] += torch.bincount(winners, minlength=n_classes)

    total = _rates([int(wins.sum())], n_tasks)[0]
    return ErrorRate(
        **vars(total),
        pairwise=_rates(outscores.tolist(), n_tasks),
        mistaken_for=_rates(wins.tolist(), n_tasks),
    )


def _rates(hits: list[int], n_tasks: int) -> tuple[Rate, ...]:
    low, high = binomial_interval(hits, n_tasks)
    ends = zip(hits, low.tolist(), high.tolist(), strict=True)
    return tuple(Rate(seen / n_tasks, lower, upper, n_tasks) for seen, lower, upper in ends)


class _LogitSampler:
    """Draws logits up to a positive factor, with the query's class first."""

    def __init__(
        self,
        spectrum: torch.Tensor,
        dim: int,
        weight: torch.Tensor | None,
        noise: float,
        generator: torch.Generator,
    ) -> None:
        # Scaling changes no prediction, and keeps float32 far from overflow.
        scale = max(float(spectrum.max()), noise) or 1.0
        self.spectrum = (spectrum / scale).float().to(generator.device)[:, None]
        self.noise = noise / scale
        # The isotropic parts of Λ² and W give rivals nothing. They are kept apart, since the
        # rounding error of cancelling them would be multiplied by a rival's count.
        squares = (spectrum / scale) ** 2
        self.floor = float(squares.min())
        self.excess = (squares - self.floor).to(self.spectrum)[:, None]
        self.traceless = None
        if weight is not None:
            weight = weight / (float(weight.abs().max()) or 1.0)
            self.diagonal = float(weight.diagonal().mean())
            weight.diagonal().sub_(self.diagonal)
            self.traceless = weight.to(self.spectrum)
        self.n_classes, self.dim, self.generator = len(spectrum), dim, generator

    def __call__(self, n: int, gain: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        """``[class, task]``, when class k's signal vector is ``gain[k]·μₖ + spread[k]·noise``."""
        u = self._direction(self.n_classes, n)
        rest = self._normal(self.n_classes, n).mul_(self.noise)
        y = torch.addcmul(rest, self.spectrum, u)
        tail_squared = self._chi_squared(self.dim - self.n_classes, n) * self.noise**2
        length = (_dot(y, y) + tail_squared).sqrt()
        p = rest.mul_(self.spectrum).addcmul_(self.excess, u)
        shared: torch.Tensor | float = self.floor
        if self.traceless is not None:
            along, sideways, length = self._apply_weight(self.traceless, y, tail_squared, length)
            p, shared = p.mul_(along).addcmul_(self.spectrum, sideways), along * shared

        own = _dot(u, p)  # λ⊙r is p + shared·u
        leftover = p.addcmul_(u, own, value=-1)
        own += shared
        rivals = self._direction(self.n_classes - 1, n).mul_(_dot(leftover, leftover).sqrt())
        scores = torch.cat([own[None], rivals]).mul_(gain[:, None])
        # The floor breaks exact ties, as between two empty classes, uniformly at random.
        jitter = torch.outer(spread * self.noise, length).clamp_(min=_TINY)
        return scores.addcmul_(jitter, self._normal(self.n_classes, n))

    def _apply_weight(
        self, weight: torch.Tensor, y: torch.Tensor, tail_squared: torch.Tensor, size: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """r = VᵀWVy as a multiple of y, the first K coordinates of the rest, and its length."""
        n = len(size)
        e = self._direction(self.dim, n)  # where V sends y's direction
        image = weight @ e
        along = _dot(e, image)
        image.addcmul_(e, along, value=-1)
        along, across = along + self.diagonal, _dot(image, image).sqrt()

        # What W turns away from y points in a uniformly random direction orthogonal to y.
        axis = torch.cat([y, tail_squared.sqrt()[None]])[: self.dim] / size.clamp(min=_TINY)
        normal = self._normal(len(axis), n)
        normal.addcmul_(axis, _dot(axis, normal), value=-1)
        norm = (_dot(normal, normal) + self._chi_squared(self.dim - len(axis), n)).sqrt()
        sideways = normal[: self.n_classes] * (size * across / norm.clamp(min=_TINY))
        return along, sideways, size * torch.hypot(along, across)

    def _normal(self, rows: int, n: int) -> torch.Tensor:
        return self.spectrum.new_empty(rows, n).normal_(generator=self.generator)

    def _direction(self, rows: int, n: int) -> torch.Tensor:
        normal = self._normal(rows, n)
        return normal.mul_(_dot(normal, normal).clamp_(min=_TINY).rsqrt_())

    def _chi_squared(self, degrees: int, n: int) -> torch.Tensor:
        if degrees == 0:
            return self.spectrum.new_zeros(n)
        # torch.distributions takes no generator, so the device's own stands in for ours.
        device = self.spectrum.device
        gpus = [device.index] if device.type == "cuda" else []
        usual = torch.cuda.default_generators[device.index] if gpus else torch.default_generator
        with torch.random.fork_rng(gpus):
            usual.set_state(self.generator.get_state())
            shape = self.spectrum.new_full((n,), degrees / 2)
            drawn = torch.distributions.Gamma(shape, 0.5, validate_args=False).sample()
            self.generator.set_state(usual.get_state())
        return drawn


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(dim=0)
