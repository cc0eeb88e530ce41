"""Linear layers through oneDNN. On AMD's CPUs, float32 is otherwise less than half as fast."""

from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotropy_icl._devices import describe_hardware

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, without gradients. Only float32 on AMD gains, so torch does all else."""
    if not _gains(weight):
        return F.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def speed_up(model: "PreTrainedModel") -> None:
    """Make a frozen model's layers call `linear`."""
    from transformers import Conv1D

    for layer in model.base_model.modules():
        if type(layer) is nn.Linear and _gains(layer.weight):
            # oneDNN would copy the weight at each call, unless it is stored column by column.
            layer.weight.data = layer.weight.T.contiguous().T
            _redirect(layer, layer.weight, layer.bias)
        elif type(layer) is Conv1D and _gains(layer.weight):  # GPT-2's, which is stored so already
            _redirect(layer, layer.weight.T, layer.bias)


def _redirect(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
    layer.forward = partial(linear, weight=weight, bias=bias)


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _suits_this_cpu()


@cache
def _suits_this_cpu() -> bool:
    """On Intel's CPUs, torch's own choice is the faster, by up to a third."""
    return torch.backends.mkldnn.is_available() and "AMD" in describe_hardware("cpu")
