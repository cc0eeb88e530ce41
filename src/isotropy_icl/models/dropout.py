"""Dropout from bulk random bits. PyTorch's own spends most of a CPU step drawing its masks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


class Dropout:
    """Zeroes each entry independently, from 16 random bits an entry.

    A call does not rescale. The caller folds ``scale`` into a neighbouring weight matrix, which is
    far smaller than the activations. The masks do not depend on the precision.
    """

    def __init__(self, rate: float, device: torch.device) -> None:
        self._dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._dropped)
        self.generator = torch.Generator(device) if device.type == "cuda" else None
        self.reseed(0)

    def reseed(self, seed: int) -> None:
        self._host = np.random.SFC64(seed)
        if self.generator is not None:
            self.generator.manual_seed(seed)

    def __call__(self, x: Tensor, *, in_place: bool = False) -> Tensor:
        """``in_place`` overwrites ``x``, and later its gradient, so nothing may share either."""
        if not self._dropped:
            return x
        return _Mask.apply(x, self._bits(x), self._dropped - _LEVELS // 2 - 1, in_place)

    def _bits(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu":
            words = self._host.random_raw(-(-x.numel() // 4))
            return torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
        bits = torch.empty(x.shape, dtype=torch.int16, device=x.device)
        return bits.random_(-_LEVELS // 2, _LEVELS // 2, generator=self.generator)


class _Mask(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor, limit: int, in_place: bool) -> Tensor:
        ctx.save_for_backward(bits)
        ctx.options = limit, in_place
        if in_place:
            ctx.mark_dirty(x)
        return _zero_where_low(x, bits, limit, in_place)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (bits,) = ctx.saved_tensors
        return _zero_where_low(gradient, bits, *ctx.options), None, None, None


def _zero_where_low(x: Tensor, bits: Tensor, limit: int, in_place: bool) -> Tensor:
    # ReLU's backward kernel is `where(bits <= limit, 0, x)` in one vectorised pass, with no mask
    # in memory. Read as integers, 16-bit floats pass through it unconverted.
    kind = torch.int16 if x.element_size() == 2 else x.dtype
    result = x if in_place else torch.empty_like(x)
    torch.ops.aten.threshold_backward.grad_input(
        x.view(kind), bits.to(kind), limit, grad_input=result.view(kind)
    )
    return result
