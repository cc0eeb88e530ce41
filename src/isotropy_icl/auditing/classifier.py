"""A model, a prompt and a cure's offsets, as a classifier that can be saved."""

import codecs
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, FiniteFloat, ValidationError, model_validator
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from isotropy_icl._checks import Array
from isotropy_icl._devices import Device
from isotropy_icl._project import user_path
from isotropy_icl.auditing.prompt import Prompt
from isotropy_icl.auditing.scoring import Model, Scorer, best_labels, check_model, label_scores
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.language import folders
from isotropy_icl.language.model import LabelScorer, as_texts
from isotropy_icl.tables.cells import as_written, clean


class _Saved(BaseModel, extra="forbid", protected_namespaces=()):
    """A classifier's file."""

    format: Literal[1]
    model: str | None  # none for a user's own scorer, which a file cannot hold
    model_version: str | None
    dtype: str
    prompt: Prompt
    offsets: dict[str, FiniteFloat]

    @model_validator(mode="after")
    def _has_an_offset_for_each_label(self) -> Self:
        if set(self.offsets) != set(self.prompt.labels):
            raise ValueError("the offsets must name the prompt's labels")
        return self


class Classifier(ClassifierMixin, BaseEstimator):
    """Labels texts as an audit measured it: with the same model, prompt and cure.

    Take one from ``Audit.classifier`` or from `load_classifier`. It follows scikit-learn's
    conventions, and is already fitted. The model reads the prompt at the first call only.

    :ivar classes_: The labels, sorted. They name the columns of `predict_proba`.
    :ivar offsets: What is added to each label's log-probability.

    >>> import isotropy_icl as icl
    >>> import pandas as pd
    >>> texts = ["oak", "fern", "rose", "grass", "dog", "cow", "horse", "cat"]
    >>> table = pd.DataFrame({"text": texts, "label": ["plant"] * 4 + ["animal"] * 4})
    >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> found = icl.audit(table, model, {"plant": 2, "animal": 2}, encoder=None)  # doctest: +SKIP
    >>> found.classifier.predict(["tulip", "sheep"]).tolist()  # doctest: +SKIP
    ['plant', 'animal']
    """

    def __init__(self, scorer: Scorer, prompt: Prompt, offsets: dict[str, float]) -> None:
        self.scorer = scorer
        self.prompt = prompt
        self.offsets = offsets
        self.classes_ = np.array(sorted(prompt.labels))

    def fit(self, texts: object = None, labels: object = None) -> Self:
        """Changes nothing. Scikit-learn's tools ask for it."""
        return self

    def __sklearn_clone__(self) -> Self:
        """Shares the model, whose weights scikit-learn would copy for each fold."""
        return type(self)(self.scorer, self.prompt, dict(self.offsets))

    def predict(self, texts: Iterable[str]) -> NDArray[np.str_]:
        """The likeliest label of each text. A tie is settled by lot.

        :param texts: A list of texts, as they would stand in the audited table.
        :returns: One label for each text.
        """
        written = _as_audited(texts)
        answers = best_labels(self._cured_scores(written), written)
        return np.array(self.prompt.labels)[answers]

    def predict_proba(self, texts: Iterable[str]) -> Array:
        """The model's probabilities after the cure, scaled to sum to one over the labels.

        :param texts: A list of texts, as they would stand in the audited table.
        :returns: ``[text, class]``, with the classes in the order of ``classes_``.
        """
        scores = self._cured_scores(_as_audited(texts))
        columns = np.argsort(self.prompt.labels)
        finite = np.nan_to_num(scores)  # or labels that all have no chance would give NaN
        return softmax(finite[:, columns], axis=1)

    def score(
        self, texts: Iterable[str], labels: Iterable[object], sample_weight: ArrayLike | None = None
    ) -> float:
        """The share of the texts that get their label.

        :param texts: A list of texts, as they would stand in the audited table.
        :param labels: Their labels, as they would stand there. The number 1 is the class ``"1"``.
        :param sample_weight: Each text's weight. By default they are equal.
        :returns: The accuracy.
        """
        written = [clean(label) for label in labels]
        if written and set(written).isdisjoint(self.prompt.labels):  # such as codes for names
            raise unknown_name("label", written[0], self.prompt.labels)
        return float(super().score(texts, written, sample_weight))

    def _cured_scores(self, texts: list[str]) -> Array:
        offsets = [self.offsets[label] for label in self.prompt.labels]
        return label_scores(self.scorer, self.prompt, texts) + offsets

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prompt, the offsets and the model's name as JSON, for `load_classifier`.

        :param path: The file to write. It will hold the texts of the prompt's examples.
        """
        saved = _Saved(
            format=1,
            model=None,
            model_version=None,
            dtype="float32",
            prompt=self.prompt,
            offsets=self.offsets,
        )
        if isinstance(self.scorer, LabelScorer):
            saved.model = self.scorer.source
            saved.model_version = self.scorer.version
            saved.dtype = self.scorer.dtype
        user_path(path).write_text(saved.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return f"Classifier({len(self.prompt.examples)} examples, offsets={self.offsets})"


def load_classifier(
    path: str | os.PathLike[str], model: Model | None = None, device: Device = "auto"
) -> Classifier:
    """The classifier that ``audit --save`` or ``Classifier.save`` wrote.

    :param path: Its JSON file.
    :param model: Only if the model's folder has moved, or you audited a scorer of your own:
        that folder or that scorer.
    :param device: ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for CUDA where there is one.
    :returns: The classifier, with its model loaded. It warns if that model has changed since.

    >>> import isotropy_icl as icl
    >>> import pandas as pd, tempfile
    >>> texts = ["oak", "fern", "rose", "grass", "dog", "cow", "horse", "cat"]
    >>> table = pd.DataFrame({"text": texts, "label": ["plant"] * 4 + ["animal"] * 4})
    >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> found = icl.audit(table, model, {"plant": 2, "animal": 2}, encoder=None)  # doctest: +SKIP
    >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +SKIP
    ...     found.classifier.save(f"{folder}/words.json")
    ...     classifier = icl.load_classifier(f"{folder}/words.json")
    >>> classifier.predict(["sheep"]).tolist()  # doctest: +SKIP
    ['animal']
    """
    saved = _read(path)
    if model is None:
        model = _saved_model(saved, path)

    chat_template = saved.prompt.chat_template
    check_model(model, device, dtype=None, chat_template=False)
    if not isinstance(model, Scorer):
        model = LabelScorer(model, saved.dtype, device, chat_template)

    is_chatting = isinstance(model, LabelScorer) and model.chat_template
    if is_chatting != chat_template:
        raise InputError(f"{path} needs a LabelScorer with chat_template={chat_template}.")
    if isinstance(model, LabelScorer) and model.version != saved.model_version:
        warnings.warn(
            f"The model {model.name!r} is not the one that {path} was audited with, so the "
            "offsets may not suit it. Audit it again.",
            stacklevel=2,
        )
    return Classifier(model, saved.prompt, saved.offsets)


def _saved_model(saved: _Saved, path: str | os.PathLike[str]) -> str:
    if saved.model is None:
        raise InputError(f"{path} was made with a scorer of your own. Give that scorer as model.")
    if Path(saved.model).is_absolute() and not folders.is_folder(saved.model):
        raise InputError(
            f"{path} was made with the model in {saved.model!r}, and that folder is not there. "
            "Give its new place as model."
        )
    return saved.model


def _read(path: str | os.PathLike[str]) -> _Saved:
    content = user_path(path).read_bytes()
    content = content.removeprefix(codecs.BOM_UTF8)  # some editors add one
    try:
        return _Saved.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise InputError(
            f"{path} is not a classifier that this version of audit saves. "
            f"In {place}: {first['msg']}"
        ) from None


def _as_audited(texts: Iterable[str]) -> list[str]:
    """Tidied as a table's texts are when they are read."""
    return [as_written(text) for text in as_texts("texts", texts, "a text")]
