"""The max-margin solution W_MM of section 3.1.

The solver is the method of multipliers. Each round minimises ½‖W‖² + ‖(α + σ(1 − margins))₊‖²/2σ
by Newton's method, then takes the bracket as the new duals α and raises the penalty σ. If the
tasks are separable the duals converge. If not they diverge, and their direction proves it.
"""

from dataclasses import dataclass, field

import torch

from isotropy_icl._checks import Array, real_number, whole_number
from isotropy_icl._devices import require_memory
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import NotConvergedError, NotSeparableError
from isotropy_icl.tasks.batch import Tasks, as_tasks

# With features and W of norm 1, a margin below this cannot be told from none in float64.
_SMALLEST_MARGIN = 1e-7
# Up to this many active constraints, a Newton step may factorise their Gram matrix.
_LARGEST_GRAM = 4000
# The Gram matrix gets 1/σ on its diagonal, which must stay above its rounding error.
_LARGEST_PENALTY = 1e11


@dataclass(frozen=True, eq=False)
class MaxMarginSolution:
    """The max-margin weight matrix with its certificate of optimality, in float64."""

    weight: Array = field(repr=False)
    r"""``[dim, dim]``: :math:`W_{MM}`. Its smallest margin is 1."""
    dual: Array = field(repr=False)
    r"""``[task, class]``: :math:`\alpha \ge 0`, with
    :math:`W_{MM} = \sum \alpha_{\tau k} (\hat\mu_{\tau k^*} - \hat\mu_{\tau k}) x_\tau^\top`.
    It is 0 at the query's own class."""
    gap: float
    r"""The duality gap: :math:`\frac12\|W\|_F^2` is at most this far above its minimum."""
    n_iterations: int
    """Newton steps taken."""


@dataclass(frozen=True)
class Constraints:
    """The constraints δᵀWx, as a linear map that is never written out.

    A constraint's feature is the d × d matrix δxᵀ. Products with all of them cost two matrix
    products, and the inner product of two features is ⟨δ, δ′⟩⟨x, x′⟩.
    """

    differences: torch.Tensor
    """``[task, slot, dim]``: δ, or zeros in a slot that holds no constraint"""
    query: torch.Tensor
    """``[task, dim]``: x"""

    def margins(self, weight: torch.Tensor) -> torch.Tensor:
        """``[task, slot]``: δᵀWx."""
        return ((self.query @ weight.T)[:, None] @ self.differences.mT)[:, 0]

    def combine(self, coefficients: torch.Tensor) -> torch.Tensor:
        """``[dim, dim]``: Σ α δxᵀ, the adjoint of `margins`."""
        return (coefficients[:, None] @ self.differences)[:, 0].T @ self.query

    def subset(self, keep: torch.Tensor) -> "Constraints":
        """The constraints marked in ``keep``, packed into as few tasks and slots as possible."""
        task, slot = keep.nonzero(as_tuple=True)
        used = keep.any(dim=1)
        new_task, new_slot = (used.cumsum(0) - 1)[task], (keep.cumsum(1) - 1)[task, slot]
        packed = self.query.new_zeros(int(used.sum()), int(new_slot.max()) + 1, self.query.shape[1])
        for part in torch.arange(len(task), device=task.device).split(4096):
            packed[new_task[part], new_slot[part]] = self.differences[task[part], slot[part]]
        return Constraints(packed, self.query[used])

    def rows(self, keep: torch.Tensor) -> "Constraints":
        """The constraints marked in ``keep``, each as a task of its own."""
        task, slot = keep.nonzero(as_tuple=True)
        return Constraints(self.differences[task, slot][:, None], self.query[task])


@torch_defaults()
def max_margin(
    tasks: Tasks, *, tolerance: float = 1e-8, max_iterations: int = 1000
) -> MaxMarginSolution:
    r"""The smallest W with every margin :math:`(\hat\mu_{k^*} - \hat\mu_k)^\top W x \ge 1`.

    The work is done on the tasks' device, in memory proportional to tasks × classes × dim.

    :param tolerance: the largest relative violation of the optimality (KKT) conditions. Above
        0.5 it counts as 0.5.
    :param max_iterations: the most Newton steps to take.
    :raises NotSeparableError: when the duals prove that no W has a margin above 1e-7, with
        W and each feature scaled to norm 1.
    :raises NotConvergedError: when the steps run out first.

    >>> from isotropy_icl import sample_tasks
    >>> solution = max_margin(sample_tasks([9, 8, 7], [2, 2, 2], dim=8, n_tasks=20))
    >>> solution.weight.shape, solution.dual.shape, solution.gap < 1e-8
    ((8, 8), (20, 3), True)
    """
    # From 1 on, a W that misclassifies would pass for a solution.
    tolerance = min(real_number("tolerance", tolerance, above=True), 0.5)
    max_iterations = whole_number("max_iterations", max_iterations)
    constraints, norms = _unit_constraints(tasks)
    rival = norms > 0
    # With unit features, "margin at least 1" becomes "margin at least this".
    required = torch.where(rival, 1 / norms, 0)

    weight = norms.new_zeros(tasks.query.shape[1], tasks.query.shape[1])
    margins, anchor = torch.zeros_like(norms), torch.zeros_like(norms)
    penalty, previous_violation = 0.3, float("inf")
    for step in range(max_iterations + 1):
        pressure = anchor + penalty * (required - margins)
        dual = pressure.clamp(min=0)
        combined = constraints.combine(dual)
        if combined.norm() < _SMALLEST_MARGIN * dual.sum():
            raise NotSeparableError(
                f"No W separates these {len(tasks)} tasks, so Assumption 9 fails. Use fewer "
                "tasks, a larger dim, or a stronger and more isotropic spectrum."
            )
        ratio = (margins * norms)[rival]
        violation = float(torch.where(dual[rival] > 0, (ratio - 1).abs(), 1 - ratio).max())
        imbalance = float((weight - combined).norm() / weight.norm())
        if max(violation, imbalance) <= tolerance:
            return _solution(weight / ratio.min(), combined, dual * required, step)
        if imbalance <= min(0.3, 3 * violation):
            # A larger penalty makes each step dearer, so it grows only while progress is slow.
            if violation > previous_violation / 3:
                penalty = min(2 * penalty, _LARGEST_PENALTY)
            anchor, previous_violation = dual, violation
            pressure = anchor + penalty * (required - margins)
            combined = constraints.combine(pressure.clamp(min=0))

        direction = _newton_direction(constraints, pressure > 0, combined - weight, penalty)
        change = constraints.margins(direction)
        length = _best_length(weight, direction, pressure, change, penalty)
        weight += length * direction
        margins += length * change
    raise NotConvergedError(
        f"max_margin did not converge in max_iterations={max_iterations} steps: the optimality "
        f"conditions are off by {max(violation, imbalance):.1e}, above tolerance={tolerance:g}. "
        "Raise either one. The tasks may or may not be separable."
    )


