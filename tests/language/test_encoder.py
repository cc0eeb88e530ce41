import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from isotropy_icl import InputError
from isotropy_icl.language.encoder import embed

TEXTS = ["a hen in the garden", "oak", "the sea otter", "elm"]


@pytest.fixture
def encoder(tiny, tmp_path):
    def make(pooling, steps=("Transformer", "Pooling"), **own):
        shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
        (tmp_path / "Pooling").mkdir()
        modules = [{"type": f"sentence_transformers.models.{s}", "path": s} for s in steps]
        files = {"modules": modules, "Pooling/config": pooling, "sentence_bert_config": own}
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return str(tmp_path)

    return make


def token_states(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    return [model(torch.tensor([tokenizer.encode(text)]))[0][0].numpy() for text in TEXTS]


@pytest.mark.parametrize(
    ("pooling", "plain"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ({"pooling_mode": "lasttoken", "include_prompt": True}, lambda s: s[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda s: s.sum(0) / np.sqrt(len(s))),
        ({"pooling_mode": "weightedmean"}, lambda s: np.average(s, 0, np.arange(len(s)) + 1)),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda s: np.append(s.max(0), s.mean(0)),
        ),
    ],
)
def test_the_models_own_pooling_is_used(encoder, pooling, plain):
    folder = encoder(pooling)
    expected = np.array([plain(states) for states in token_states(folder)])
    assert embed(TEXTS, folder, "cpu") == pytest.approx(expected, abs=1e-4)


def test_a_plain_model_gets_the_mean(tiny):
    expected = np.array([states.mean(0) for states in token_states(tiny())])
    assert embed(TEXTS, tiny(), "cpu") == pytest.approx(expected, abs=1e-4)


def test_long_texts_are_cut_with_a_warning_and_vectors_scaled(encoder):
    folder = encoder({"pooling_mode": "mean"}, ("Pooling", "Normalize"), max_seq_length=4)
    with pytest.warns(UserWarning, match="2 of the texts were cut"):
        one, other = embed([TEXTS[0], TEXTS[0] + " too"], folder, "cpu")
    assert one @ other == pytest.approx(1)


def test_a_layer_that_would_be_skipped_is_refused(encoder):
    with pytest.raises(InputError, match="has a Dense layer"):
        embed(TEXTS, encoder({}, ("Transformer", "Pooling", "Dense")), "cpu")
