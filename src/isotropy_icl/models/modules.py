"""Calling a reader's own ``torch.nn.Module`` on tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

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


def suited_to(model: nn.Module, tasks: Tasks) -> Tasks:
    """The tasks on the model's device and in its precision, cut off from any gradient."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), tasks.query)

    def convert(part: Tensor) -> Tensor:
        return part.detach().to(weight.device, weight.dtype if part.is_floating_point() else None)

    return changed(tasks, convert)
