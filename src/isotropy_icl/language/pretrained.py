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
from isotropy_icl._torch import torch_defaults
from isotropy_icl.errors import IclError, InputError, unknown_name
from isotropy_icl.language import kernels
from isotropy_icl.language.folders import WEIGHT_SUFFIXES, is_folder, locate
from isotropy_icl.language.forward import plain_logits

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_MERGE = "Merge it into its base model with peft's merge_and_unload, and save that in a new folder."


@torch_defaults()
def fast_dtype(dtype: str, device: Device) -> str:
    """``dtype``, or a finer precision where the device would only emulate it."""
    target = resolve_device(device)
    if target.type == "cpu":
        return dtype if kernels.available() else "float32"
    with torch.cuda.device(target):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if dtype == "bfloat16" and not native else dtype


def load_config(name: str) -> Any:
    with _loading(name):
        if is_folder(name):
            _check_folder(name)
        config = transformers.AutoConfig.from_pretrained(locate(name), trust_remote_code=False)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    encoder = masked and not getattr(config, "is_decoder", False)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if encoder or config.is_encoder_decoder or not causal:
        raise InputError(
            f"The model {name!r} ({config.model_type}) is not a causal language model. "
            "Choose one that continues text, such as 'openai-community/gpt2'."
        )
    text = config.get_text_config()
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if both_ways or getattr(text, "is_causal", None) is False:
        raise _looks_ahead(name)
    return config


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            locate(name), trust_remote_code=False
        )
    # With its files absent, transformers builds a tokeniser that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"The model {name!r} has no tokeniser files. Save the tokeniser with it.")
    return tokenizer


def load_model(name: str, config: Any, dtype: str, device: torch.device) -> Any:
    if dtype not in DTYPES:
        raise unknown_name("dtype", dtype, DTYPES)
    with _loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            locate(name),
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
    model = model.to(device).eval().requires_grad_(False)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.return_dict = True  # whatever it was saved with
    # Not every architecture declares that it looks ahead, so change a later token and see.
    first, second = (plain_logits(model, input_ids=torch.tensor([[3, t]]))[0] for t in (4, 5))
    if (first - second).abs().max() > torch.finfo(model.dtype).eps ** 0.5 * first.abs().max():
        raise _looks_ahead(name)
    return model


def context_window(config: Any) -> int | None:
    """The most tokens that the model reads at once, where it has a limit."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def revision(name: str) -> str | None:
    """A loaded model's commit on Hugging Face. A folder has none."""
    if is_folder(name):
        return None
    config = transformers.utils.cached_file(name, "config.json", local_files_only=True)
    return Path(config).parent.name if config else None


def peak_bytes(name: str, dtype: str) -> float:
    """Roughly what a worker needs: the weights as loaded, and as packed for this CPU's products."""
    loaded = DTYPES[fast_dtype(dtype, "cpu")]
    return 1e9 + _rough_weights(name) * (loaded.itemsize + kernels.product_dtype(loaded).itemsize)


@cache
def _rough_weights(name: str) -> int:
    """Of a dense transformer of the model's width and depth."""
    text = load_config(name).get_text_config()
    sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
    width, depth, vocabulary = (getattr(text, size, 0) for size in sizes)
    return (13 * depth * width + vocabulary) * width


def _check_folder(name: str) -> None:
    files = list(Path(locate(name)).iterdir())
    if any(file.name == "adapter_config.json" for file in files):
        raise InputError(f"The folder {name!r} holds a PEFT adapter, such as LoRA. {_MERGE}")
    if not any(file.suffix in WEIGHT_SUFFIXES for file in files):
        raise InputError(
            f"The folder {name!r} holds no model weights as .safetensors or .bin files. Give the "
            "folder that save_pretrained wrote, with config.json, the weights and the tokeniser."
        )


def _looks_ahead(name: str) -> InputError:
    return InputError(
        f"The model {name!r} has bidirectional attention, so it is not a causal language model: "
        "its tokens see those that follow. Choose one that continues text."
    )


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
    if "custom code" in reason:
        return "It needs code from its own repository, which is never run."
    if isinstance(error, ImportError):
        return f"It needs a package that is not installed: {reason}"
    if "does not recognize this architecture" in reason:
        return f"Transformers {transformers.__version__} does not know it: {reason}"
    if is_folder(name):
        return f"Its folder is incomplete or damaged: {reason}"
    if name.startswith(("/", ".", "~")) or "\\" in name or name.count("/") > 1:
        return "There is no such folder."
    if "model_type" in reason or "appear to have a file named config.json" in reason:
        return f"It has no config.json of a whole model. Is it a LoRA adapter? {_MERGE}"
    if "gated" in reason.lower():
        return f"It is gated: {access}."
    return (
        "It is not a folder here, and Hugging Face did not provide it. Check the spelling and "
        f"the network. If it is gated or private, {access}. The cause: {reason}"
    )
