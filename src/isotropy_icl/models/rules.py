"""The plain rules: linear attention (section 2.1), and the classifiers that it is compared with."""

import math

import torch
from torch import Tensor, nn

from isotropy_icl._checks import Numbers, as_weight, finite_array, flag, real_number
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.tasks.batch import Tasks, as_tasks, within_range


def as_tokens(tasks: Tasks) -> Tensor:
    """``[task, example + 1, dim + class]``: the columns of E, with a blank label for the query."""
    inputs = torch.cat([tasks.inputs, tasks.query[:, None]], dim=1)
    n_tasks, n_tokens, _ = inputs.shape

    labels = inputs.new_zeros(n_tasks, n_tokens, tasks.n_classes)
    labels.scatter_(2, tasks.labels[..., None], 1)
    return torch.cat([inputs, labels], dim=2)


@torch_defaults()
def linear_attention(
    tasks: Tasks, weight: Numbers | None = None, *, literal: bool = False
) -> Tensor:
    r"""The paper's model: one layer of linear attention, with logits :math:`\hat\mu_k^\top W x`.

    Here :math:`x` is the query, and :math:`\hat\mu_k` is the *sum* of class k's examples, divided
    by the length of the whole prompt. So a class with more examples gets a larger say.

    :param tasks: the prompts and their queries.
    :param weight: the d × d matrix W; ``None`` is the identity.
    :param literal: multiply out the attention layer's matrices, as the paper's section 2.1 writes
        them. It gives the same logits, more slowly.
    :returns: ``[task, class]`` logits, on the tasks' device. A class with no example gets 0.

    >>> import isotropy_icl as icl
    >>> tasks = icl.Tasks([[[0, 0], [3, 0], [3, 3]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> icl.linear_attention(tasks)
    tensor([[1., 3.]])
    """
    query = as_tasks(tasks).query
    matrix = None if weight is None else _matrix_for(query, weight)
    if flag("literal", literal):
        return within_range(_masked_product(tasks, matrix))

    probe = query if matrix is None else query @ matrix.mT
    return within_range(_overlaps(tasks.signal_vectors(), probe))


def _matrix_for(query: Tensor, weight: Numbers) -> Tensor:
    """The checked W, in the query's precision. A tensor keeps its gradient."""
    checked = as_weight(weight, dim=query.shape[1])
    matrix = weight if isinstance(weight, Tensor) else torch.from_numpy(checked)
    return matrix.to(query)


def _masked_product(tasks: Tasks, matrix: Tensor | None) -> Tensor:
    """The label rows of the query's column of E + Wⱽ E M Eᵀ Wᴷᵠ E / n."""
    _, n_examples, dim = tasks.inputs.shape
    if matrix is None:
        matrix = torch.eye(dim).to(tasks.query)
    identity = torch.eye(tasks.n_classes).to(tasks.query)
    value = torch.block_diag(0 * matrix, identity)
    key_query = torch.block_diag(matrix, 0 * identity)

    # The mask M leaves the examples' columns of E.
    examples, query = as_tokens(tasks).mT.tensor_split([-1], dim=2)
    attention = examples.mT @ key_query @ query
    output = query + value @ examples @ attention / n_examples
    return output[:, dim:, 0]