def _unit_constraints(tasks: Tasks) -> tuple[Constraints, torch.Tensor]:
    """Constraints with features of norm 1, and ``[task, class]`` of their norms before."""
    query = as_tasks(tasks).query.detach().double()
    numbers = 2 * tasks.n_classes * query.numel() + 10 * query.shape[1] ** 2
    require_memory(8 * numbers, f"max_margin for {tasks!r}", query.device)
    signals = tasks.signal_vectors(torch.float64).detach()
    own = signals[torch.arange(len(tasks), device=query.device), tasks.query_label]
    differences = signals.neg_().add_(own[:, None])
    lengths, query_lengths = differences.norm(dim=2), query.norm(dim=1, keepdim=True)
    norms = lengths * query_lengths
    tied = (norms == 0).sum(dim=1) > 1
    if tied.any():
        raise NotSeparableError(
            f"In task {int(tied.nonzero()[0])} the query's class ties with another for every W "
            "(are both empty?), so Assumption 9 fails."
        )
    differences /= torch.where(lengths > 0, lengths, 1)[..., None]
    return Constraints(differences, query / query_lengths), norms


def _newton_direction(
    constraints: Constraints, active: torch.Tensor, descent: torch.Tensor, penalty: float
) -> torch.Tensor:
    """Solve (I + σAᵀA) direction = descent, where A holds the active constraints."""
    n_active = int(active.sum())
    if n_active == 0:
        return descent
    system = constraints.subset(active) if n_active < active.numel() / 2 else constraints
    mask = active if system is constraints else 1
    # Conjugate gradients is quick unless the system is nearly square. Once it has cost as much
    # as a factorisation would, factorise.
    can_factorise = n_active <= _LARGEST_GRAM
    step_cost = 4 * len(system.query) * descent.numel() + 30 * system.differences.numel() + 3e6
    factorising_cost = n_active**2 * (n_active / 3 + 4 * len(descent) + 200)
    n_steps = int(factorising_cost / step_cost) if can_factorise else 500

    direction, residual, search = torch.zeros_like(descent), descent.clone(), descent.clone()
    start = size = float(residual.square().sum())
    for _ in range(n_steps):
        if size <= 0.04 * start:  # a rough direction is enough: the line search mends it
            return direction
        curved = search + penalty * system.combine(system.margins(search) * mask)
        length = size / float((search * curved).sum())
        direction.add_(search, alpha=length)
        residual.sub_(curved, alpha=length)
        previous, size = size, float(residual.square().sum())
        search = torch.add(residual, search, alpha=size / previous)
    if not can_factorise:
        return direction

    rows = constraints.rows(active)
    gram = (rows.differences[:, 0] @ rows.differences[:, 0].T).mul_(rows.query @ rows.query.T)
    gram.diagonal().add_(1 / penalty)
    return descent - rows.combine(
        torch.cholesky_solve(rows.margins(descent), torch.linalg.cholesky(gram))
    )


def _best_length(
    weight: torch.Tensor,
    direction: torch.Tensor,
    pressure: torch.Tensor,
    change: torch.Tensor,
    penalty: float,
) -> float:
    """Minimise along the direction. The slope is piecewise linear and rising: find its root."""
    offset, curvature = float((weight * direction).sum()), float(direction.square().sum())
    if curvature == 0:
        return 0.0
    length, low, high = 1.0, 0.0, float("inf")
    for _ in range(60):
        dual = (pressure - length * penalty * change).clamp_(min=0)
        slope = offset + length * curvature - float((dual * change).sum())
        correction = slope / (curvature + penalty * float((change.square() * (dual > 0)).sum()))
        if abs(correction) <= 1e-3 * length:
            break
        low, high = (low, length) if slope > 0 else (length, high)
        length = length - correction if low < length - correction < high else (low + high) / 2
    return length


def _solution(
    weight: torch.Tensor, combined: torch.Tensor, dual: torch.Tensor, n_iterations: int
) -> MaxMarginSolution:
    gap = float(weight.square().sum() / 2 - (dual.sum() - combined.square().sum() / 2))
    return MaxMarginSolution(weight.cpu().numpy(), dual.cpu().numpy(), max(gap, 0.0), n_iterations)
