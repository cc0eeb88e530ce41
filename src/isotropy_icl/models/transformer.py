"""The softmax transformer of appendix J.1, and how to look inside it.

``plain_forward`` is its definition. ``forward`` computes the same function with less work, in
``fast_transformer``. The weights live in PyTorch's own encoder layers, so that plain PyTorch can
load a checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotropy_icl.models.fast_transformer import Dropout, encode_query

PullBack = Literal["embedding", "residual", "none"]
PULL_BACKS: tuple[PullBack, ...] = ("embedding", "residual", "none")
_NO_DROPOUT = Dropout(0.0, torch.device("cpu"))


@dataclass(frozen=True)
class Architecture:
    n_classes: int
    dim: int = 20
    depth: int = 1
    heads: int = 2
    width: int = 128
    feedforward: int = 512
    dropout: float = 0.1
    norm: Literal["post", "pre"] = "post"
    mask: Literal["none", "query"] = "none"
    embedding: Literal["linear", "padding"] = "linear"
    readout: Literal["linear", "label_rows"] = "linear"


class Transformer(nn.Module):
    """Maps ``[task, example + 1, dim + class]`` tokens, query last, to ``[task, class]`` logits."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self.architecture = shape = architecture
        sizes, pre_norm = (shape.width, shape.heads, shape.feedforward), shape.norm == "pre"
        with torch.random.fork_rng(devices=[]):
            self.embed = nn.Linear(shape.dim + shape.n_classes, shape.width)
            layer = nn.TransformerEncoderLayer(
                *sizes, shape.dropout, activation="gelu", batch_first=True, norm_first=pre_norm
            )
            norm = nn.LayerNorm(shape.width) if pre_norm else nn.Identity()
            self.encoder: Any = nn.TransformerEncoder(layer, shape.depth, norm, False)
            self.readout = nn.Linear(shape.width, shape.n_classes)
        self._initialise(torch.Generator().manual_seed(seed))

    def plain_forward(self, tokens: Tensor, dropout: float = 0.0) -> Tensor:
        """The definition. Its memory grows with the prompt's length, not with its square."""
        x = self.embed(tokens)
        for layer in self.encoder.layers:
            x = self._layer(layer, x, dropout)
        return self.readout(self.encoder.norm(x[:, -1]))

    def _layer(self, layer: nn.TransformerEncoderLayer, x: Tensor, dropout: float) -> Tensor:
        if layer.norm_first:
            x = x + self._attend(layer, layer.norm1(x), dropout)
            return x + self._feed_forward(layer, layer.norm2(x), dropout)
        x = layer.norm1(x + self._attend(layer, x, dropout))
        return layer.norm2(x + self._feed_forward(layer, x, dropout))

    def _attend(self, layer: nn.TransformerEncoderLayer, x: Tensor, dropout: float) -> Tensor:
        attention = layer.self_attn
        projected = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        # Each is [task, head, token, width / heads].
        q, k, v = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if self.architecture.mask == "query":
            k, v = k[:, :, :-1], v[:, :, :-1]
        mixed = F.scaled_dot_product_attention(q, k, v, None, dropout)  # softmax(q kᵀ / √size) v
        return F.dropout(attention.out_proj(mixed.transpose(1, 2).flatten(2)), dropout)

    def _feed_forward(self, layer: nn.TransformerEncoderLayer, x: Tensor, dropout: float) -> Tensor:
        hidden = F.dropout(F.gelu(layer.linear1(x)), dropout)
        return F.dropout(layer.linear2(hidden), dropout)

    def forward(self, tokens: Tensor, drop: Dropout = _NO_DROPOUT) -> Tensor:
        """Computes in the precision of ``tokens``, and drops out only if given ``drop``."""
        query = encode_query(self.embed, self.encoder.layers, self.architecture.mask, tokens, drop)
        return self.readout(self.encoder.norm(query.to(self.readout.weight.dtype)))

    @torch.no_grad()
    def key_query(self, pull_back: PullBack = "embedding") -> Tensor:
        """``[layer, head, n, n]``: W such that a head scores key z against query z′ as zᵀ W z′.

        ``embedding`` composes each head with the embedding, so n = dim + classes; for the first
        post-norm layer that is exact, up to biases. ``residual`` also follows the centring and gain
        of each normalisation on the way. ``none`` stays in model space, with n = width.
        """
        shape = self.architecture
        path = self.embed.weight
        if pull_back == "none":
            path = torch.eye(shape.width).to(path)

        def through(path: Tensor, *norms: nn.LayerNorm) -> Tensor:
            for norm in norms if pull_back == "residual" else ():
                path = norm.weight[:, None] * (path - path.mean(dim=0))
            return path

        layers = []
        for layer in self.encoder.layers:
            source = through(path, layer.norm1) if shape.norm == "pre" else path
            projection = layer.self_attn.in_proj_weight @ source
            query, key, _ = projection.view(3, shape.heads, -1, source.shape[1])
            layers.append(key.mT @ query / layer.self_attn.head_dim**0.5)
            if shape.norm == "post":
                path = through(path, layer.norm1, layer.norm2)
        return torch.stack(layers)

    @torch.no_grad()
    def query_scores(self, tokens: Tensor) -> Iterator[Tensor]:
        """``[task, head, example]`` for each layer in turn: the query's scores, before softmax."""
        x, heads = self.embed(tokens), self.architecture.heads
        for layer in self.encoder.layers:
            source = layer.norm1(x) if layer.norm_first else x
            w_query, w_key, _ = layer.self_attn.in_proj_weight.unflatten(0, (3, heads, -1))
            b_query = layer.self_attn.in_proj_bias.view(3, heads, -1)[0]
            query = torch.einsum("tw,hew->the", source[:, -1], w_query) + b_query
            probes = torch.einsum("the,hew->thw", query, w_key)
            yield probes @ source[:, :-1].mT / layer.self_attn.head_dim**0.5
            x = self._layer(layer, x, dropout=0.0)

    @torch.no_grad()
    def _initialise(self, generator: torch.Generator) -> None:
        """PyTorch's default distributions, but from our generator and anew for each layer."""
        for name, module in self.named_modules():
            if isinstance(module, nn.MultiheadAttention):
                nn.init.xavier_uniform_(module.in_proj_weight, generator=generator)
            elif isinstance(module, nn.Linear):
                bound = module.in_features**-0.5
                module.weight.uniform_(-bound, bound, generator=generator)
                if not name.endswith("out_proj"):
                    module.bias.uniform_(-bound, bound, generator=generator)
        shape = self.architecture
        padding = torch.eye(*self.embed.weight.shape)
        for module, is_fixed, weight in [
            (self.embed, shape.embedding == "padding", padding),
            (self.readout, shape.readout == "label_rows", padding.T[shape.dim :]),
        ]:
            if is_fixed:
                module.weight.copy_(weight)
                module.bias.zero_()
                module.requires_grad_(False)


def trace_ratio(matrices: Tensor) -> Tensor:
    """Tr W / ‖W‖_F of the last two axes: √d for the identity, ±1/√d for noise, 0 for W = 0."""
    norms = torch.linalg.matrix_norm(matrices).clamp(min=torch.finfo(matrices.dtype).tiny)
    return matrices.diagonal(dim1=-2, dim2=-1).sum(dim=-1) / norms


def class_log_mass(scores: Tensor, labels: Tensor, n_classes: int) -> Tensor:
    """``[task, class]``: log Σⱼ exp(scoreⱼ) over each class, from ``[task, example]`` scores."""
    members = F.one_hot(labels, n_classes).bool()
    return torch.where(members, scores[..., None], -torch.inf).logsumexp(dim=1)
