"""Prompts of the form ``vector -> A``, whose vectors go in where a word's embedding would."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import Array
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.language.forward import PromptTree
from isotropy_icl.language.model import LanguageModel
from isotropy_icl.language.tokens import Encoder, common_prefix

_ROWS_AT_ONCE = 4096


class VectorPrompt(NamedTuple):
    """Examples, and the queries that share them. Vectors are input embeddings."""

    examples: Array  # [example, width]
    letters: NDArray[np.int64]  # [example], 0 for A
    queries: Array  # [query, width]


class Lines:
    """The real tokens around the vectors."""

    def __init__(self, encoder: Encoder, n_letters: int) -> None:
        letters = ascii_uppercase[:n_letters]
        line_break, *self.endings = encoder.tokens_after(
            "a", ["\n", *(f" -> {letter}\n" for letter in letters)]
        )
        # Models park attention on their first token, so it should not be an example.
        self.opening = encoder.start + line_break
        shared = min(common_prefix(self.endings[0], ending) for ending in self.endings)
        self.arrow = self.endings[0][:shared]
        self.answers = [token for ending in self.endings for token in ending[shared : shared + 1]]
        if len(set(self.answers)) < n_letters:
            raise InputError(
                f"The tokeniser of {encoder.tokenizer.name_or_path!r} has no token of its own for "
                f"each of the labels A to {letters[-1]}."
            )

    def length(self, n_examples: int) -> int:
        """The most tokens in a prompt with one query."""
        line = 1 + max(map(len, self.endings))
        return len(self.opening) + n_examples * line + 1 + len(self.arrow)

    def tree(self, prompt: VectorPrompt) -> PromptTree:
        """The examples, and a branch for each query that asks about every letter."""
        lines = ([~row, *self.endings[letter]] for row, letter in enumerate(prompt.letters))
        tree = PromptTree([*self.opening, *(token for line in lines for token in line)])
        tree.vectors = torch.from_numpy(np.concatenate([prompt.examples, prompt.queries]))
        for row in range(len(prompt.examples), len(tree.vectors)):
            node = tree.extend(tree.n_context - 1, [~row, *self.arrow])
            tree.ask(node, self.answers, normalised=False)
        return tree


@torch_defaults()
def embedding_moments(model: LanguageModel) -> tuple[Array, float]:
    """The mean of the token embeddings, and their root-mean-square distance from it."""
    network = model.runner.model
    layer = network.get_input_embeddings()  # called, not read: some models rescale their table
    n_tokens = min(len(model.encoder.tokenizer), len(layer.weight))
    total, squares = np.zeros(layer.weight.shape[1]), 0.0
    for ids in torch.arange(n_tokens, device=network.device).split(_ROWS_AT_ONCE):
        rows = layer(ids).cpu().double().numpy()
        total, squares = total + rows.sum(axis=0), squares + np.square(rows).sum()
    mean = total / n_tokens
    return mean, float(np.sqrt(squares / n_tokens - mean @ mean))


def letter_logits(model: LanguageModel, lines: Lines, prompts: Sequence[VectorPrompt]) -> Array:
    """``[prompt, query, letter]``, each query's up to a constant."""
    trees = [lines.tree(prompt) for prompt in prompts]
    return np.array(
        [
            [[values[node][token] for token in lines.answers] for node in tree.asked]
            for tree, values in zip(trees, model.values(trees), strict=True)
        ]
    )
