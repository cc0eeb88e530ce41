"""Running a model on a tree of prompts, so that a shared beginning is computed once."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.language.pretrained import plain_logits
from isotropy_icl.language.prompts import Query, common_prefix

# Architectures whose tokens meet only in masked attention, that place them by ``position_ids``,
# and whose logits are a linear map of the last hidden state. Each is tested against the plain path.
PACKABLE = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo", "phi3", "qwen2", "qwen3")

_VOCABULARY_ROWS = 128
_END = -1  # the choice to stop, for a label that is the beginning of another

# A label's steps: each node at which a choice is made, and the token that the label takes there.
Steps = list[tuple[int, int]]


class PromptTree:
    """Prompts merged where they begin alike. Node ``i`` is a token; the context's come first."""

    def __init__(self, context: Sequence[int], vectors: np.ndarray | None = None) -> None:
        self.vectors = vectors  # input embeddings: the token ~i stands for row i
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self.steps: list[list[Steps]] = []  # [query][label]
        self.log_probs: dict[int, dict[int, float]] = {}  # [node][next token], NaN until it is run
        self._children: dict[tuple[int, int], int] = {}
        self.extend(-1, context)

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

    def add(self, query: Query, labels: Sequence[str], forks: bool) -> None:
        """Ask about every token of each label or, to decode, only the ``forks`` where they part."""
        sequences = [(*tokens, _END) for tokens in query.labelled]
        starts = {own[: i + 1] for own in sequences for i in range(len(own))}
        n_ways = Counter(start[:-1] for start in starts)
        self.steps.append([])
        for label, own in zip(labels, sequences, strict=True):
            asked: Sequence[int] = range(common_prefix(query.prompt, own), len(own) - 1)
            if not asked or (forks and sequences.count(own) > 1):
                raise InputError(f"The label {label!r} has no tokens, or the same as another.")
            if forks:
                asked = [i for i in range(len(own)) if n_ways[own[:i]] > 1]
            steps = [(self.extend(query.kept - 1, own[:i]), own[i]) for i in asked]
            self.steps[-1].append(steps)
            for node, token in steps:
                if node < 0:
                    raise InputError("No token comes before the label. Give a context or a query.")
                if token != _END:
                    self.log_probs.setdefault(node, {})[token] = math.nan

    def decode(self, labels: list[Steps]) -> tuple[int, list[float]]:
        """The label that greedy decoding ends in, and each label's constrained log-probability."""
        forks: dict[int, dict[int, float]] = {}
        for steps in labels:
            for node, token in steps:
                forks.setdefault(node, {})[token] = self.log_probs[node].get(token, -math.inf)
        for ways in forks.values():
            if _END in ways:  # it gets the probability of all the tokens that do not go on
                ways[_END] = math.log(max(1 - sum(map(math.exp, ways.values())), 1e-12))
        best = {node: max(ways, key=ways.__getitem__) for node, ways in forks.items()}
        total = {node: np.logaddexp.reduce(list(ways.values())) for node, ways in forks.items()}
        greedy = [all(best[node] == token for node, token in steps) for steps in labels]
        return greedy.index(True), [
            sum(forks[node][token] - total[node] for node, token in steps) for steps in labels
        ]

    def visibility(self, size: int) -> np.ndarray:
        """Which nodes each node attends to: itself and its ancestors. Padding sees itself."""
        visible = np.eye(size, dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        return visible

    def answer(self, node: int, logits: torch.Tensor) -> None:
        """Fill in what is asked after a node, from the logits of the whole vocabulary."""
        asked = list(self.log_probs[node])
        found = logits.float().log_softmax(-1)[asked].tolist()
        if not all(map(math.isfinite, found)):
            raise InputError("The model's logits are not finite. Try float32, or other weights.")
        self.log_probs[node] = dict(zip(asked, found, strict=True))


class _OneDnn(torch.overrides.TorchFunctionMode):
    """Takes linear layers through oneDNN. On AMD's CPUs, float32 is otherwise half as fast."""

    def __torch_function__(self, call: Any, _: Any, given: Any = (), options: Any = None) -> Any:
        if call is torch.addmm:  # GPT-2's layers
            call, given = F.linear, (given[1], given[2].T, given[0])
        if call is F.linear:
            return call(given[0].to_mkldnn(), *given[1:]).to_dense()
        return call(*given, **options or {})


class Runner:
    """Answers what trees ask: packed where that is exact, else by one plain pass a prompt."""

    def __init__(self, model: Any) -> None:
        self.model, config = model, model.config
        self.batch_tokens = 1024 if model.device.type == "cpu" else 16_384
        # Long rope turns every token at other frequencies once a prompt is longer than this.
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._switch = rope["original_max_position_embeddings"] if is_long else math.inf
        self._packed_length: float = 0
        if config.model_type in PACKABLE:
            # Past these lengths, masks or rotary frequencies depend on the prompt as a whole.
            window = getattr(config, "sliding_window", None) or math.inf
            self._packed_length = min(config.max_position_embeddings, window, self._switch)
            # Always float32: GPT-2's logits lie near -100, where bfloat16 steps by 0.5.
            self._read_out = model.get_output_embeddings().weight.float()

    def run(self, trees: Iterable[PromptTree]) -> Iterator[PromptTree]:
        """Each tree in turn, answered. Only a batch of them is held at a time."""
        batch: list[PromptTree] = []
        for tree in trees:
            if (len(batch) + 1) * max(map(len, [tree, *batch])) > self.batch_tokens:
                yield from self._answer(batch)
                batch = []
            batch.append(tree)
        yield from self._answer(batch)

    @torch_defaults()
    @torch.inference_mode()
    def _answer(self, trees: list[PromptTree]) -> list[PromptTree]:
        if trees and all(t.log_probs and max(t.positions) < self._packed_length for t in trees):
            slow = (self.model.device.type, self.model.dtype) == ("cpu", torch.float32)
            with _OneDnn() if slow and torch.backends.mkldnn.is_available() else nullcontext():
                self._packed(trees)
        else:
            for tree in trees:
                self._plain(tree)
        return trees

    def _packed(self, trees: list[PromptTree]) -> None:
        # Rounded up, since oneDNN keeps a kernel for each shape, and memory would grow for hours.
        device, size = self.model.device, 16 * math.ceil(max(map(len, trees)) / 16)

        def padded(rows: Iterable[list[int]]) -> torch.Tensor:
            return torch.tensor([row + [0] * (size - len(row)) for row in rows], device=device)

        # Additive, since every attention implementation reads that kind of mask alike.
        visible = torch.from_numpy(np.stack([tree.visibility(size) for tree in trees])).to(device)
        mask = torch.zeros_like(visible, dtype=self.model.dtype)
        hidden = self.model.base_model(
            **self._inputs(padded(tree.tokens for tree in trees), trees),
            position_ids=padded(tree.positions for tree in trees),
            attention_mask=mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)[:, None],
            use_cache=False,
        ).last_hidden_state
        reads = [(row, node) for row, tree in enumerate(trees) for node in tree.log_probs]
        for some in torch.tensor(reads).split(_VOCABULARY_ROWS):
            logits = F.linear(hidden[some[:, 0], some[:, 1]].float(), self._read_out)
            for (row, node), own in zip(some.tolist(), logits, strict=True):
                trees[row].answer(node, own)

    def _plain(self, tree: PromptTree) -> None:
        visible, left = tree.visibility(len(tree)), set(tree.log_probs)
        while left:
            # Deepest first: one pass also answers every node on its way, on its side of the switch.
            path = visible[max(left, key=tree.positions.__getitem__)].nonzero()[0].tolist()
            ids = torch.tensor([[tree.tokens[node] for node in path]], device=self.model.device)
            logits = plain_logits(self.model, **self._inputs(ids, [tree]))
            for position, node in enumerate(path):
                if node in left and (position < self._switch) == (len(path) <= self._switch):
                    tree.answer(node, logits[position])
                    left.remove(node)

    def _inputs(self, ids: torch.Tensor, trees: list[PromptTree]) -> dict[str, torch.Tensor]:
        if ids.min() >= 0:
            return {"input_ids": ids}
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        for row, tokens, tree in zip(embedded, ids, trees, strict=True):
            row[tokens < 0] = torch.as_tensor(tree.vectors).to(row)[~tokens[tokens < 0]]
        return {"inputs_embeds": embedded}
