"""The function of ``Transformer.plain_forward``, with less work.

- the last layer computes only the query token, the one that is read out;
- the first and last layers form no keys or values (see ``_folded_attention``);
- dropout takes its masks from bulk random bits, and its scale goes into the weights.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotropy_icl.models.dropout import Dropout

if TYPE_CHECKING:
    from isotropy_icl.models.transformer import Transformer

Weights = list[dict[str, Tensor]]


def fold(model: "Transformer", dtype: torch.dtype, scale: float) -> Weights:
    """All the algebra on weights alone, so that a step does it once for all its tasks.

    ``scale`` is dropout's: each dropout puts one factor on the next or previous product.
    """
    shape = model.architecture
    embedding = _affine(model.embed.weight, model.embed.bias)
    layers = []
    for index, layer in enumerate(model.encoder.layers):
        attention = layer.self_attn
        projection = _affine(attention.in_proj_weight, attention.in_proj_bias)
        narrow = index == 0 and shape.norm == "post"
        if narrow:
            # The embedding is affine too, so this layer can attend to the tokens themselves.
            ones = F.pad(embedding.new_ones(1, 1), (model.embed.in_features, 0))
            projection = projection @ torch.cat([embedding, ones])
        query, key, value = projection.view(3, shape.heads, attention.head_dim, -1)
        query = query / math.sqrt(attention.head_dim)
        output = attention.out_proj.weight * scale**2
        if narrow or index == shape.depth - 1:
            output = output.view(shape.width, shape.heads, -1)
            products = {
                "key_query": (key.mT @ query).flatten(0, 1),
                "output": torch.einsum("whe,hes->whs", output, value).flatten(1),
            }
        else:
            # A key bias moves all of a token's scores alike, which softmax ignores.
            products = {
                "query": query[..., :-1].flatten(0, 1),
                "query_bias": query[..., -1].flatten(),
                "key": key[..., :-1].flatten(0, 1),
                "value": value[..., :-1].flatten(0, 1),
                "value_bias": value[..., -1].flatten(),
                "output": output,
            }
        products |= {
            "output_bias": attention.out_proj.bias * scale,
            "up": layer.linear1.weight,
            "up_bias": layer.linear1.bias,
            "down": layer.linear2.weight * scale**2,
            "down_bias": layer.linear2.bias * scale,
        }
        if index == 0:
            products["embedding"] = embedding
        layers.append({name: w.to(dtype).contiguous() for name, w in products.items()})
    return layers


def run(model: "Transformer", weights: Weights, tokens: Tensor, drop: Dropout) -> Tensor:
    shape = model.architecture
    pre_norm = shape.norm == "pre"
    visible = slice(None, -1 if shape.mask == "query" else None)
    x = _with_ones(tokens)
    for index, (layer, w) in enumerate(zip(model.encoder.layers, weights, strict=True)):
        wanted = slice(-1 if index == shape.depth - 1 else None, None)
        if index == 0 and not pre_norm:
            update = _folded_attention(w, x[:, wanted], x[:, visible], drop)
            x = F.linear(x[:, wanted].contiguous(), w["embedding"])
        else:
            x = F.linear(x, w["embedding"]) if index == 0 else x
            source = _norm(layer.norm1, x) if pre_norm else x
            if "key_query" in w:
                x, source = x[:, wanted], _with_ones(source)
                update = _folded_attention(w, source[:, wanted], source[:, visible], drop)
            else:
                update = _attention(w, source, source[:, visible], shape.heads, drop)
        x = x + drop(update)
        if pre_norm:
            x = x + drop(_feedforward(w, _norm(layer.norm2, x), drop))
        else:
            x = _norm(layer.norm1, x)
            x = _norm(layer.norm2, x + drop(_feedforward(w, x, drop)))
    query = x[:, -1].to(model.readout.weight.dtype)
    return model.readout(query if model.encoder.norm is None else model.encoder.norm(query))


def _attention(w: dict[str, Tensor], x: Tensor, seen: Tensor, heads: int, drop: Dropout) -> Tensor:
    query = F.linear(x, w["query"], w["query_bias"]).unflatten(2, (heads, -1)).transpose(1, 2)
    value = F.linear(seen, w["value"], w["value_bias"]).unflatten(2, (heads, -1)).transpose(1, 2)
    # Made already transposed, which saves a slow transposing copy of its gradient.
    key = (w["key"] @ seen.flatten(0, 1).T).view(heads, -1, *seen.shape[:2]).permute(2, 0, 1, 3)
    mixed = drop((query @ key).softmax(dim=-1)) @ value
    return F.linear(mixed.transpose(1, 2).flatten(2), w["output"], w["output_bias"])


def _folded_attention(w: dict[str, Tensor], x: Tensor, seen: Tensor, drop: Dropout) -> Tensor:
    """Attention with Wᴷᵀ Wᵠ and Wᴼ Wⱽ multiplied out, so tokens are their own keys and values.

    That pays when tokens are narrow or few are wanted. Their column of ones carries the biases.
    """
    probes = F.linear(x.contiguous(), w["key_query"]).view(len(x), -1, x.shape[2])
    scores = (seen @ probes.mT).mT if x.shape[1] == 1 else probes @ seen.mT
    mixed = drop(scores.softmax(dim=-1)) @ seen
    return F.linear(mixed.view(*x.shape[:2], -1), w["output"], w["output_bias"])


def _feedforward(w: dict[str, Tensor], x: Tensor, drop: Dropout) -> Tensor:
    hidden = drop(F.gelu(F.linear(x, w["up"], w["up_bias"])), in_place=True)
    return F.linear(hidden, w["down"], w["down_bias"])


def _norm(module: nn.LayerNorm, x: Tensor) -> Tensor:
    """The gains stay in full precision. Only the CPU kernel accepts that with 16-bit inputs."""
    return module(x) if x.device.type == "cpu" else module(x.to(module.weight.dtype)).to(x.dtype)


def _affine(weight: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([weight, bias[:, None]], dim=1)


def _with_ones(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(*x.shape[:2], 1)], dim=2)