class LinearAttention(nn.Module):
    """Called like the transformer, but has no dropout. It learns the d × d block W of Wᴷᵠ."""

    def __init__(self, dim: int, initial_std: float, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(dim, dim, generator=generator)
        self.weight = nn.Parameter(initial_std * noise)

    def forward(self, tokens: Tensor, drop: object = None) -> Tensor:
        dim = len(self.weight)
        inputs = tokens[:, :-1, :dim]
        labels = tokens[:, :-1, dim:]
        query = tokens[:, -1, :dim]

        signals = labels.mT @ inputs / inputs.shape[1]
        return _overlaps(signals, query @ self.weight.mT)


@torch_defaults()
def class_mean(tasks: Tasks) -> Tensor:
    """Score each class by the overlap (the dot product) of the query with the class's mean.

    This is linear attention with W = I, except that it averages a class's examples where
    attention adds them up. So a large class gets no larger say.

    :param tasks: the prompts and their queries.
    :returns: ``[task, class]`` logits, on the tasks' device. A class with no example gets minus
        infinity.

    >>> import isotropy_icl as icl
    >>> tasks = icl.Tasks([[[0, 0], [2, 0], [4, 4]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> icl.class_mean(tasks)
    tensor([[ 1., 12.]])
    """
    means = _class_means(as_tasks(tasks))
    return _among_shown_classes(_overlaps(means, tasks.query), tasks)


@torch_defaults()
def nearest_mean(tasks: Tasks) -> Tensor:
    """Score each class by minus the squared distance from the query to the class's mean.

    :param tasks: the prompts and their queries.
    :returns: ``[task, class]`` logits, on the tasks' device. A class with no example gets minus
        infinity.

    >>> import isotropy_icl as icl
    >>> tasks = icl.Tasks([[[0, 0], [2, 0], [4, 4]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> icl.nearest_mean(tasks)
    tensor([[ -4., -13.]])
    """
    means = _class_means(as_tasks(tasks))
    return _among_shown_classes(-_squared_distances(means, tasks.query), tasks)


@torch_defaults()
def gaussian_bayes(tasks: Tasks, energy: float) -> Tensor:
    r"""The most accurate rule there is, if the class centres are independent Gaussian vectors.

    It assumes noise of variance 1, a query that is equally likely to come from each class, and
    centres whose coordinates have mean 0 and variance :math:`F/(Kd)`. The :math:`S_k` examples of
    class k then leave its centre with variance :math:`v_k = 1/(Kd/F + S_k)` around
    :math:`m_k = v_k \times` (the sum of those examples). A new point of that class is Gaussian
    with mean :math:`m_k` and variance :math:`1 + v_k`, and the logit is its log density:

    .. math:: -\frac{\|x - m_k\|^2}{2(1 + v_k)} - \frac d2 \ln\big(2\pi(1 + v_k)\big).

    The centres of :func:`sample_tasks` have that variance, but are not Gaussian. There this is
    one good rule among others, and the best possible rule is at least as accurate.

    :param tasks: the prompts and their queries.
    :param energy: F, the total squared length of the K centres: the sum of the squares of the
        spectrum. The rule is told nothing else about the spectrum.
    :returns: ``[task, class]`` logits, on the tasks' device. A class with no example is scored by
        the prior alone, so it wins when the query is far from every class that was shown.

    >>> import isotropy_icl as icl
    >>> tasks = icl.Tasks([[[0, 0], [2, 0], [4, 4]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> icl.gaussian_bayes(tasks, energy=32).softmax(dim=1)
    tensor([[0.7788, 0.2212]])
    """
    _, n_examples, dim = as_tasks(tasks).inputs.shape
    prior_variance = real_number("energy", energy, above=True) / (tasks.n_classes * dim)
    counts = tasks.class_counts().to(tasks.query.dtype)
    sums = n_examples * tasks.signal_vectors()

    centre_variance = 1 / (1 / prior_variance + counts)
    centres = centre_variance[..., None] * sums
    variance = 1 + centre_variance

    misfit = _squared_distances(centres, tasks.query) / (2 * variance)
    volume = dim / 2 * torch.log(2 * math.pi * variance)
    return within_range(-misfit - volume)


@torch_defaults()
def kernel_rule(tasks: Tasks, beta: float, *, by_distance: bool = False) -> Tensor:
    r"""Answer as one softmax head with :math:`W = \beta I` would: by the attention each class gets.

    The logit of class k is :math:`\frac1\beta \ln \sum_j e^{\beta\, x_j \cdot x}`, where :math:`x`
    is the query and the sum is over the class's examples :math:`x_j`.

    :param tasks: the prompts and their queries.
    :param beta: how sharp the attention is; not 0. Near 0 the largest class wins, and for a large
        value the single best example decides. A negative value attends to the examples *least*
        like the query, and the class that gets the least attention wins.
    :param by_distance: use :math:`-\|x_j - x\|^2/2` in place of :math:`x_j \cdot x`, so that a long
        example does not look like every query.
    :returns: ``[task, class]`` logits, on the tasks' device. A class with no example gets minus
        infinity.

    >>> import isotropy_icl as icl
    >>> tasks = icl.Tasks([[[0, 0], [2, 0], [4, 4]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> icl.kernel_rule(tasks, beta=0.5)
    tensor([[ 2.6265, 12.0000]])
    """
    as_tasks(tasks)
    sharpness = _as_sharpness(beta)
    if flag("by_distance", by_distance):
        likeness = -_squared_distances(tasks.inputs, tasks.query) / 2
    else:
        likeness = _overlaps(tasks.inputs, tasks.query)

    attention = class_log_mass(sharpness * likeness, tasks.labels, tasks.n_classes)
    return _among_shown_classes(attention / sharpness, tasks)


def class_log_mass(scores: Tensor, labels: Tensor, n_classes: int) -> Tensor:
    """``[task, class]``: ln Σⱼ exp(scoreⱼ) over each class, from ``[task, example]`` scores."""
    by_class = []
    for label in range(n_classes):
        own_scores = scores.masked_fill(labels != label, -torch.inf)
        by_class.append(own_scores.logsumexp(dim=1))
    return torch.stack(by_class, dim=1)


def _as_sharpness(beta: float) -> float:
    value = finite_array("beta", beta)
    if value.ndim or value == 0:
        raise InputError(f"beta must be one number other than 0, not {value.tolist()}.")
    return float(value)


def _class_means(tasks: Tasks) -> Tensor:
    """``[task, class, dim]``. A class with no example gets the origin."""
    n_examples = tasks.labels.shape[1]
    counts = tasks.class_counts().to(tasks.query.dtype)
    scale = n_examples / counts.clamp(min=1)
    return tasks.signal_vectors() * scale[..., None]


def _overlaps(points: Tensor, query: Tensor) -> Tensor:
    """``[task, point]``, from ``[task, point, dim]`` and ``[task, dim]``."""
    return (points @ query[..., None])[..., 0]


def _squared_distances(points: Tensor, query: Tensor) -> Tensor:
    """``[task, point]``, from ``[task, point, dim]`` and ``[task, dim]``."""
    return (points - query[:, None]).square().sum(dim=2)


def _among_shown_classes(logits: Tensor, tasks: Tasks) -> Tensor:
    """A class with no example can never win, and the others' logits must not have overflowed."""
    absent = tasks.class_counts() == 0
    within_range(logits.masked_fill(absent, 0))
    return logits.masked_fill(absent, -torch.inf)
