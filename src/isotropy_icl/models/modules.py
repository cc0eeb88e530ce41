"""Calling a reader's own ``torch.nn.Module`` on tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from isotropy_icl.tasks.batch import Tasks, changed


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in before.items():
            module.training = mode


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Afterwards its weights, buffers and gradients are as they were. Lazy layers stay made."""
    before = [
        (module, name, tensor, tensor.detach().to("cpu", copy=True), tensor.grad)
        for module in model.modules()
        for name, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]
        if not nn.parameter.is_lazy(tensor)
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


def suited_to(model: nn.Module, tasks: Tasks) -> Tasks:
    """A copy of the tasks, on the model's device and in its precision, with no gradient."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), tasks.query)

    def convert(part: Tensor) -> Tensor:
        dtype = weight.dtype if part.is_floating_point() else None
        return part.detach().to(weight.device, dtype, copy=True)

    return changed(tasks, convert)
