"""A loaded language model that scores and decodes labels behind many contexts at a time."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import Array, flag
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.language import pretrained
from isotropy_icl.language.prompts import Encoder
from isotropy_icl.language.tree import PromptTree, Runner

# Attention costs the square of a tree's size, so one is closed this far beyond its context.
_BRANCH_TOKENS = 1024

Prompts = Sequence[tuple[str, Sequence[str]]]  # each context with its queries


class Decoded(NamedTuple):
    """Constrained decoding of one context's queries."""

    predicted: NDArray[np.int64]  # [query]
    log_probs: Array  # [query, label], of sampling each label under the constraint


class LanguageModel:
    """What ``LabelScorer`` and the experiments share."""

    @torch_defaults()
    def __init__(self, name: str, dtype: str, device: Device, chat_template: bool) -> None:
        config = pretrained.load_config(name)
        self.name, self.dtype = name, dtype
        self.window = pretrained.context_window(config)
        self.encoder = Encoder(pretrained.load_tokenizer(name), chat_template)
        self.runner = Runner(pretrained.load_model(name, config, dtype, device))
        self.revision = pretrained.revision(name)
        self.table = self.runner.model.get_input_embeddings().weight

    @torch_defaults()
    def centres(self, classes: Iterable[Sequence[str]]) -> Array:
        """Each class's mean input embedding, a word being the mean of its tokens."""
        centres = []
        for words in classes:
            split = self.encoder.word_tokens(words)
            self._require_known(*split)
            shares = [1 / (len(tokens) * len(split)) for tokens in split for _ in tokens]
            weights = np.bincount(list(chain(*split)), shares)
            (used,) = weights.nonzero()
            # Rounded alike at every precision, so that precision cannot change the subsets.
            centres.append(weights[used] @ self.table[used].bfloat16().cpu().double().numpy())
        return np.array(centres)

    @cached_property
    @torch_defaults()
    def embedding_moments(self) -> tuple[Array, float]:
        """The mean of the token embeddings, and their root-mean-square distance from it."""
        layer = self.runner.model.get_input_embeddings()  # called: some models rescale their table
        ids = torch.arange(min(len(self.encoder.tokenizer), len(self.table)))
        variance, mean = torch.var_mean(layer(ids.to(self.table.device)).float(), 0, correction=0)
        return mean.cpu().double().numpy(), float(variance.sum().sqrt())

    def score(self, context: str, queries: Sequence[str], labels: Sequence[str]) -> Array:
        """log P(label | context + query), as ``[query, label]``."""
        scores = [
            sum(tree.log_probs[node][token] for node, token in steps)
            for tree in self.runner.run(self._trees([(context, queries)], labels, forks=False))
            for steps in chain(*tree.steps)
        ]
        return np.reshape(scores, (-1, len(labels)))

    def decode(self, prompts: Prompts, labels: Sequence[str]) -> list[Decoded]:
        """Decode each context's queries greedily, with only the labels' tokens allowed."""
        trees = self.runner.run(self._trees(prompts, labels, forks=True))
        answers = (tree.decode(steps) for tree in trees for steps in tree.steps)
        decoded = []
        for _, queries in prompts:
            rows = list(islice(answers, len(queries)))
            predicted = np.array([label for label, _ in rows], dtype=np.int64)
            decoded.append(Decoded(predicted, np.array([row for _, row in rows])))
        return decoded

    def _trees(self, prompts: Prompts, labels: Sequence[str], forks: bool) -> Iterator[PromptTree]:
        for context, texts in prompts:
            tree = None
            for index, query in enumerate(self.encoder.encode(context, texts, labels)):
                what = f"The prompt with the query {reprlib.repr(texts[index])}"
                pretrained.require_room(self.name, self.window, query.length, what)
                self._require_known(query.context, *query.labelled)
                tree = PromptTree(query.context) if tree is None else tree
                tree.add(query, labels, forks)
                if index == len(texts) - 1 or len(tree) >= len(query.context) + _BRANCH_TOKENS:
                    yield tree
                    tree = None

    def _require_known(self, *texts: list[int]) -> None:
        """On a GPU, a token beyond the table would end the process's use of the device."""
        if (token := max(chain(*texts), default=0)) >= len(self.table):
            raise InputError(
                f"The model {self.name!r} has no embedding for its tokeniser's "
                f"{self.encoder.tokenizer.decode([token])!r}. After adding tokens, call "
                "resize_token_embeddings and save the model again."
            )


