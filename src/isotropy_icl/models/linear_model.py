"""Section 2.1's linear attention as a model to train."""

import torch
from torch import Tensor, nn

from isotropy_icl.models.linear_attention import reduced_logits


class LinearAttention(nn.Module):
    """Takes the transformer's tokens. Its one parameter is the d × d block W of Wᴷᵠ."""

    def __init__(self, dim: int, initial_std: float, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(initial_std * torch.randn(dim, dim, generator=generator))

    def forward(self, tokens: Tensor) -> Tensor:
        dim = len(self.weight)
        inputs, labels, query = tokens[:, :-1, :dim], tokens[:, :-1, dim:], tokens[:, -1, :dim]
        return reduced_logits(labels.mT @ inputs / inputs.shape[1], query, self.weight)
