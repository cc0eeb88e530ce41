"""AdamW on fresh tasks. Every step's randomness comes from the seed and the step's number alone."""

import ctypes
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.adamw import adamw

from isotropy_icl.models.dropout import Dropout
from isotropy_icl.models.linear_attention import prompt_matrix
from isotropy_icl.models.micro_batches import MicroBatches
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.tasks.sampling import Tasks, sample_tasks

# Both sizes decide which random numbers a step sees, so recorded runs depend on them.
_TASKS_A_DRAW = 2048
_CPU_MICRO_BATCH_TOKENS = 6528

_STREAMS = ("weights", "training", "dropout", "test", "probe")


@dataclass(frozen=True)
class Recipe:
    spectrum: tuple[float, ...]
    dim: int = 20
    examples_per_class: int = 10
    batch_size: int = 128
    learning_rate: float = 1e-4
    weight_decay: float = 0.01
    distinct_batches: int | None = None  # cycle through this many; None never repeats one
    seed: int = 0

    def stream(self, name: str, *index: int) -> int:
        """The seed of one random stream. Models that differ only in shape see the same tasks."""
        entropy = [self.seed, len(self.spectrum), _STREAMS.index(name), *index]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)

    def sample(self, n_tasks: int, seed: int, device: torch.device | str = "cpu") -> Tasks:
        counts = [self.examples_per_class] * len(self.spectrum)
        return sample_tasks(self.spectrum, counts, self.dim, n_tasks, None, seed, device=device)


def as_tokens(tasks: Tasks) -> Tensor:
    """``[task, example + 1, dim + class]``: the columns of the prompt matrix E."""
    return prompt_matrix(tasks).mT


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
        native = torch.backends.mkldnn.is_available() and has_instructions()
    return torch.bfloat16 if native else torch.float32


