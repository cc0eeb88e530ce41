"""The encoder of ``Transformer.plain_forward``, with less work.

- The last layer computes only the query token, the one that is read out.
- The first and last layers form no keys or values (see ``_folded_attention``).
- Dropout takes its masks from bulk random bits, and its scale goes into the weights.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, MultiheadAttention, TransformerEncoderLayer
from torch.nn import functional as F

_LEVELS = 2**16


class Dropout:
    """Zeroes each entry independently, from 16 random bits an entry, alike in every precision.

    PyTorch's own spends most of a CPU step drawing its masks. A call does not rescale: the caller
    folds ``scale`` into a neighbouring weight matrix, which is far smaller than the activations.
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

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.mask(x) if self._dropped else x

    def mask(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu":
            words = self._host.random_raw(-(-x.numel() // 4))
            bits = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
        else:
            bits = torch.empty(x.shape, dtype=torch.int16, device=x.device)
            bits.random_(-_LEVELS // 2, _LEVELS // 2, generator=self.generator)
        return bits.ge_(self._dropped - _LEVELS // 2).to(x.dtype)


def encode_query(
    embed: Linear, layers: Sequence[TransformerEncoderLayer], mask: str, x: Tensor, drop: Dropout
) -> Tensor:
    """``[task, width]``: the query after the last layer, in the precision of the tokens ``x``."""
    visible = slice(None, -1 if mask == "query" else None)
    embedding = torch.column_stack([embed.weight, embed.bias])
    x = F.pad(x, (0, 1), value=1)
    for index, layer in enumerate(layers):
        attention, is_last = layer.self_attn, index == len(layers) - 1
        wanted = slice(-1 if is_last else None, None)
        if index == 0 and not layer.norm_first:
            # The embedding is affine, so this layer can attend to the narrow tokens themselves.
            update = _folded_attention(attention, x[:, wanted], x[:, visible], drop, embedding)
            x = _linear(x[:, wanted].contiguous(), embedding)
        else:
            x = _linear(x, embedding) if index == 0 else x
            source = _norm(layer.norm1, x) if layer.norm_first else x
            if is_last:
                x, source = x[:, wanted], F.pad(source, (0, 1), value=1)
                update = _folded_attention(attention, source[:, wanted], source[:, visible], drop)
            else:
                update = _attention(attention, source, source[:, visible], drop)
        x = x + drop(update)
        if layer.norm_first:
            x = x + drop(_feed_forward(layer, _norm(layer.norm2, x), drop))
        else:
            x = _norm(layer.norm1, x)
            x = _norm(layer.norm2, x + drop(_feed_forward(layer, x, drop)))
    return x[:, -1]


def _attention(module: MultiheadAttention, x: Tensor, seen: Tensor, drop: Dropout) -> Tensor:
    heads, root = (module.num_heads, module.head_dim), module.head_dim**0.5
    w_query, w_key, w_value = module.in_proj_weight.chunk(3)
    # A key bias moves all of a token's scores alike, which softmax ignores.
    b_query, _, b_value = module.in_proj_bias.chunk(3)
    query = _linear(x, w_query / root, b_query / root).unflatten(2, heads).transpose(1, 2)
    value = _linear(seen, w_value, b_value).unflatten(2, heads).transpose(1, 2)
    # Made already transposed, which saves a slow transposing copy of its gradient.
    key = (w_key.to(x.dtype) @ seen.flatten(0, 1).T).view(*heads, *seen.shape[:2])
    mixed = drop((query @ key.permute(2, 0, 1, 3)).softmax(dim=-1)) @ value
    return _linear(mixed.transpose(1, 2).flatten(2), *_rescaled(module.out_proj, drop))


def _folded_attention(
    module: MultiheadAttention, x: Tensor, seen: Tensor, drop: Dropout, embed: Tensor | None = None
) -> Tensor:
    """Attention with Wᴷᵀ Wᵠ and Wᴼ Wⱽ multiplied out, so tokens are their own keys and values.

    That pays when tokens are narrow or few are wanted. Their column of ones carries the biases.
    """
    projection = torch.column_stack([module.in_proj_weight, module.in_proj_bias])
    if embed is not None:  # the tokens are yet to be embedded
        ones = F.pad(embed.new_ones(1, 1), (embed.shape[1] - 1, 0))
        projection = projection @ torch.cat([embed, ones])
    query, key, value = projection.view(3, module.num_heads, module.head_dim, -1)
    key_query = (key.mT @ (query / module.head_dim**0.5)).flatten(0, 1)
    output, bias = _rescaled(module.out_proj, drop)
    output = torch.einsum("whe,hes->whs", output.unflatten(1, value.shape[:2]), value).flatten(1)

    probes = _linear(x.contiguous(), key_query).view(len(x), -1, x.shape[2])
    scores = (seen @ probes.mT).mT if x.shape[1] == 1 else probes @ seen.mT
    mixed = drop(scores.softmax(dim=-1)) @ seen
    return _linear(mixed.view(*x.shape[:2], -1), output, bias)


def _feed_forward(layer: TransformerEncoderLayer, x: Tensor, drop: Dropout) -> Tensor:
    hidden = drop(F.gelu(_linear(x, layer.linear1.weight, layer.linear1.bias)))
    return _linear(hidden, *_rescaled(layer.linear2, drop))


def _rescaled(module: Linear, drop: Dropout) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer between two dropouts, with the scales of both."""
    return module.weight * drop.scale**2, module.bias * drop.scale


def _linear(x: Tensor, *weight_and_bias: Tensor) -> Tensor:
    return F.linear(x, *(part.to(x.dtype) for part in weight_and_bias))


def _norm(module: LayerNorm, x: Tensor) -> Tensor:
    """The gains stay in full precision. Only the CPU kernel accepts that with 16-bit inputs."""
    return module(x) if x.device.type == "cpu" else module(x.to(module.weight.dtype)).to(x.dtype)
