"""Running a model on a tree of prompts, so that a shared beginning is computed once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from isotropy_icl.errors import InputError
from isotropy_icl.language.kernels import release_freed_memory, speed_up

# Architectures whose tokens meet only in masked attention, that place them by ``position_ids``,
# and whose logits are a linear map of the last hidden state. Each is tested against the plain path.
PACKABLE = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo", "phi3", "qwen2", "qwen3")

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_VOCABULARY_ROWS = 128
_RELEASE_TOKENS = 10_000

# The value of a token after a node: {node: {token: value}}.
Values = dict[int, dict[int, float]]


class PromptTree:
    """Prompts merged where they begin alike. Node ``i`` is a token; the context's come first."""

    def __init__(self, context: Sequence[int]) -> None:
        self.tokens = list(context)
        self.parents = list(range(-1, len(context) - 1))
        self.positions = list(range(len(context)))
        self.n_context = len(context)
        self.vectors: torch.Tensor | None = None  # input embeddings: token ~i stands for row i
        # The next tokens that are asked about. Their values are logits, or log-probabilities
        # after the nodes in ``normalised``, which alone need the whole vocabulary.
        self.asked: dict[int, set[int]] = {}
        self.normalised: set[int] = set()
        self._children = {(node - 1, token): node for node, token in enumerate(context)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, node: int, tokens: Iterable[int]) -> int:
        """The node that ``tokens`` lead to from ``node``, which is -1 before the first token."""
        for token in tokens:
            parent, node = node, self._children.setdefault((node, token), len(self))
            if node == len(self):
                self.tokens.append(token)
                self.parents.append(parent)
                self.positions.append(self.positions[parent] + 1 if parent >= 0 else 0)
        return node

    def ask(self, node: int, tokens: Iterable[int], normalised: bool) -> None:
        self.asked.setdefault(node, set()).update(tokens)
        if normalised:
            self.normalised.add(node)

    def path(self, node: int) -> list[int]:
        nodes = []
        while node >= 0:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def visibility(self, size: int) -> np.ndarray:
        """Which nodes each node attends to: itself and its ancestors. Padding sees itself."""
        visible = np.eye(size, dtype=bool)
        visible[: self.n_context, : self.n_context] = np.tri(self.n_context, dtype=bool)
        for node in range(self.n_context, len(self)):
            if self.parents[node] >= 0:
                visible[node] |= visible[self.parents[node]]
        return visible