_held: dict[tuple[object, ...], LanguageModel] = {}


def held_model(unit: Any, dtype: str, device: Device, chat_template: bool = False) -> LanguageModel:
    """A unit's model, as it was when the unit was planned. A worker holds one at a time."""
    name, planned = unit.model, unit.fingerprint
    if (key := (name, planned, dtype, device, chat_template)) not in _held:
        _held.clear()
        if pretrained.fingerprint(name) != planned:
            raise InputError(f"The folder {name!r} is missing, or its fingerprint has changed.")
        _held[key] = LanguageModel(name, dtype, device, chat_template)
    return _held[key]


class LabelScorer:
    """Asks a causal language model which label follows each query, behind a shared context.

    Text is used as given, so a label usually starts with a space::

        scorer = LabelScorer("HuggingFaceTB/SmolLM2-135M-Instruct")
        context = "herb -> plant\\ncolt -> animal\\n"
        scorer.predict(context, ["vine ->", "hen ->"], [" plant", " animal"])

    The context is computed once for every thousand or so tokens of queries, not once a query.
    The queries do not see one another. A prompt beyond the model's window is refused, never cut.

    Args:
        model: A name on Hugging Face, or a folder that ``save_pretrained`` wrote.
        dtype: ``float32``, ``bfloat16`` or ``float16``. A CPU uses float32 for what it emulates.
        device: ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for CUDA where there is one.
        chat_template: Make the context the user's turn, and the query the start of the reply.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: str = "float32",
        device: Device = "cpu",
        chat_template: bool = False,
    ) -> None:
        target, precision = resolve_device(device), str(dtype).removeprefix("torch.")
        if target.type == "cpu":
            precision = pretrained.fast_dtype(precision, target)
        as_chat = flag("chat_template", chat_template)
        self._model = LanguageModel(str(model), precision, target, as_chat)

    def score(self, context: str, queries: Iterable[str], labels: Iterable[str]) -> Array:
        """log P(label | context + query), as ``[query, label]``.

        The three texts are tokenised as one. A token that spans the join of query and label
        counts as the label's.
        """
        return self._model.score(*_checked(context, queries, labels))

    def predict(
        self, context: str, queries: Iterable[str], labels: Iterable[str]
    ) -> NDArray[np.int64]:
        """Each query's label index, by greedy decoding with only the labels' tokens allowed.

        With labels of one token this is the highest score. Where a label is the beginning of
        another, ending there gets the probability of all the tokens that do not go on.
        """
        context, queries, labels = _checked(context, queries, labels)
        return self._model.decode([(context, queries)], labels)[0].predicted


def _checked(
    context: str, queries: Iterable[str], labels: Iterable[str]
) -> tuple[str, list[str], list[str]]:
    for name, texts in (("queries", queries), ("labels", labels)):
        # A set has no order, and a table would yield its column names.
        if isinstance(texts, str | set) or getattr(texts, "ndim", 1) != 1:
            raise InputError(f"{name} must be a list of strings, not {reprlib.repr(texts)}.")
    queries, labels = list(queries), list(labels)
    for name, texts in (("context", [context]), ("a query", queries), ("a label", labels)):
        if odd := [text for text in texts if not isinstance(text, str)]:
            raise InputError(f"{name} must be one string, not {reprlib.repr(odd[0])}.")
    if not labels:
        raise InputError("labels is empty. Give one or more.")
    return context, queries, labels
