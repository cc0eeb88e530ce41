"""A loaded language model that scores and decodes labels behind many contexts at a time."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import Array, flag
from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.language import folders, pretrained
from isotropy_icl.language.chat import Conversation
from isotropy_icl.language.prompts import Encoder
from isotropy_icl.language.runner import Runner
from isotropy_icl.language.tree import Answer, PromptTree

# Attention costs the square of a tree's size, so one is closed this far beyond its context.
_BRANCH_TOKENS = 1024
# Where the context is computed only once, smaller trees are faster.
_RESUMED_BRANCH_TOKENS = 256

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")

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
        self.name = name
        self.dtype = dtype
        self.window = pretrained.context_window(config)
        self.encoder = Encoder(pretrained.load_tokenizer(name), chat_template)
        self.runner = Runner(pretrained.load_model(name, config, dtype, device))
        self.revision = pretrained.revision(name)
        self.table = self.runner.model.get_input_embeddings().get_parameter("weight")

    @torch_defaults()
    def centres(self, classes: Iterable[Sequence[str]]) -> Array:
        """Each class's mean input embedding, a word being the mean of its tokens."""
        return np.array([self._centre(words) for words in classes])

    def _centre(self, words: Sequence[str]) -> Array:
        word_tokens = self.encoder.word_tokens(words)
        self._require_known(*word_tokens)

        shares = []
        for tokens in word_tokens:
            shares += [1 / (len(tokens) * len(words)) for _ in tokens]
        weights = np.bincount(list(chain(*word_tokens)), shares)
        used = np.flatnonzero(weights)

        # Rounded alike at every precision, so that precision cannot change the subsets.
        embeddings = self.table[used].bfloat16()
        return weights[used] @ embeddings.cpu().double().numpy()

    @cached_property
    @torch_defaults()
    def embedding_moments(self) -> tuple[Array, float]:
        """The mean of the token embeddings, and their root-mean-square distance from it."""
        n_tokens = min(len(self.encoder.tokenizer), len(self.table))
        ids = torch.arange(n_tokens, device=self.table.device)
        layer = self.runner.model.get_input_embeddings()  # called: some models rescale their table

        variance, mean = torch.var_mean(layer(ids).float(), 0, correction=0)
        return mean.cpu().double().numpy(), float(variance.sum().sqrt())

    def score(
        self, context: str | Conversation, queries: Sequence[str], labels: Sequence[str]
    ) -> Array:
        """log P(label | context + query), as ``[query, label]``. The last context is kept."""
        trees = self._trees(context, queries, labels, _RESUMED_BRANCH_TOKENS, forks=False)
        scores: list[float] = []
        for tree in map(self.runner.resume, trees):
            scores += map(tree.score, chain(*tree.steps))
        return np.reshape(scores, (-1, len(labels)))

    def decode(self, prompts: Prompts, labels: Sequence[str]) -> list[Decoded]:
        """Decode each context's queries greedily, with only the labels' tokens allowed."""
        trees = chain.from_iterable(
            self._trees(context, queries, labels, _BRANCH_TOKENS, forks=True)
            for context, queries in prompts
        )
        answers = _answers(self.runner.run(trees))
        return [_as_arrays(list(islice(answers, len(queries)))) for _, queries in prompts]

    def predict(self, context: str, queries: Sequence[str], labels: Sequence[str]) -> Decoded:
        """`decode` for one context, which is kept for the next call."""
        trees = self._trees(context, queries, labels, _RESUMED_BRANCH_TOKENS, forks=True)
        return _as_arrays(list(_answers(map(self.runner.resume, trees))))

    def _trees(
        self,
        context: str | Conversation,
        texts: Sequence[str],
        labels: Sequence[str],
        branch_tokens: int,
        forks: bool,
    ) -> Iterator[PromptTree]:
        tree = None
        queries = self.encoder.encode(context, texts, labels)
        for text, query in zip(texts, queries, strict=True):
            what = f"The prompt with the query {reprlib.repr(text)}"
            pretrained.require_room(self.name, self.window, query.length, what)
            self._require_known(query.context, *query.labelled)

            if tree is None:
                tree = PromptTree(query.context)
            tree.add(query, labels, forks)
            if len(tree) >= tree.n_context + branch_tokens:
                yield tree
                tree = None

        if tree is not None:
            yield tree

    def _require_known(self, *texts: list[int]) -> None:
        """On a GPU, a token beyond the table would end the process's use of the device."""
        token = max(chain(*texts), default=0)
        if token >= len(self.table):
            raise InputError(
                f"The model {self.name!r} has no embedding for its tokeniser's "
                f"{self.encoder.tokenizer.decode([token])!r}. After adding tokens, call "
                "resize_token_embeddings and save the model again."
            )


def _answers(trees: Iterable[PromptTree]) -> Iterator[Answer]:
    for tree in trees:
        yield from map(tree.decode, tree.steps)


def _as_arrays(answers: list[Answer]) -> Decoded:
    predicted = np.array([answer.label for answer in answers], dtype=np.int64)
    log_probs = np.array([answer.log_probs for answer in answers])
    return Decoded(predicted, log_probs)


