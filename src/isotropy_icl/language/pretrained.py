"""Loading a language model or a text encoder by name or from a folder, or saying why that failed.

Importing transformers takes seconds and reading records needs none of it, so it is imported late.
"""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._devices import Device, fastest_dtype, resolve_device
from isotropy_icl.errors import IclError, InputError, unknown_name

_DTYPES = ("float32", "bfloat16", "float16")
# These decide the scores. A training log or a README beside them does not.
_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".tiktoken")
_MERGE = "Merge it into its base model with peft's merge_and_unload, and save that in a new folder."
_NOT_CAUSAL = (
    "The model {!r} is not a causal language model: it is an encoder, or has bidirectional "
    "attention. Choose one that continues text, such as 'openai-community/gpt2'."
)

# Pathlib would raise for ``~old`` and for a very long name, and take "" for this folder.
_locate, _is_dir = os.path.expanduser, os.path.isdir


def fingerprint(name: str) -> str | None:
    """A digest of a model folder, so that retraining in place is not taken for the same model."""
    if not _is_dir(_locate(name)):
        return None
    digest = hashlib.sha256()
    try:
        for path in sorted(Path(_locate(name)).iterdir()):
            if path.is_file() and path.name.endswith((*_FILES, "merges.txt", "vocab.txt")):
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
    except OSError as error:
        raise InputError(f"Cannot read the model folder {name!r}: {error}.") from None
    return digest.hexdigest()[:16]


def fast_dtype(dtype: str, device: Device) -> str:
    """``dtype``, or a finer precision where the device would only emulate it."""
    target = torch.device(device)
    if dtype == "bfloat16" and fastest_dtype(target) != torch.bfloat16:
        dtype = "float16"
    return "float32" if dtype == "float16" and target.type == "cpu" else dtype


def load_config(name: str) -> Any:
    """The configuration of a model, if it declares itself causal."""
    with _loading(name) as transformers:
        if Path(_locate(name), "adapter_config.json").exists():
            raise InputError(f"The folder {name!r} holds a PEFT adapter, such as LoRA. {_MERGE}")
        config = transformers.AutoConfig.from_pretrained(_locate(name), trust_remote_code=False)
    text, masked = config.get_text_config(), transformers.MODEL_FOR_MASKED_LM_MAPPING
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or (type(config) in masked and not getattr(config, "is_decoder", False))
        or config.is_encoder_decoder
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
    ):
        raise InputError(_NOT_CAUSAL.format(name))
    return config


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        loaded = transformers.AutoTokenizer.from_pretrained(_locate(name), trust_remote_code=False)
    # With its files absent, transformers builds a tokeniser that knows only special tokens.
    if len(loaded) <= len(loaded.all_special_ids) + 1:
        raise InputError(f"The model {name!r} has no tokeniser files. Save the tokeniser with it.")
    return loaded


def load_model(name: str, config: Any, dtype: str, device: Device) -> Any:
    """A frozen causal language model with all its weights."""
    if dtype not in _DTYPES:
        raise unknown_name("dtype", dtype, _DTYPES)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, in one operation
    with _loading(name) as transformers:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            _locate(name),
            config=config,
            dtype=getattr(torch, dtype),
            trust_remote_code=False,
            output_loading_info=True,
        )
    _require_whole(name, report)
    model = model.to(device).eval().requires_grad_(False)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.return_dict = True  # whatever it was saved with
        if isinstance(part, transformers.Conv1D):  # GPT-2's, which oneDNN would copy at each call
            part.weight.data = part.weight.T.contiguous().T
    # Not every architecture declares that it looks ahead, so change a later token and see.
    pairs = torch.tensor([[[3, 4]], [[3, 5]]], device=device)
    first, second = (plain_logits(model, input_ids=pair)[0] for pair in pairs)
    if (first - second).abs().max() > torch.finfo(model.dtype).eps ** 0.5 * first.abs().max():
        raise InputError(_NOT_CAUSAL.format(name))
    return model


