"""A batch of in-context classification tasks, drawn by us or made from the reader's arrays."""

import copy
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from isotropy_icl._checks import Numbers, real_array, refuse_entries, whole_number
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError

# Work is done in blocks of about this many numbers, so temporaries stay small.
BLOCK_NUMBERS = 2**22


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Tasks:
    """A batch of prompts, each with one query. ``len(tasks)`` is the number of tasks.

    Make one with :func:`sample_tasks`, or from lists, arrays or tensors. Classes count from 0.
    Their number is read from ``centers``, ``n_classes`` or, failing both, the largest label.

    >>> Tasks(inputs=[[[1, 0], [0, 1]]], labels=[[0, 1]], query=[[0.9, 0.2]], query_label=[0])
    Tasks(n_tasks=1, n_examples=2, n_classes=2, dim=2)
    """

    inputs: Tensor
    """``[task, example, dim]``"""
    labels: Tensor
    """``[task, example]`` of class indices"""
    query: Tensor
    """``[task, dim]``"""
    query_label: Tensor
    """``[task]``"""
    centers: Tensor | None
    """``[task, class, dim]``, or ``None`` if they are not known"""
    # Not a field, so that the fields of drawn tasks are all tensors. `replace` still keeps it.
    if not TYPE_CHECKING:
        n_classes: InitVar[int]

    @torch_defaults()
    def __init__(
        self,
        inputs: Numbers,
        labels: Numbers,
        query: Numbers,
        query_label: Numbers,
        centers: Numbers | None = None,
        n_classes: int | None = None,
    ) -> None:
        given = {"inputs": inputs, "labels": labels, "query": query, "query_label": query_label}
        given |= {} if centers is None else {"centers": centers}
        parts = {name: _tensor(name, value) for name, value in given.items()}
        sizes = _sizes(parts)
        device = parts["inputs"].device
        wide = torch.float64 in (parts["inputs"].dtype, parts["query"].dtype)
        for name, part in parts.items():
            if "dim" in _AXES[name]:
                parts[name] = _finite(name, part.to(device, torch.float64 if wide else torch.float))
            else:
                parts[name] = part.to(device, torch.int64)
                refuse_entries(name, part, (part < 0) | (part != part.long()), "whole, from 0")
        n_classes = _class_count(parts, sizes.get("class"), n_classes)
        vars(self).update(parts)
        if centers is None:
            vars(self).update(centers=None, n_classes=n_classes)

    @classmethod
    def unchecked(cls, *fields: Tensor) -> Self:
        """From the five tensors, as they are. A check would make a GPU wait.

        :meta private:
        """
        tasks = object.__new__(cls)
        vars(tasks).update(zip(_AXES, fields, strict=True))
        return tasks

    def __len__(self) -> int:
        return len(self.query)

    def __repr__(self) -> str:
        n_tasks, n_examples, dim = self.inputs.shape
        return f"Tasks({n_tasks=}, {n_examples=}, n_classes={self.n_classes}, {dim=})"

    @property
    def n_classes(self) -> int:
        """The number of classes, K."""
        return vars(self)["n_classes"] if self.centers is None else self.centers.shape[1]

    def class_counts(self) -> Tensor:
        """``[task, class]``: :math:`S_k`, the examples of each class."""
        counts = self.labels.new_zeros(len(self), self.n_classes)
        return counts.scatter_add_(1, self.labels, torch.ones_like(self.labels))

    @torch_defaults()
    def signal_vectors(self, dtype: torch.dtype | None = None) -> Tensor:
        r"""``[task, class, dim]``: :math:`\hat\mu_k`, each class's sum over the prompt length."""
        n_tasks, n_examples, dim = self.inputs.shape
        signals = self.inputs.new_empty(n_tasks, self.n_classes, dim, dtype=dtype)
        classes = torch.arange(self.n_classes, device=self.labels.device)[:, None]
        block = max(1, BLOCK_NUMBERS // (n_examples * max(dim, self.n_classes)))
        # A product, since scattered additions of floats on a GPU are not repeatable.
        for start in range(0, n_tasks, block):
            rows = slice(start, start + block)
            membership = (self.labels[rows, None, :] == classes).to(signals.dtype)
            signals[rows] = membership @ self.inputs[rows].to(signals.dtype)
        return signals.div_(n_examples)


def as_tasks(tasks: Any) -> Tasks:
    if not isinstance(tasks, Tasks):
        raise InputError(
            f"tasks must be Tasks, such as sample_tasks gives, not {type(tasks).__name__}."
        )
    return tasks


def changed(tasks: Tasks, change: Callable[[Tensor], Tensor]) -> Tasks:
    """Each tensor of ``tasks`` through ``change``, such as a choice of rows. Nothing is checked."""
    other = copy.copy(tasks)
    vars(other).update({k: change(v) for k, v in vars(tasks).items() if isinstance(v, Tensor)})
    return other


def within_range(logits: Tensor) -> Tensor:
    """Finite inputs can still overflow, and then the largest logit would mean nothing."""
    if not logits.isfinite().all():
        raise InputError(
            f"The logits overflow {logits.dtype}. Scale the inputs or the weight down, or use "
            "tasks in torch.float64."
        )
    return logits


_AXES = {
    "inputs": ("task", "example", "dim"),
    "labels": ("task", "example"),
    "query": ("task", "dim"),
    "query_label": ("task",),
    "centers": ("task", "class", "dim"),
}


def _tensor(name: str, value: Numbers) -> Tensor:
    """A tensor is kept as it is, with its gradient. Anything else is copied."""
    return value if isinstance(value, Tensor) else torch.from_numpy(real_array(name, value).copy())


def _sizes(parts: dict[str, Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, part in parts.items():
        axes, shape = _AXES[name], tuple(part.shape)
        wanted = ", ".join(f"{axis} = {sizes[axis]}" if axis in sizes else axis for axis in axes)
        fits = (sizes.setdefault(axis, n) == n > 0 for axis, n in zip(axes, shape, strict=True))
        if len(shape) != len(axes) or not all(fits):
            raise InputError(f"{name} has shape {shape}, but must be [{wanted}], and not empty.")
    return sizes


def _finite(name: str, part: Tensor) -> Tensor:
    # The extremes are NaN if any entry is, and finding them takes no memory.
    if not torch.stack(part.detach().aminmax()).isfinite().all():
        refuse_entries(name, part, ~part.isfinite(), "finite")
    return part


def _class_count(parts: dict[str, Tensor], of_centers: int | None, given: int | None) -> int:
    labels = {name: parts[name] for name in ("labels", "query_label")}
    # The centres win, since `dataclasses.replace` passes the old number along with new centres.
    count = of_centers or (None if given is None else whole_number("n_classes", given, 2))
    if count is None:
        if all(part.all() for part in labels.values()):
            raise InputError(
                "No label is 0, but classes count from 0. Subtract 1 from labels that count "
                "from 1, or give n_classes if class 0 is meant to be absent."
            )
        count = max(2, 1 + max(int(part.max()) for part in labels.values()))
    for name, part in labels.items():
        refuse_entries(name, part, part >= count, f"from 0 to {count - 1}, for {count} classes")
    return count