_held: dict[tuple[object, ...], LanguageModel] = {}


def held_model(
    unit: folders.Planned, dtype: str, device: Device, chat_template: bool = False
) -> LanguageModel:
    """A unit's model, as it was when the unit was planned. A worker holds one at a time."""
    key = (unit.model, unit.fingerprint, dtype, device, chat_template)
    if key not in _held:
        _held.clear()
        if folders.fingerprint(unit.model) != unit.fingerprint:
            raise InputError(
                f"The folder {unit.model!r} is missing, or its fingerprint has changed."
            )
        _held[key] = LanguageModel(unit.model, dtype, device, chat_template)
    return _held[key]


class LabelScorer:
    """Asks a causal language model which label follows each query, behind a shared context.

    Text is used as given, so a label usually starts with a space. A special token's name, such as
    ``<|endoftext|>``, is read as plain text. The queries do not see one another. The context is
    computed once, and again only when a call brings another. A prompt beyond the model's window is
    refused, never cut.

    :param model: A name on Hugging Face, or a folder that ``save_pretrained`` wrote.
    :param dtype: ``float32``, ``bfloat16`` or ``float16``. A CPU uses float32 in place of float16,
        and in place of bfloat16 if its hardware lacks that.
    :param device: ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for CUDA where there is one.
    :param chat_template: Make the context the user's turn, and the query the start of the reply.

    >>> import isotropy_icl as icl
    >>> scorer = icl.LabelScorer("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> context = "oak -> plant\\ncolt -> animal\\ncow -> animal\\nfern -> plant\\n"
    >>> labels = [" plant", " animal"]
    >>> scorer.predict(context, ["tree ->", "dog ->"], labels).tolist()  # doctest: +SKIP
    [0, 1]
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: str = "float32",
        device: Device = "cpu",
        chat_template: bool = False,
    ) -> None:
        self.name = str(model)
        self.device = resolve_device(device)
        self.chat_template = flag("chat_template", chat_template)
        self.dtype = str(dtype).removeprefix("torch.")
        if self.device.type == "cpu":
            self.dtype = pretrained.fast_dtype(self.dtype, self.device)

        with pretrained.enough_memory(self.name):
            self._model = LanguageModel(self.name, self.dtype, self.device, self.chat_template)
        self.encoder = self._model.encoder

        # Noted now: by the time a classifier is saved, the folder may have moved or been retrained.
        self.source = folders.absolute(self.name)
        self.version = folders.fingerprint(self.name) or self._model.revision

    def score(
        self, context: str | Conversation, queries: Iterable[str], labels: Iterable[str]
    ) -> Array:
        """How likely the model finds each label, after the context and each query.

        The three texts are tokenised as one. A token that spans the join of query and label
        counts as the label's.

        :param context: What stands before every query: usually, the examples.
        :param queries: The texts to ask about, each written up to where its label would begin.
        :param labels: The continuations to score.
        :returns: log P(label | context + query), as ``[query, label]``.
        """
        queries, labels = _checked(context, queries, labels)
        with pretrained.enough_memory(self.name):
            return self._model.score(context, queries, labels)

    def predict(
        self, context: str, queries: Iterable[str], labels: Iterable[str]
    ) -> NDArray[np.int64]:
        """Greedy decoding, with only the labels' tokens allowed.

        With labels of one token this is the highest score. Where a label is the beginning of
        another, ending there gets the probability of all the tokens that do not go on.

        :param context: What stands before every query: usually, the examples.
        :param queries: The texts to ask about, each written up to where its label would begin.
        :param labels: The continuations to choose from.
        :returns: For each query, the index of its label.
        """
        queries, labels = _checked(context, queries, labels)
        with pretrained.enough_memory(self.name):
            return self._model.predict(context, queries, labels).predicted


def as_texts(name: str, texts: Iterable[str], one: str) -> list[str]:
    """A user's list of strings, such as ``queries``, each of which is ``one``, such as a query."""
    # A set has no order, and a table or a dictionary would yield its keys.
    is_flat = isinstance(texts, Iterable) and getattr(texts, "ndim", 1) == 1
    if not is_flat or isinstance(texts, str | set | Mapping):
        raise InputError(f"{name} must be a list of strings, not {reprlib.repr(texts)}.")

    listed = list(texts)
    for text in listed:
        check_text(one, text)
    return listed


def check_text(name: str, text: object) -> None:
    """Refuse what a tokeniser cannot read."""
    if not isinstance(text, str):
        raise InputError(f"{name} must be one string, not {reprlib.repr(text)}.")
    if half := _HALF_A_CHARACTER.search(text):
        raise InputError(
            f"In {name}, {reprlib.repr(text)}, {half[0]!r} is half of a character, such as an "
            "emoji. Remove it, or check the encoding."
        )


def _checked(
    context: object, queries: Iterable[str], labels: Iterable[str]
) -> tuple[list[str], list[str]]:
    if not isinstance(context, Conversation):
        check_text("context", context)

    queries = as_texts("queries", queries, "a query")
    labels = as_texts("labels", labels, "a label")
    if not labels:
        raise InputError("labels is empty. Give one or more.")
    return queries, labels
