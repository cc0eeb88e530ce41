"""Loading a causal language model by name or from a folder, or saying why that failed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from isotropy_icl._devices import Device, resolve_device
from isotropy_icl.errors import IclError, InputError, unknown_name
from isotropy_icl.language import kernels
from isotropy_icl.language.folders import WEIGHT_SUFFIXES, fingerprint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def fast_dtype(dtype: str, device: Device) -> str:
    """``dtype``, or a finer precision where the device would only emulate it."""
    target = resolve_device(device)
    if target.type == "cpu":
        return dtype if kernels.available() else "float32"
    with torch.cuda.device(target):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if dtype == "bfloat16" and not native else dtype


def load_config(name: str) -> Any:
    folder = Path(name)
    if folder.is_dir() and not any(file.suffix in WEIGHT_SUFFIXES for file in folder.iterdir()):
        raise InputError(
            f"The folder {name!r} holds no model weights. Give the folder that "
            "save_pretrained wrote, with config.json, the weights and the tokeniser."
        )
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    encoder = masked and not getattr(config, "is_decoder", False)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if encoder or config.is_encoder_decoder or not causal:
        raise InputError(
            f"The model {name!r} ({config.model_type}) is not a causal language model. "
            "Choose one that continues text, such as 'openai-community/gpt2'."
        )
    return config


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # With its files absent, transformers builds a tokeniser that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"The model {name!r} has no tokeniser files. Save the tokeniser with it.")
    return tokenizer


def load_model(name: str, config: Any, dtype: str, device: torch.device) -> Any:
    if dtype not in DTYPES:
        raise unknown_name("dtype", dtype, DTYPES)
    with _loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=DTYPES[dtype],
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}, so "
            "they would be random. Choose a checkpoint of a whole causal language model."
        )
    return model.to(device).eval().requires_grad_(False)


def context_window(config: Any) -> int | None:
    """The most tokens that the model reads at once, where it has a limit."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def revision(name: str) -> str | None:
    """A loaded model's commit on Hugging Face, or its folder's fingerprint."""
    if Path(name).is_dir():
        return fingerprint(name)
    config = transformers.utils.cached_file(name, "config.json", local_files_only=True)
    return Path(config).parent.name if config else None


@cache
def rough_bytes(name: str, dtype: str) -> float:
    """The size of a dense transformer of the model's width and depth."""
    text = load_config(name).get_text_config()
    sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
    width, depth, vocabulary = (getattr(text, size, 0) for size in sizes)
    return (13 * depth * width + vocabulary) * width * DTYPES[dtype].itemsize


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Show download bars in a terminal only, and turn any failure into one message."""
    logging = transformers.logging
    hide = logging.is_progress_bar_enabled() and not os.isatty(2)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    except (IclError, MemoryError):
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no base class
        raise InputError(f"Cannot load the model {name!r}. {_remedy(name, error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if hide:
            logging.enable_progress_bar()


def _remedy(name: str, error: Exception) -> str:
    reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    access = (
        f"accept its licence at https://huggingface.co/{name}, then run `hf auth login` or set "
        "HF_TOKEN"
    )
    if Path(name).is_dir():
        return f"Its folder is incomplete or damaged: {reason}"
    if name.startswith(("/", ".", "~")) or "\\" in name or name.count("/") > 1:
        return "There is no such folder."
    if "gated" in reason.lower():
        return f"It is gated: {access}."
    return (
        "It is not a folder here, and Hugging Face did not provide it. Check the spelling and "
        f"the network. If it is gated or private, {access}. The cause: {reason}"
    )
