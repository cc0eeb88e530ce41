"""A loaded language model that scores and decodes labels behind many contexts at a time."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotropy_icl._checks import Array
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.language import pretrained
from isotropy_icl.language.decoding import Steps, constrain, decoding_steps, scoring_steps
from isotropy_icl.language.forward import PromptTree, Runner, Values
from isotropy_icl.language.kernels import release_freed_memory
from isotropy_icl.language.tokens import Encoder

# Memory does not grow with the number of prompts: a tree is closed at this many tokens beyond its
# context, and trees are run as soon as they hold this many tokens together: 8 batches on a GPU.
_BRANCH_TOKENS = 1024
_PENDING_TOKENS = 131_072

Prompts = Sequence[tuple[str, Sequence[str]]]  # each context with its queries


class Decoded(NamedTuple):
    """Constrained decoding of one context's queries."""

    predicted: NDArray[np.int64]  # [query]
    log_probs: Array  # [query, label], of sampling each label under the constraint


class LanguageModel:
    """What ``LabelScorer`` and the experiment share."""

    @torch_defaults()
    def __init__(self, name: str, dtype: str, device: Device, chat_template: bool) -> None:
        self.name, self.dtype = name, dtype
        target = resolve_device(device)
        config = pretrained.load_config(name)
        self.window = pretrained.context_window(config)
        self.encoder = Encoder(pretrained.load_tokenizer(name), chat_template)
        release_freed_memory()  # of any model before this one
        self.runner = Runner(pretrained.load_model(name, config, dtype, target))
        self.revision = pretrained.revision(name)

    @torch_defaults()
    def centres(self, classes: Iterable[Sequence[str]]) -> Array:
        """Each class's mean input embedding, a word being the mean of its tokens."""
        table = self.runner.model.get_input_embeddings().weight
        centres = []
        for words in classes:
            split = self.encoder.word_tokens(words)
            shares = [1 / (len(tokens) * len(split)) for tokens in split for _ in tokens]
            weights = np.bincount([token for tokens in split for token in tokens], shares)
            (used,) = weights.nonzero()
            self._require_known(int(used.max(initial=0)))
            # Rounded alike at every precision, so that precision cannot change the subsets.
            centres.append(weights[used] @ table[used].bfloat16().cpu().double().numpy())
        return np.array(centres)

    def score(self, context: str, queries: Sequence[str], labels: Sequence[str]) -> Array:
        rows = [
            [sum(values[node][token] for node, token in steps) for steps in choices]
            for values, choices in self._answers([(context, queries)], labels, decoding=False)
        ]
        return np.array(rows, dtype=np.float64).reshape(len(queries), len(labels))

    def decode(self, prompts: Prompts, labels: Sequence[str]) -> list[Decoded]:
        """Decode each context's queries greedily, with only the labels' tokens allowed."""
        answers = self._answers(prompts, labels, decoding=True)
        decoded = []
        for _, queries in prompts:
            rows = [constrain(*next(answers)) for _ in queries]
            predicted = np.array([label for label, _ in rows], dtype=np.int64)
            log_probs = np.array([row for _, row in rows]).reshape(len(queries), len(labels))
            decoded.append(Decoded(predicted, log_probs))
        return decoded

    def _answers(
        self, prompts: Prompts, labels: Sequence[str], decoding: bool
    ) -> Iterator[tuple[Values, list[Steps]]]:
        """For each query in turn, the model's values and its labels' steps through them."""
        add_steps = decoding_steps if decoding else scoring_steps
        trees: list[PromptTree] = []
        pending: list[tuple[int, list[Steps]]] = []
        for context, queries in prompts:
            for index, query in enumerate(self.encoder.encode(context, queries, labels)):
                if self.window and query.length > self.window:
                    raise InputError(
                        f"The prompt with the query {reprlib.repr(queries[index])} has "
                        f"{query.length:,} tokens, but the window of {self.name!r} is "
                        f"{self.window:,}. Shorten it: cutting it would change the label counts."
                    )
                if index == 0 or len(trees[-1]) - len(query.context) >= _BRANCH_TOKENS:
                    if sum(map(len, trees)) >= _PENDING_TOKENS:
                        yield from self._run(trees, pending)
                        trees, pending = [], []
                    trees.append(PromptTree(query.context))
                pending.append((len(trees) - 1, add_steps(trees[-1], query, labels)))
        yield from self._run(trees, pending)

    def _run(
        self, trees: list[PromptTree], pending: list[tuple[int, list[Steps]]]
    ) -> Iterator[tuple[Values, list[Steps]]]:
        values = self.values(trees)
        return ((values[index], choices) for index, choices in pending)

    @torch_defaults()
    def values(self, trees: Sequence[PromptTree]) -> list[Values]:
        """What each tree asks."""
        for tree in trees:
            self._require_known(max(chain(tree.tokens, *tree.asked.values()), default=0))
        values = self.runner.run(trees)
        found = [value for tree in values for node in tree.values() for value in node.values()]
        if not np.isfinite(found).all():
            raise IclError(
                f"The model {self.name!r} gave logits that are not finite in {self.dtype}. "
                "Try float32, and check its weights."
            )
        return values

    def _require_known(self, token: int) -> None:
        """On a GPU, a token beyond the table would end the process's use of the device."""
        n_known = len(self.runner.model.get_input_embeddings().weight)
        if token >= n_known:
            raise InputError(
                f"The tokeniser of {self.name!r} gives {self.encoder.tokenizer.decode([token])!r} "
                f"the number {token:,}, but the model has only {n_known:,} embeddings. After "
                "adding tokens, call resize_token_embeddings and save the model again."
            )
