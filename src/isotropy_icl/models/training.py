"""The training step of the recorded experiments. A run can stop after any step, and resume."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotropy_icl._devices import fastest_dtype
from isotropy_icl.models import cuda_graph, fast_transformer
from isotropy_icl.models.allocator import keep_freed_memory
from isotropy_icl.models.dropout import Dropout
from isotropy_icl.models.optimiser import AdamW
from isotropy_icl.models.recipe import Batches, Recipe, as_tokens
from isotropy_icl.models.transformer import Transformer

__all__ = ["Recipe", "Trainer", "as_tokens", "fastest_dtype"]

# It decides which random bits a token's masks take, so recorded runs depend on it.
_CPU_MICRO_BATCH_TOKENS = 6528


class Trainer:
    """Trains ``model`` in place, on its own device. Weights and AdamW's moments stay float32."""

    def __init__(self, model: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self.model, self.recipe, self.dtype = model, recipe, dtype
        self.device = next(model.parameters()).device
        self.batch = Batches(recipe, self.device, dtype)
        self._optimiser = AdamW(model, recipe.learning_rate, recipe.weight_decay)
        rate = model.architecture.dropout if isinstance(model, Transformer) else 0.0
        self._drop = Dropout(rate, self.device)
        self._graph: cuda_graph.Backward | None = None
        if self.device.type == "cpu":
            keep_freed_memory()

    def step(self, index: int) -> Tensor:
        """Take step ``index``. Its loss and accuracy stay on the device, so nothing waits."""
        tokens, labels = self.batch(index)
        gpu_masks = self._drop.generator
        if gpu_masks and not self._graph and os.environ.get("ISOTROPY_ICL_CUDA_GRAPH") != "0":
            self._graph = cuda_graph.capture(self.gradients, self.model, gpu_masks, tokens, labels)
        self._drop.reseed(self.recipe.stream("dropout", index))
        scores = (self._graph or self.gradients)(tokens, labels)
        self._optimiser.step()
        return scores

    def gradients(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """Set the gradients of the batch's mean loss, and return that loss and the accuracy."""
        model = self.model
        model.zero_grad()
        if not isinstance(model, Transformer):
            return _backward(model(tokens), labels, len(labels))
        # Micro-batches keep a CPU's activations in cache. They share one fold of the weights.
        folded = fast_transformer.fold(model, tokens.dtype, self._drop.scale)
        leaves = [{k: w.detach().requires_grad_() for k, w in layer.items()} for layer in folded]
        on_cpu = self.device.type == "cpu"
        size = max(1, _CPU_MICRO_BATCH_TOKENS // tokens.shape[1]) if on_cpu else len(labels)
        shares = [
            _backward(fast_transformer.run(model, leaves, part, self._drop), answers, len(labels))
            for part, answers in zip(tokens.split(size), labels.split(size), strict=True)
        ]
        learned = [
            (i, k) for i, layer in enumerate(folded) for k in layer if layer[k].requires_grad
        ]
        torch.autograd.backward(
            [folded[i][k] for i, k in learned], [leaves[i][k].grad for i, k in learned]
        )
        return torch.stack(shares).sum(dim=0)

    def state(self) -> dict[str, Tensor]:
        """The live weights and moments, not copies."""
        return self._optimiser.state()

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._optimiser.load_state(state)


def _backward(logits: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    """Add these tasks' share of the gradient, and return their share of the loss and accuracy."""
    loss = F.cross_entropy(logits, labels, reduction="sum") / batch_size
    loss.backward()
    return torch.stack([loss.detach(), (logits.argmax(dim=1) == labels).sum() / batch_size])
