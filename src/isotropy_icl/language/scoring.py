"""The public face of label scoring."""

import os
import reprlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import Array, flag
from isotropy_icl._devices import Device
from isotropy_icl.errors import InputError
from isotropy_icl.language.model import LanguageModel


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
        dtype: ``float32``, ``bfloat16`` or ``float16``.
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
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a name or a folder, not {reprlib.repr(model)}.")
        if not isinstance(dtype, str | torch.dtype):
            raise InputError(f"dtype must name a precision, not {reprlib.repr(dtype)}.")
        precision = str(dtype).removeprefix("torch.")
        as_chat = flag("chat_template", chat_template)
        self._model = LanguageModel(os.fsdecode(model), precision, device, as_chat)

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
    context = _text("context", context)
    queries, labels = _strings("queries", queries), _strings("labels", labels)
    if not labels or "" in labels:
        raise InputError(f"labels must be one or more non-empty strings, not {labels!r}.")
    return context, queries, labels


def _strings(name: str, values: Iterable[str]) -> list[str]:
    # A set has no order, and a table would yield its column names.
    flat = isinstance(values, Iterable) and getattr(values, "ndim", 1) == 1
    if isinstance(values, str | set | frozenset) or not flat:
        raise InputError(f"{name} must be a list of strings, not {reprlib.repr(values)}.")
    return [_text(f"{name}[{index}]", value) for index, value in enumerate(values)]


def _text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be one string, not {reprlib.repr(value)}.")
    try:
        return value.encode().decode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds {value[error.start]!r}, which is no character.") from None
