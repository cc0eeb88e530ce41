"""Embedding text with sentence-transformers."""

import os
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.util import is_sentence_transformer_model

from isotropy_icl._devices import Device, resolve_device
from isotropy_icl.errors import InputError
from isotropy_icl.language.pretrained import load_tokenizer, loading, locate


def embed(texts: list[str], name: str, device: Device = "auto") -> NDArray[np.float32]:
    """``[text, dim]``. A model that specifies no pooling gets the mean over its tokens."""
    name, target = locate(name), str(resolve_device(device))
    with loading(name):
        model = SentenceTransformer(
            name, device=target, trust_remote_code=False, model_kwargs={"dtype": torch.float32}
        )
        if not is_sentence_transformer_model(name):
            model[1] = Pooling(model.get_embedding_dimension(), "mean")
        if model.transformers_model is not None:
            _prepare(model, name, texts)
    return model.encode(texts, show_progress_bar=os.isatty(2))


def _prepare(model: Any, name: str, texts: list[str]) -> None:
    """Catch what the library would pass over: random weights, an empty tokeniser, cut texts."""
    inner = model.transformers_model
    if inner.main_input_name != "input_ids":
        raise InputError(f"The model {name!r} ({inner.config.model_type}) is not a text encoder.")
    _, report = type(inner).from_pretrained(name, config=inner.config, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"The model {name!r} lacks some of its weights, such as {missing[0]}.")
    tokens, limit = load_tokenizer(name)(texts)["input_ids"], model.max_seq_length
    if long := sum(len(row) > limit for row in tokens):
        message = f"{long:,} of the texts were cut to the model's {limit} tokens."
        warnings.warn(message, stacklevel=1)
    # A model that continues text may have no padding token, or pad where it shifts positions.
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    model.tokenizer.padding_side = "right"
