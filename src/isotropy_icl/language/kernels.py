"""Faster stand-ins for a few stock modules. Each computes the same function."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

_ATTENTION = "isotropy_icl_blocked"
_BLOCK = 64


def available() -> bool:
    """Whether this build of torch can run these on a CPU. They are fast at every precision."""
    return _one_dnn_has(torch.float32)


def speed_up(model: Any) -> "LastFeedForward":
    """Swap modules in place. The embeddings and the read-out stay as they are."""
    body = model.base_model
    if model.device.type == "cpu" and available():
        dtype = product_dtype(model.dtype)
        for parent in list(body.modules()):
            for name, child in parent.named_children():
                if type(child) in (nn.Linear, Conv1D):
                    weight = child.weight.T if type(child) is Conv1D else child.weight
                    setattr(parent, name, PackedLinear(weight, child.bias, dtype))
            if hasattr(parent, "c_fc") and model.config.activation_function == "gelu_new":
                parent.c_fc.gelu, parent.act = True, nn.Identity()
        AttentionInterface.register(_ATTENTION, _blocked_attention)
        AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        model.set_attn_implementation(_ATTENTION)
    layer = [module for module in body.modules() if hasattr(module, "mlp")][-1]
    layer.mlp = LastFeedForward(layer.mlp)
    return layer.mlp


def release_freed_memory() -> None:
    """oneDNN keeps a kernel for each shape. Those pin glibc's heap, which would grow for hours."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class PackedLinear(nn.Module):
    """A linear map whose weight is laid out for oneDNN once, rather than on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 1024)
        self.bias = None if bias is None else bias.to(dtype, copy=True)
        self.gelu = False

    def forward(self, x: Tensor) -> Tensor:
        after, form = ("gelu", "tanh") if self.gelu else ("none", "")
        wide = x.to(self.packed.dtype)
        y = torch.ops.mkldnn._linear_pointwise(wide, self.packed, self.bias, after, [], form)
        return y.to(x.dtype)


class LastFeedForward(nn.Module):
    """The last layer's MLP feeds no other token, so it can skip those that nobody reads."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp
        self._rows: Tensor | None = None

    @contextmanager
    def only(self, rows: Tensor) -> Iterator[None]:
        self._rows = rows
        try:
            yield
        finally:
            self._rows = None

    def forward(self, x: Tensor) -> Tensor:
        if self._rows is None:
            return self.mlp(x)
        flat = x.flatten(0, 1)
        result = torch.zeros_like(flat)
        result[self._rows] = self.mlp(flat[self._rows])
        return result.view_as(x)


def _blocked_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attention a block of rows at a time, which stays in cache and skips all later keys."""
    if mask is None or mask.dtype == torch.bool:  # the plain path's masks
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    batch, heads, length, width = query.shape
    groups = key.shape[1]  # heads that share their keys are stacked as more rows
    query, key, value = (part.to(product_dtype(mask.dtype)) for part in (query, key, value))
    query = query * (options.get("scaling") or width**-0.5)
    key, value = key.contiguous(), value.contiguous()
    blocks = []
    for start in range(0, length, _BLOCK):
        end = min(start + _BLOCK, length)
        scores = query[:, :, start:end].reshape(batch, groups, -1, width) @ key[:, :, :end].mT
        scores.view(batch, heads, -1, end).add_(mask[:, :, start:end, :end])
        mixed = scores.softmax(-1) @ value[:, :, :end]
        blocks.append(mixed.view(batch, heads, -1, width).transpose(1, 2))
    return torch.cat(blocks, dim=1).to(mask.dtype), None


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for a short type, it is far faster to widen, multiply and round."""
    return dtype if _one_dnn_has(dtype) else torch.float32


@cache
def _one_dnn_has(dtype: torch.dtype) -> bool:
    """Tried rather than assumed: the operators are private, and not in every build of torch."""
    try:
        weight = torch.eye(16, dtype=dtype)
        return torch.equal(PackedLinear(weight, None, dtype)(weight), weight)
    except (AttributeError, RuntimeError):
        return False
