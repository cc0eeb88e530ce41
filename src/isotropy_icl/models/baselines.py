"""Classifiers that need no training."""

import torch
from torch import Tensor

from isotropy_icl._torch import torch_defaults
from isotropy_icl.tasks.batch import Tasks, as_tasks, within_range


@torch_defaults()
def nearest_mean(tasks: Tasks) -> Tensor:
    """``[task, class]``: minus the squared distance from the query to each class's mean.

    A class with no examples gets minus infinity. The logits are on the tasks' device.

    >>> tasks = Tasks([[[0, 0], [2, 0], [4, 4]]], [[0, 0, 1]], query=[[1, 2]], query_label=[0])
    >>> nearest_mean(tasks)
    tensor([[ -4., -13.]])
    """
    counts = as_tasks(tasks).class_counts().to(tasks.query.dtype)
    means = tasks.signal_vectors() * (tasks.labels.shape[1] / counts.clamp(min=1))[..., None]
    distances = (means - tasks.query[:, None]).square().sum(dim=2)
    return -within_range(distances).masked_fill(counts == 0, torch.inf)
