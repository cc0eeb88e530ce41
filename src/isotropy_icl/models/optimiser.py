"""AdamW, with a state that is plain tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


class AdamW:
    """Calls the function behind ``torch.optim.AdamW``, whose constructor takes seconds."""

    def __init__(self, model: nn.Module, learning_rate: float, weight_decay: float) -> None:
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._parameters = {k: p for k, p in model.named_parameters() if p.requires_grad}
        weights = self._parameters.values()
        self._moments = {
            "exp_avg": [p.new_zeros(p.shape) for p in weights],
            "exp_avg_sq": [p.new_zeros(p.shape) for p in weights],
            "step": [p.new_zeros((), dtype=torch.float32) for p in weights],
        }

    @torch.no_grad()
    def step(self) -> None:
        parameters: list[Any] = list(self._parameters.values())
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._moments["exp_avg"],
            self._moments["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=self._moments["step"],
            lr=self._learning_rate,
            weight_decay=self._weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )

    def state(self) -> dict[str, Tensor]:
        """The live weights and moments, not copies."""
        kinds = {"weight": [p.detach() for p in self._parameters.values()], **self._moments}
        return {
            f"{kind}/{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in zip(self._parameters, tensors, strict=True)
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