def plain_logits(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """``[position, token]``, from the model's own forward pass on one prompt."""
    try:
        return model(**inputs, use_cache=False).logits[0]
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each architecture fails in its own way
        raise InputError(f"The model {model.name_or_path!r} loads, but fails: {error!r}") from error


def context_window(config: Any) -> int | None:
    """The most tokens that the model reads at once, where it has a limit."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def require_room(name: str, window: int | None, length: int, what: str = "A prompt") -> None:
    if window and length > window:
        raise InputError(
            f"{what} can reach {length:,} tokens, but the window of {name!r} is {window:,}. "
            "Use smaller counts, shorter texts or another model: cutting a prompt would change "
            "its counts."
        )


def revision(name: str) -> str | None:
    """A loaded model's commit on Hugging Face. A folder has none."""
    with _loading(name) as transformers:
        config = transformers.utils.cached_file(_locate(name), "config.json", local_files_only=True)
    return None if _is_dir(_locate(name)) else Path(config).parent.name


def embed(texts: list[str], name: str, device: Device = "auto") -> NDArray[np.float32]:
    """``[text, dim]``, by sentence-transformers. A model that names no pooling gets the mean."""
    name, target = _locate(name), str(resolve_device(device))
    with _loading(name):
        from sentence_transformers import SentenceTransformer, util
        from sentence_transformers.sentence_transformer.modules import Pooling

        model: Any = SentenceTransformer(
            name, device=target, trust_remote_code=False, model_kwargs={"dtype": torch.float32}
        )
        if not util.is_sentence_transformer_model(name):
            model[1] = Pooling(model.get_embedding_dimension(), "mean")
        # The library would pass over random weights, an empty tokeniser and cut texts.
        if (inner := model.transformers_model) is not None:
            if inner.main_input_name != "input_ids":
                raise InputError(f"The model {name!r} is not a text encoder.")
            load = type(inner).from_pretrained
            _require_whole(name, load(name, config=inner.config, output_loading_info=True)[1])
            tokens, limit = load_tokenizer(name)(texts)["input_ids"], model.max_seq_length
            if n := sum(len(row) > limit for row in tokens):
                warnings.warn(f"{n:,} of the texts were cut to {limit} tokens.", stacklevel=1)
            # A model that continues text may have no padding token, or pad on the left.
            model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
            model.tokenizer.padding_side = "right"
    return model.encode(texts, show_progress_bar=os.isatty(2))


def _require_whole(name: str, report: Any) -> None:
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"The model {name!r} lacks some of its weights, such as {missing[0]}.")


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives transformers, with bars in a terminal only, and turns any failure into one message."""
    import transformers

    logging = transformers.logging
    hide = logging.is_progress_bar_enabled() and not os.isatty(2)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    if hide:
        logging.disable_progress_bar()
    try:
        yield transformers
    except (IclError, MemoryError):
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no base class
        cause = (str(error).strip() or repr(error)).splitlines()[0][:300]
        raise InputError(
            f"Cannot load the model {name!r}. {_remedy(name, error, cause)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if hide:
            logging.enable_progress_bar()


def _remedy(name: str, error: Exception, cause: str) -> str:
    if "custom code" in cause:
        return "It needs code from its own repository, which is never run."
    if isinstance(error, ImportError) or "does not recognize this architecture" in cause:
        return f"It needs a package that is missing or too old: {cause}"
    if _is_dir(_locate(name)):
        return f"Its folder is damaged, or is not one that save_pretrained wrote: {cause}"
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        return "There is no such folder."
    if "model_type" in cause or "appear to have a file named config.json" in cause:
        return f"It has no config.json of a whole model. Is it a LoRA adapter? {_MERGE}"
    return (
        "It is not a folder here, and Hugging Face did not provide it. Check the spelling and the "
        f"network. If it is gated, accept its licence at https://huggingface.co/{name}, then run "
        f"`hf auth login` or set HF_TOKEN. The cause: {cause}"
    )