def plain_logits(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """``[position, token]``, from the model's own forward pass on one prompt."""
    placed = {name: value.to(model.device) for name, value in inputs.items()}
    try:
        return model(**placed, use_cache=False).logits[0]
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each architecture fails in its own way
        ((name, value),) = inputs.items()
        raise InputError(
            f"The model {model.name_or_path!r} loads, but fails on {value.shape[1]:,} tokens "
            f"given as {name}. {type(error).__name__}: {error}"
        ) from error


class Runner:
    """Answers what trees ask: packed where that is exact, else by one plain pass a prompt."""

    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config
        self.batch_tokens = _BATCH_TOKENS[model.device.type]
        self.packed_length: float = 0
        self._tokens_run = 0
        # Long rope turns every token at other frequencies once a prompt is longer than this.
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._switch = rope["original_max_position_embeddings"] if is_long else math.inf
        if config.model_type in PACKABLE:
            # Past these lengths, masks or rotary frequencies depend on the prompt as a whole.
            window = getattr(config, "sliding_window", None)
            limits = [config.max_position_embeddings, window, self._switch]
            self.packed_length = min(limit for limit in limits if limit)
            self._last = speed_up(model)

    @torch.inference_mode()
    def run(self, trees: Sequence[PromptTree]) -> list[Values]:
        values: list[Values] = [{} for _ in trees]
        packed = []
        for index, tree in enumerate(trees):
            if tree.asked and max(tree.positions) < self.packed_length:
                packed.append(index)
            else:
                values[index] = self._plain(tree)
        for batch in self._batches(trees, packed):
            for index, found in zip(batch, self._packed([trees[i] for i in batch]), strict=True):
                values[index] = found
        self._tokens_run += sum(map(len, trees))
        if self._tokens_run > _RELEASE_TOKENS:
            self._tokens_run = 0
            release_freed_memory()
        return values

    def _batches(self, trees: Sequence[PromptTree], indices: list[int]) -> Iterator[list[int]]:
        """Longest first, so that a batch holds trees of like size and little padding."""
        left = sorted(indices, key=lambda index: -len(trees[index]))
        while left:
            size = max(1, self.batch_tokens // len(trees[left[0]]))
            yield left[:size]
            left = left[size:]

    def _packed(self, trees: list[PromptTree]) -> list[Values]:
        device, size = self.model.device, len(trees[0])

        def padded(rows: Iterable[list[int]]) -> torch.Tensor:
            return torch.tensor([row + [0] * (size - len(row)) for row in rows], device=device)

        # Additive, since every attention implementation reads that kind of mask alike.
        visible = torch.from_numpy(np.stack([tree.visibility(size) for tree in trees])).to(device)
        mask = torch.zeros_like(visible, dtype=self.model.dtype)
        mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)
        reads = [(index, node) for index, tree in enumerate(trees) for node in tree.asked]
        rows = torch.tensor([index * size + node for index, node in reads], device=device)
        with self._last.only(rows):
            hidden = self.model.base_model(
                **self._inputs(padded(tree.tokens for tree in trees), trees),
                position_ids=padded(tree.positions for tree in trees),
                attention_mask=mask[:, None],
                use_cache=False,
            ).last_hidden_state
        # The read-out is float32 always: GPT-2's logits lie near -100, where bfloat16 steps by 0.5.
        hidden = hidden.flatten(0, 1)[rows].float()

        tokens = sorted({t for tree in trees for asked in tree.asked.values() for t in asked})
        logits = hidden @ self.model.get_output_embeddings().weight[tokens].float().T
        whole = [row for row, (index, node) in enumerate(reads) if node in trees[index].normalised]
        for start in range(0, len(whole), _VOCABULARY_ROWS):
            some = whole[start : start + _VOCABULARY_ROWS]
            logits[some] -= (hidden[some] @ self._vocabulary.T).logsumexp(-1, keepdim=True)

        column = {token: index for index, token in enumerate(tokens)}
        values: list[Values] = [{} for _ in trees]
        for (index, node), row in zip(reads, logits.tolist(), strict=True):
            values[index][node] = {token: row[column[token]] for token in trees[index].asked[node]}
        return values

    def _inputs(self, ids: torch.Tensor, trees: list[PromptTree]) -> dict[str, torch.Tensor]:
        if all(tree.vectors is None for tree in trees):
            return {"input_ids": ids}
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        for row, tokens, tree in zip(embedded, ids, trees, strict=True):
            if tree.vectors is not None:
                row[tokens < 0] = tree.vectors.to(row)[~tokens[tokens < 0]]
        return {"inputs_embeds": embedded}

    @cached_property
    def _vocabulary(self) -> torch.Tensor:
        return self.model.get_output_embeddings().weight.float()

    def _plain(self, tree: PromptTree) -> Values:
        values: Values = {}
        # Deepest first: one pass also answers every node on its way, on its side of the switch.
        for leaf in sorted(tree.asked, key=lambda node: -tree.positions[node]):
            if leaf in values:
                continue
            path = tree.path(leaf)
            ids = torch.tensor([[tree.tokens[node] for node in path]], device=self.model.device)
            logits = plain_logits(self.model, **self._inputs(ids, [tree]))
            for position, node in enumerate(path):
                alike = (position < self._switch) == (len(path) <= self._switch)
                if alike and node in tree.asked and node not in values:
                    asked = list(tree.asked[node])
                    found = logits[position].float().log_softmax(-1)[asked].tolist()
                    values[node] = dict(zip(asked, found, strict=True))
        return values