class Trainer:
    """Trains ``model`` in place, on its own device. Weights and AdamW's moments stay float32."""

    def __init__(self, model: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self.model, self.recipe, self.dtype = model, recipe, dtype
        self._parameters = {k: p for k, p in model.named_parameters() if p.requires_grad}
        self.device = next(model.parameters()).device
        self._moments = {
            kind: [p.new_zeros(p.shape) for p in self._parameters.values()]
            for kind in ("exp_avg", "exp_avg_sq")
        }
        self._moments["step"] = [torch.zeros((), device=self.device) for _ in self._parameters]
        rate = model.architecture.dropout if isinstance(model, Transformer) else 0.0
        self._drop = Dropout(rate, self.device)
        self._micro_batches = MicroBatches()
        self._drawn: tuple[int, Tensor, Tensor] | None = None
        self._backward: Callable[[Tensor, Tensor], Tensor] | None = None
        if self.device.type == "cpu":
            _keep_freed_memory()

    def step(self, index: int) -> Tensor:
        """Take step ``index``. Its loss and accuracy stay on the device, so nothing waits."""
        tokens, labels = self.batch(index)
        if self._backward is None:
            graphed = (
                self.device.type == "cuda" and os.environ.get("ISOTROPY_ICL_CUDA_GRAPH") != "0"
            )
            self._backward = self._capture(tokens, labels) if graphed else self.gradients
        self._drop.reseed(self.recipe.stream("dropout", index))
        scores = self._backward(tokens, labels)
        self._update()
        return scores

    @torch.no_grad()
    def _update(self) -> None:
        # The function behind torch.optim.AdamW, whose constructor takes seconds of imports.
        parameters: list[Any] = list(self._parameters.values())
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._moments["exp_avg"],
            self._moments["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=self._moments["step"],
            lr=self.recipe.learning_rate,
            weight_decay=self.recipe.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )

    def batch(self, index: int) -> tuple[Tensor, Tensor]:
        recipe = self.recipe
        if recipe.distinct_batches:
            index %= recipe.distinct_batches
        batches = max(1, _TASKS_A_DRAW // recipe.batch_size)
        draw, position = divmod(index, batches)
        if self._drawn is None or self._drawn[0] != draw:
            seed = recipe.stream("training", draw)
            tasks = recipe.sample(batches * recipe.batch_size, seed, self.device)
            self._drawn = draw, as_tokens(tasks).to(self.dtype), tasks.query_label
        rows = slice(position * recipe.batch_size, (position + 1) * recipe.batch_size)
        return self._drawn[1][rows], self._drawn[2][rows]

    def gradients(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """Set the gradients of the batch's mean loss, and return that loss and the accuracy."""
        model = self.model
        model.zero_grad()
        if not isinstance(model, Transformer):
            loss, scores = _score(model(tokens), labels, len(labels))
            loss.backward()
            return scores
        # Micro-batches keep a CPU's activations in cache. They share one fold of the weights.
        folded = model.fold(tokens.dtype, self._drop.scale)
        leaves = [{k: w.detach().requires_grad_() for k, w in layer.items()} for layer in folded]
        learned = [
            (i, k) for i, layer in enumerate(folded) for k in layer if layer[k].requires_grad
        ]
        # The norms and the read-out are not folded, so their gradients arrive directly.
        weights = [*(leaves[i][k] for i, k in learned), *self._parameters.values()]
        on_cpu = self.device.type == "cpu"
        size = max(1, _CPU_MICRO_BATCH_TOKENS // tokens.shape[1]) if on_cpu else len(labels)
        parts, answers = tokens.split(size), labels.split(size)

        def differentiate(index: int, drop: Dropout) -> tuple[Tensor, Sequence[Tensor | None]]:
            logits = model.run(leaves, parts[index], drop)
            loss, scores = _score(logits, answers[index], len(labels))
            return scores, torch.autograd.grad(loss, weights, allow_unused=True)

        shares = []
        for scores, gradients in self._micro_batches.map(differentiate, len(parts), self._drop):
            shares.append(scores)
            _accumulate(weights, gradients)
        torch.autograd.backward(
            [folded[i][k] for i, k in learned],
            [leaves[i][k].grad for i, k in learned],
        )
        return torch.stack(shares).sum(dim=0)

    def _capture(self, tokens: Tensor, labels: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """``gradients`` as a CUDA graph: one launch in place of hundreds of small ones."""
        inputs = tokens.clone(), labels.clone()
        with torch.cuda.device(self.device):
            # Libraries must allocate their workspaces before the capture. No weight changes.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    self.gradients(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            self.model.zero_grad()
            graph = torch.cuda.CUDAGraph()
            assert self._drop.generator is not None
            graph.register_generator_state(self._drop.generator)
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                scores = self.gradients(*inputs)

        def replay(tokens: Tensor, labels: Tensor) -> Tensor:
            inputs[0].copy_(tokens)
            inputs[1].copy_(labels)
            graph.replay()
            return scores.clone()

        return replay

    def state(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        kinds = {"weight": [p.detach() for p in self._parameters.values()], **self._moments}
        return {
            f"{kind}/{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in zip(self._parameters, tensors, strict=True)
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])


def _score(logits: Tensor, labels: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """These tasks' share of the batch's loss, and of its loss and accuracy for the record."""
    loss = F.cross_entropy(logits, labels, reduction="sum") / batch_size
    accuracy = (logits.argmax(dim=1) == labels).sum() / batch_size
    return loss, torch.stack([loss.detach(), accuracy])


def _accumulate(weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    """Not left to ``backward``, which would add in whatever order the threads finish."""
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            # The fused AdamW kernel needs a gradient laid out as its weight is.
            weight.grad = gradient.contiguous() if weight.grad is None else weight.grad + gradient


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        # NumPy asks for huge pages under a large array, and the heap keeps that advice once the
        # array is freed. These are never touched, so they take no memory.
        with suppress(MemoryError):
            _ = [np.empty(2**25 - 2**20, np.uint8) for _ in range(16)]
