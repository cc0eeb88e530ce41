"""Users' own models, in users' own programs: each scores, or is refused by cause."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import isotropy_icl as icl
from isotropy_icl.language.pretrained import fingerprint

PROMPT = "herb -> plant\ncolt -> animal\n", ["vine ->", "hen ->"], [" plant", " planetoid"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "mine")


def edit_tokenizer(folder, edit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    edit(tokenizer)
    tokenizer.save_pretrained(folder)


def test_a_template_that_prints_the_date_always_prints_the_same_one(folder):
    template = "{{ strftime_now('%Y-%m-%d %H:%M, %A %-d %B') }} {{ messages[0].content }}"
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "chat_template", template))
    expected = icl.LabelScorer(folder).score(
        "2024-07-26 00:00, Friday 26 July " + PROMPT[0], *PROMPT[1:]
    )
    np.testing.assert_allclose(icl.LabelScorer(folder, chat_template=True).score(*PROMPT), expected)


def test_a_template_that_raises_is_quoted(folder):
    template = "{{ raise_exception('a system turn comes first') }}"
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "chat_template", template))
    with pytest.raises(icl.InputError, match=r"chat template .* a system turn comes first"):
        icl.LabelScorer(folder, chat_template=True).score(*PROMPT)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("gemma", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_bidirectional_attention_is_refused(tiny, architecture, changes):
    with pytest.raises(icl.InputError, match="bidirectional attention"):
        icl.LabelScorer(tiny(architecture, **changes))


def test_a_model_that_looks_ahead_without_saying_so_is_refused(folder):
    config = transformers.XLNetConfig(vocab_size=600, d_model=16, n_layer=1, n_head=2, d_inner=16)
    torch.manual_seed(0)
    transformers.XLNetLMHeadModel(config).save_pretrained(folder)
    with pytest.raises(icl.InputError, match="bidirectional attention"):
        icl.LabelScorer(folder)


@pytest.mark.parametrize(("name", "place"), [("~/my-model", "my-model"), ("~old", "work/~old")])
def test_a_name_with_a_tilde_finds_its_folder(tiny, tmp_path, monkeypatch, name, place):
    shutil.copytree(tiny(), tmp_path / place)
    (tmp_path / "work").mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "work")
    assert fingerprint(name) == fingerprint(tiny()) is not None
    expected = icl.LabelScorer(tiny()).score(*PROMPT)
    np.testing.assert_array_equal(icl.LabelScorer(Path(name)).score(*PROMPT), expected)


def test_the_fingerprint_sees_any_byte_of_the_model_and_nothing_beside_it(tmp_path):
    weights, seen = bytearray(20_000_000), set()
    for place in (0, 5000, 10_010_000, -1):
        weights[place] = 1
        (tmp_path / "model.safetensors").write_bytes(weights)
        seen.add(fingerprint(str(tmp_path)))
    (tmp_path / "log.txt").write_text("step 1")
    assert len(seen) == 4 and fingerprint(str(tmp_path)) in seen
    (tmp_path / "merges.txt").write_text("a b")
    assert fingerprint(str(tmp_path)) not in seen


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom"])
def test_the_form_of_output_that_a_model_was_saved_with_changes_nothing(
    tiny, tmp_path, architecture
):
    config = shutil.copytree(tiny(architecture), tmp_path / "mine") / "config.json"
    form = {"return_dict": False, "output_attentions": True, "output_hidden_states": True}
    config.write_text(json.dumps(json.loads(config.read_text()) | form))
    expected = icl.LabelScorer(tiny(architecture)).score(*PROMPT)
    np.testing.assert_allclose(icl.LabelScorer(config.parent).score(*PROMPT), expected, atol=1e-4)


def test_a_token_added_without_resizing_is_named_only_where_it_is_used(tiny, folder):
    edit_tokenizer(folder, lambda tokenizer: tokenizer.add_tokens(["<tag>"]))
    scorer = icl.LabelScorer(folder)
    np.testing.assert_array_equal(scorer.score(*PROMPT), icl.LabelScorer(tiny()).score(*PROMPT))
    for use in (
        lambda: scorer.score("<tag>", *PROMPT[1:]),
        lambda: scorer.predict(*PROMPT[:2], [" plant", "<tag>"]),
        lambda: scorer._model.centres([["<tag>"]]),
    ):
        with pytest.raises(icl.InputError, match=r"'<tag>'.*resize_token_embeddings"):
            use()


def test_a_lora_folder_is_called_an_adapter(folder):
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(icl.InputError, match=r"adapter, such as LoRA.*merge_and_unload"):
        icl.LabelScorer(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "next_year"}, "too old.*next_year"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code .* never run"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "needs a package"),
    ],
)
def test_a_sound_folder_is_not_called_damaged(folder, changes, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(icl.InputError, match=cause):
        icl.LabelScorer(folder)


def test_a_model_that_fails_on_a_prompt_says_how(tiny):
    scorer = icl.LabelScorer(tiny("opt", word_embed_proj_dim=32, max_position_embeddings=8))
    scorer._model.window = None  # as when the configuration has its own name for the limit
    with pytest.raises(icl.InputError, match=r"fails: IndexError"):
        scorer.score(*PROMPT)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize(
    "setting",
    [
        lambda: default_dtype(torch.float64),
        lambda: default_dtype(torch.bfloat16),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        torch.no_grad,
    ],
)
def test_global_settings_change_nothing(tiny, architecture, setting):
    def measure(scorer):
        return [*scorer.score(*PROMPT).flat, *scorer._model.centres([["herb"]])[0]]

    made_outside = icl.LabelScorer(tiny(architecture))
    expected = measure(made_outside)
    with setting():
        made_inside = icl.LabelScorer(tiny(architecture))
        assert measure(made_inside) == measure(made_outside) == expected
    assert measure(made_inside) == expected
