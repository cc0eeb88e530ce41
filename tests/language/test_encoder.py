import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

from isotropy_icl import InputError
from isotropy_icl.language.encoder import embed

TEXTS = ["a hen in the garden", "oak", "the sea otter", "elm"]


def token_states(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    return [model(torch.tensor([tokenizer.encode(text)]))[0][0].numpy() for text in texts]


def test_a_plain_model_gets_the_mean(tiny):
    expected = np.array([states.mean(0) for states in token_states(tiny(), TEXTS)])
    assert embed(TEXTS, tiny(), "cpu") == pytest.approx(expected, abs=1e-4)


def test_the_models_own_prompt_length_pooling_and_scaling_are_used(tiny, tmp_path):
    steps = [SentenceTransformer(tiny(), device="cpu")[0], Pooling(32, "max"), Normalize()]
    model = SentenceTransformer(modules=steps, prompts={"q": "so "}, default_prompt_name="q")
    model.max_seq_length = 5
    model.save(str(tmp_path), create_model_card=False)
    with pytest.warns(UserWarning, match="of the texts were cut"):
        found = embed(TEXTS, str(tmp_path), "cpu")
    states = token_states(tiny(), ["so " + text for text in TEXTS])
    expected = np.array([each[:5].max(0) for each in states])
    assert found == pytest.approx(expected / np.linalg.norm(expected, axis=1)[:, None], abs=1e-4)


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_a_models_own_code_is_never_run(tiny, tmp_path, file):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    content = {
        "config.json": {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}},
        "modules.json": [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}],
    }
    (tmp_path / file).write_text(json.dumps(content[file]))
    with pytest.raises(InputError, match="code"):
        embed(TEXTS, str(tmp_path), "cpu")
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_refused(tiny, tmp_path):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    kept = {name: value.clone() for name, value in load_file(weights).items() if ".1." not in name}
    save_file(kept, weights)
    with pytest.raises(InputError, match="lacks some of its weights"):
        embed(TEXTS, str(weights.parent), "cpu")
