"""The linear self-attention of section 2.1, as written and as it reduces."""

import torch

from isotropy_icl._checks import Numbers, as_weight, flag
from isotropy_icl._devices import require_memory
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.tasks.batch import Tasks, as_tasks, within_range


def prompt_matrix(tasks: Tasks) -> torch.Tensor:
    """``[task, dim + class, example + 1]``: the matrix E, with a blank label under the query."""
    inputs = torch.cat([tasks.inputs, tasks.query[:, None]], dim=1)
    labels = inputs.new_zeros(*inputs.shape[:2], tasks.n_classes)
    labels.scatter_(2, tasks.labels[..., None], 1)
    return torch.cat([inputs, labels], dim=2).mT


def self_attention(
    prompt: torch.Tensor, value: torch.Tensor, key_query: torch.Tensor
) -> torch.Tensor:
    """E + W^V E M Eᵀ W^KQ E / n, where the mask M hides the query's column."""
    n_examples = prompt.shape[-1] - 1
    mask = torch.eye(n_examples + 1, dtype=prompt.dtype, device=prompt.device)
    mask[-1, -1] = 0
    return prompt + value @ prompt @ mask @ prompt.mT @ key_query @ prompt / n_examples


def reduced_logits(
    signals: torch.Tensor, query: torch.Tensor, weight: torch.Tensor | None
) -> torch.Tensor:
    """``[task, class]``: μ̂ₖᵀ W x, differentiable and unchecked."""
    probe = query if weight is None else query @ weight.mT
    return (signals @ probe[..., None])[..., 0]


@torch_defaults()
def linear_attention(
    tasks: Tasks, weight: Numbers | None = None, *, literal: bool = False
) -> torch.Tensor:
    r"""``[task, class]``: the logits :math:`\hat\mu_k^\top W x` of one linear attention layer.

    :param weight: the d × d matrix W; ``None`` is the identity.
    :param literal: compute the masked product on the prompt matrix E instead. It gives the same
        logits, more slowly.
    """
    query = as_tasks(tasks).query
    matrix = None
    if weight is not None:
        checked = torch.from_numpy(as_weight(weight, query.shape[1]))
        matrix = (weight.to_dense() if isinstance(weight, torch.Tensor) else checked).to(query)
        if checked.any() and matrix.abs().max() < torch.finfo(query.dtype).tiny:
            raise InputError(f"weight is too small for {query.dtype}. Scale it up.")
    if flag("literal", literal):
        return within_range(_literal_logits(tasks, matrix))
    return within_range(reduced_logits(tasks.signal_vectors(), query, matrix))


def _literal_logits(tasks: Tasks, weight: torch.Tensor | None) -> torch.Tensor:
    n_tasks, n_examples, dim = tasks.inputs.shape
    query = tasks.query
    width = dim + tasks.n_classes
    require_memory(
        (4 * n_tasks * width * (n_examples + width) + n_examples**2) * query.element_size(),
        f"The literal product for {tasks!r}",
        query.device,
    )
    matrix = torch.eye(dim).to(query) if weight is None else weight
    unit = torch.eye(tasks.n_classes).to(query)
    value = torch.block_diag(torch.zeros_like(matrix), unit)
    key_query = torch.block_diag(matrix, torch.zeros_like(unit))
    return self_attention(prompt_matrix(tasks), value, key_query)[:, dim:, -1]
