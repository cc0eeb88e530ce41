"""Embedding text with a Hugging Face encoder, pooled as its sentence-transformers files say."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from isotropy_icl._devices import Device, resolve_device
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import InputError
from isotropy_icl.language.folders import locate
from isotropy_icl.language.pretrained import _loading, context_window, load_tokenizer

_BATCH_TOKENS = 4096

# From one text's [token, dim] to its vector, in the order in which several are joined.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(dim=0),
    "mean": lambda states: states.mean(dim=0),
    "mean_sqrt_len": lambda states: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": lambda states: _ramp(len(states)).to(states) @ states,
    "lasttoken": lambda states: states[-1],
}


@torch_defaults()
@torch.no_grad()
def embed(texts: list[str], name: str, device: Device = "auto") -> NDArray[np.float32]:
    """``[text, dim]``. A model that specifies no pooling gets the mean over its tokens."""
    target = resolve_device(device)
    name = locate(name)
    model = _load(name).to(target)
    with _loading(name):
        poolings, normalise = _pooling(name)
        tokens = _tokenise(texts, name, model.config)
    # Texts of one length go together, so nothing is padded.
    lengths = np.array([len(row) for row in tokens])
    vectors = {}
    with tqdm(total=len(texts), unit="text", disable=None, leave=False) as bar:
        for length in np.unique(lengths):
            alike = torch.from_numpy(np.flatnonzero(lengths == length))
            for batch in alike.split(max(1, _BATCH_TOKENS // int(length))):
                ids = torch.tensor([tokens[index] for index in batch], device=target)
                states = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state
                for index, own in zip(batch.tolist(), states.cpu(), strict=True):
                    vectors[index] = torch.cat([pool(own) for pool in poolings])
                bar.update(len(batch))
    stacked = torch.stack([vectors[index] for index in range(len(texts))])
    return (torch.nn.functional.normalize(stacked) if normalise else stacked).numpy()


def _ramp(length: int) -> Tensor:
    return torch.arange(1, length + 1) * 2 / (length * (length + 1))


def _load(name: str) -> Any:
    with _loading(name):
        loaded: Any = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    unused = ("pooler.", "decoder.") if hasattr(model, "encoder") else ("pooler.",)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(f"The model {name!r} lacks some of its weights, such as {missing[0]}.")
    model = (
        model.get_encoder() if hasattr(model, "encoder") and hasattr(model, "decoder") else model
    )
    if model.main_input_name != "input_ids" or hasattr(model, "vision_model"):
        raise InputError(f"The model {name!r} ({model.config.model_type}) is not a text encoder.")
    return model.eval()


def _settings(name: str, file: str) -> Any:
    path = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


def _pooling(name: str) -> tuple[list[Callable[[Tensor], Tensor]], bool]:
    """The ways to pool, and whether the result is scaled to unit length."""
    steps = {step["type"].split(".")[-1]: step["path"] for step in _settings(name, "modules.json")}
    if other := sorted(set(steps) - {"Transformer", "Pooling", "Normalize"}):
        raise InputError(
            f"The model {name!r} has a {other[0]} layer, which is not supported. Embed the text "
            "with sentence-transformers, and save the vectors in an .npz file."
        )
    if "Pooling" not in steps:
        return [_POOLINGS["mean"]], "Normalize" in steps
    config = _settings(name, f"{steps['Pooling']}/config.json")
    prompted = _settings(name, "config_sentence_transformers.json").get("default_prompt_name")
    if prompted and config.get("include_prompt") is False:
        raise InputError(
            f"The model {name!r} leaves its prompt out of the pooling, which is not supported. "
            "Embed the text with sentence-transformers, and save the vectors in an .npz file."
        )
    flags = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
    named = np.atleast_1d(config.get("pooling_mode") or []).tolist()
    modes = [mode.removesuffix("_tokens").removesuffix("_token") for mode in named or flags]
    modes = modes if named else [mode for mode in _POOLINGS if mode in modes]
    if not modes or not set(modes) <= set(_POOLINGS):
        raise InputError(f"The pooling of the model {name!r} is missing or unknown: {config}.")
    return [_POOLINGS[mode] for mode in modes], "Normalize" in steps


def _tokenise(texts: list[str], name: str, config: Any) -> list[list[int]]:
    tokenizer, own = load_tokenizer(name), _settings(name, "sentence_bert_config.json")
    prompts = _settings(name, "config_sentence_transformers.json")
    prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name")) or ""
    texts = [
        (prompt + text).lower() if own.get("do_lower_case") else prompt + text for text in texts
    ]
    window = min(tokenizer.model_max_length, context_window(config) or 10**6)
    limit = own.get("max_seq_length") or window
    tokens = tokenizer(texts)["input_ids"]
    if long := sum(len(row) > limit for row in tokens):
        warnings.warn(
            f"{long:,} of the texts were cut to the model's {limit} tokens.", stacklevel=1
        )
        tokens = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
    if [] in tokens:
        raise InputError(f"The model {name!r} finds no tokens in {texts[tokens.index([])]!r}.")
    return tokens
