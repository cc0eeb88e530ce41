"""The softmax transformer of appendix J.1.

``plain_forward`` is its definition. ``forward`` computes the same function with less work, in
``fast_transformer``. The weights live in PyTorch's own encoder layers, so that plain PyTorch can
load a checkpoint.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotropy_icl.models import fast_transformer
from isotropy_icl.models.dropout import Dropout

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
        pre_norm = shape.norm == "pre"
        with torch.random.fork_rng(devices=[]):
            self.embed = nn.Linear(shape.dim + shape.n_classes, shape.width)
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(
                    shape.width,
                    shape.heads,
                    shape.feedforward,
                    shape.dropout,
                    activation="gelu",
                    batch_first=True,
                    norm_first=pre_norm,
                ),
                shape.depth,
                norm=nn.LayerNorm(shape.width) if pre_norm else None,
                enable_nested_tensor=False,
            )
            self.readout = nn.Linear(shape.width, shape.n_classes)
        self._initialise(torch.Generator().manual_seed(seed))

    def plain_forward(self, tokens: Tensor, dropout: float = 0.0) -> Tensor:
        """The definition. Its memory grows with the prompt's length, not with its square."""
        x = self.embed(tokens)
        for layer in self.encoder.layers:
            if self.architecture.norm == "pre":
                x = x + self._attend(layer, layer.norm1(x), dropout)
                x = x + self._feed_forward(layer, layer.norm2(x), dropout)
            else:
                x = layer.norm1(x + self._attend(layer, x, dropout))
                x = layer.norm2(x + self._feed_forward(layer, x, dropout))
        query = x[:, -1]
        return self.readout(query if self.encoder.norm is None else self.encoder.norm(query))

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
        weights = fast_transformer.fold(self, tokens.dtype, drop.scale)
        return fast_transformer.run(self, weights, tokens, drop)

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

    def stock_mask(self, tokens: Tensor) -> Tensor | None:
        """The mask as PyTorch's own layers take it."""
        if self.architecture.mask == "none":
            return None
        n = tokens.shape[1]
        return (torch.arange(n, device=tokens.device) == n - 1).expand(n, n)
