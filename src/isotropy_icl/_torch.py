"""Shielding the library from the global settings that its caller gave torch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """New tensors are float32 on the CPU, and nothing is autocast. Also a decorator."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    # Naming a device slows every operation, so it is named only if it must be.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with on_cpu, torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Undoes the caller's ``no_grad`` or ``inference_mode``. Also a decorator."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
