"""Every fast path against one forward pass a prompt of a stock model."""

import shutil
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import isotropy_icl as icl
from isotropy_icl.errors import IclError
from isotropy_icl.language import model, pretrained, tree
from isotropy_icl.language.prompts import Encoder

CONTEXT = "herb -> plant\ncolt -> animal\ncocoa -> food\nzooplankton -> animal\n" * 4
QUERIES = ["vine ->", "hen ->", "hellgrammiate ->", "hen ->", "tea -> ", "x"]
LABELS = [" plant", " animal", " food", " plant food", " planetoid", "s"]


def shared_start(sequences):
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


class Plain:
    """The reference: nothing shared, nothing swapped."""

    def __init__(self, folder, start=()):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.start = list(start)

    def encode(self, text):
        return self.start + self.tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def log_probs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def score(self, context, queries, labels):
        scores = np.zeros((len(queries), len(labels)))
        for q, k in np.ndindex(scores.shape):
            tokens = self.encode(context + queries[q] + labels[k])
            first = len(shared_start([self.encode(context + queries[q]), tokens]))
            found = self.log_probs(tokens[:-1])
            scores[q, k] = sum(found[i - 1, tokens[i]] for i in range(first, len(tokens)))
        return scores

    def generate(self, prompt, labels):
        """Transformers' own constrained greedy search."""
        ends = [self.encode(prompt + label) for label in labels]

        def allowed(_, ids):
            so_far = ids.tolist()
            return [[*end, 2][len(so_far)] for end in ends if end[: len(so_far)] == so_far]

        start = torch.tensor([shared_start(ends)])
        found = self.model.generate(start, prefix_allowed_tokens_fn=allowed, max_new_tokens=20)
        return ends.index(found[0, :-1].tolist())


def count_passes(scorer):
    shapes = []
    embedding = scorer._model.runner.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("architecture", tree.PACKABLE)
def test_packed_scores_equal_plain_ones_in_one_pass(tiny, architecture):
    scorer = icl.LabelScorer(tiny(architecture))
    passes = count_passes(scorer)
    expected = Plain(tiny(architecture)).score(CONTEXT, QUERIES, LABELS)
    np.testing.assert_allclose(scorer.score(CONTEXT, QUERIES, LABELS), expected, atol=1e-3)
    assert len(passes) == 1


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_tokens_that_span_the_join(tiny, architecture):
    folder = tiny(architecture, "pieces")
    plain = Plain(folder, start=[1])
    assert plain.encode("hen -> animal")[: len(plain.encode("hen ->"))] != plain.encode("hen ->")
    scores = icl.LabelScorer(folder).score(CONTEXT, QUERIES, LABELS)
    np.testing.assert_allclose(scores, plain.score(CONTEXT, QUERIES, LABELS), atol=1e-3)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("bloom", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("mistral", {"sliding_window": 16}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    ],
)
def test_models_that_cannot_be_packed_are_scored_plainly(tiny, architecture, changes):
    folder = tiny(architecture, **changes)
    scorer = icl.LabelScorer(folder)
    passes = count_passes(scorer)
    expected = Plain(folder).score(CONTEXT, QUERIES[:2], LABELS)
    np.testing.assert_allclose(scorer.score(CONTEXT, QUERIES[:2], LABELS), expected, atol=1e-3)
    assert len(passes) > 1


def test_at_long_ropes_switch_each_token_is_scored_from_its_own_prefix(tiny):
    prompt, labels = "herb -> plant\ncolt -> animal\nvine ->", [" plant", " plant food and more"]
    encode = Plain(tiny()).encode
    start = len(encode(prompt))
    folder = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=start + 1)
    plain, scorer = Plain(folder), icl.LabelScorer(folder)
    expected = [
        sum(plain.log_probs(tokens[:i])[-1, tokens[i]] for i in range(start, len(tokens)))
        for tokens in (encode(prompt + label) for label in labels)
    ]
    np.testing.assert_allclose(scorer.score(prompt, [""], labels)[0], expected, atol=1e-3)
    np.testing.assert_allclose(scorer.score(prompt, [""], labels[:1])[0], expected[0], atol=1e-3)


def test_chat_template_puts_the_query_in_the_reply(tiny):
    folder = tiny("llama", "pieces")
    scores = icl.LabelScorer(folder, chat_template=True).score(CONTEXT, QUERIES[:2], LABELS)
    chat = f"<s>[user] {CONTEXT}</s>[assistant]\n"
    np.testing.assert_allclose(scores, Plain(folder).score(chat, QUERIES[:2], LABELS), atol=1e-3)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_decoding_equals_constrained_generation(tiny, style):
    folder = tiny("llama", style)
    labels = [" planetoid", " plant life", " plant food", " animal", " anise", " food", " group"]
    queries = [f"{word} ->" for word in "abcdefghijklmnopqrstuvwxyz"]
    plain = Plain(folder, start=[1] * (style == "pieces"))
    expected = [plain.generate(CONTEXT + query, labels) for query in queries]
    assert len(set(expected)) > 2
    assert icl.LabelScorer(folder).predict(CONTEXT, queries, labels).tolist() == expected


def test_a_label_that_begins_another_can_win_or_lose(real):
    name = real("openai-community/gpt2")
    context = "ivy -> plant\ncompost -> plant food\ncompost -> plant food\nivy -> plant\n"
    queries, labels = ["ivy ->", "compost ->"], [" plant", " plant food"]
    (decoded,) = model.LanguageModel(name, "float32", "cpu", False).decode(
        [(context, queries)], labels
    )
    going_on = np.exp(np.diff(Plain(name).score(context, queries, labels)))
    np.testing.assert_allclose(np.exp(decoded.log_probs), np.c_[1 - going_on, going_on], atol=1e-3)
    assert decoded.predicted.tolist() == [0, 1]


def test_a_real_model(real):
    name = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = CONTEXT[:30], QUERIES[:2], LABELS[:1]
    expected = Plain(name).score(*arguments)
    np.testing.assert_allclose(icl.LabelScorer(name).score(*arguments), expected, atol=1e-3)


def test_constrained_probabilities_of_single_tokens_are_a_softmax(tiny):
    labels = [" plant", " animal", " food"]
    (decoded,) = model.LanguageModel(tiny(), "float32", "cpu", False).decode(
        [(CONTEXT, QUERIES[:3])], labels
    )
    expected = torch.tensor(Plain(tiny()).score(CONTEXT, QUERIES[:3], labels)).log_softmax(-1)
    np.testing.assert_allclose(decoded.log_probs, expected, atol=1e-3)


def test_batching_and_splitting_change_nothing_and_bound_the_work(tiny, monkeypatch):
    scorer = icl.LabelScorer(tiny())
    queries = [f"word{i} ->" for i in range(40)]
    prompts = [(CONTEXT[: 30 * i], queries[: 10 * i]) for i in (2, 0, 4, 1)]
    alone = [scorer._model.decode([prompt], LABELS)[0] for prompt in prompts]
    monkeypatch.setattr(model, "_BRANCH_TOKENS", 30)
    passes = count_passes(scorer)
    for together, expected in zip(scorer._model.decode(prompts, LABELS), alone, strict=True):
        np.testing.assert_allclose(together.log_probs, expected.log_probs, atol=1e-3)
    assert max(batch for batch, _ in passes) > 1
    assert max(length for _, length in passes) < 120


pieces = st.lists(
    st.sampled_from([*"ae1 \n>é", " ->", " plant", "ation", "aaaaaaaaaaaaaaaaaaaaaaa"])
)
texts = pieces.map("".join)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_tokenising_behind_a_tail_equals_tokenising_the_whole(tiny, style):
    tokenizer = pretrained.load_tokenizer(tiny("llama", style))
    encoder, start = Encoder(tokenizer, False), [1] * (style == "pieces")

    @given(st.sampled_from(["", CONTEXT]), texts, texts, texts)
    def check(opening, context, query, label):
        (found,) = encoder.encode(opening + context, [query], [label])
        whole = tokenizer.encode(opening + context + query + label, add_special_tokens=False)
        assert found.context[: found.kept] + found.labelled[0] == start + whole

    check()


def test_centres_are_means_of_words_as_they_stand_in_a_prompt(tiny):
    plain, classes = Plain(tiny()), [["herb", "hellgrammiate"], ["tea"]]
    table = plain.model.get_input_embeddings().weight.detach()
    expected = [np.mean([table[plain.encode(w)].mean(0) for w in own], axis=0) for own in classes]
    found = [
        model.LanguageModel(tiny(), dtype, "cpu", False).centres(classes)
        for dtype in ("float32", "bfloat16")
    ]
    np.testing.assert_allclose(found[0], expected, atol=3e-3)
    np.testing.assert_array_equal(*found)


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "phi3", "qwen2", "bloom"])
def test_cuda_agrees_with_the_cpu(tiny, architecture):
    scores = icl.LabelScorer(tiny(architecture), device="cuda").score(CONTEXT, QUERIES, LABELS)
    expected = Plain(tiny(architecture)).score(CONTEXT, QUERIES, LABELS)
    np.testing.assert_allclose(scores, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("device", "native", "expected"),
    [
        ("cpu", True, ["float32", "bfloat16", "float32"]),
        ("cpu", False, ["float32", "float32", "float32"]),
        ("cuda", True, ["float32", "bfloat16", "float16"]),
        ("cuda", False, ["float32", "float16", "float16"]),
    ],
)
def test_no_precision_is_emulated(tiny, monkeypatch, device, native, expected):
    fastest = torch.bfloat16 if native else torch.float32
    monkeypatch.setattr(pretrained, "fastest_dtype", lambda _: fastest)
    asked = ["float32", "bfloat16", "float16"]
    assert [pretrained.fast_dtype(dtype, device) for dtype in asked] == expected
    if device == "cpu":
        scorer, arguments = icl.LabelScorer(tiny(), "bfloat16"), (CONTEXT, QUERIES[:2], LABELS)
        assert scorer._model.table.dtype == fastest
        expected = Plain(tiny()).score(*arguments)
        np.testing.assert_allclose(scorer.score(*arguments), expected, rtol=0.05)


def test_edge_cases(tiny):
    scorer = icl.LabelScorer(Path(tiny()), dtype=torch.float32)
    assert scorer.score(CONTEXT, [], LABELS).shape == (0, len(LABELS))
    assert scorer.predict(CONTEXT, [], LABELS).shape == (0,)
    assert scorer.predict(CONTEXT, np.array(QUERIES[:2]), [" plant"]).tolist() == [0, 0]
    whole = scorer.score(CONTEXT + QUERIES[0], [""], LABELS)
    np.testing.assert_allclose(scorer.score("", [CONTEXT + QUERIES[0]], LABELS), whole, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CONTEXT * 20, QUERIES, LABELS), "window of .* is 1,024"),
        ((CONTEXT, "vine ->", LABELS), "queries must be a list of strings"),
        ((CONTEXT, QUERIES, [" a", 3]), "a label must be one string, not 3"),
        ((CONTEXT, QUERIES, []), "labels is empty"),
        ((CONTEXT, QUERIES, [" a", ""]), "label '' has no tokens"),
        ((CONTEXT, QUERIES, [" a", " a"]), "same as another"),
        (([CONTEXT], QUERIES, LABELS), "context must be one string"),
        ((CONTEXT, pd.DataFrame({"text": QUERIES}), LABELS), "queries must be a list"),
        (("", [""], LABELS), "No token comes before"),
    ],
)
def test_bad_prompts_are_refused(tiny, arguments, message):
    with pytest.raises(icl.InputError, match=message):
        icl.LabelScorer(tiny()).predict(*arguments)


def test_bad_options_are_refused(tiny):
    with pytest.raises(icl.InputError, match="Did you mean 'bfloat16'"):
        icl.LabelScorer(tiny(), dtype="bflaot16")
    with pytest.raises(icl.InputError, match="no chat template"):
        icl.LabelScorer(tiny(), chat_template=True)
    with pytest.raises(icl.InputError, match="no such folder"):
        icl.LabelScorer("./not/here")
    with pytest.raises(icl.InputError, match="not a causal"):
        icl.LabelScorer(tiny("bert"))


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    save_file(edit({name: w.clone() for name, w in weights.items()}), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "mine.*damaged"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x"), "mine.*damaged"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "mine.*tokeni"),
        (lambda folder: edit_weights(folder, lambda w: dict([*w.items()][1:])), "mine.*lacks"),
        (
            lambda folder: edit_weights(folder, lambda w: {n: t * np.nan for n, t in w.items()}),
            "not finite",
        ),
    ],
)
def test_a_damaged_folder_is_named(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "mine")
    damage(folder)
    with pytest.raises(IclError, match=message):
        icl.LabelScorer(folder).score(CONTEXT, QUERIES, LABELS)


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        (
            OSError("You are trying to access a gated repo.\nMore"),
            "accept its .*HF_TOKEN.*gated repo",
        ),
        (OSError("someone/model is not a valid model identifier"), "Check the spelling"),
        (ValueError("Unrecognized model. Should have a `model_type` key"), "LoRA adapter"),
        (ConnectionError("refused"), "the network"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_a_remedy(monkeypatch, failure, remedy):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    with pytest.raises(icl.InputError, match=f"'someone/model'.*{remedy}"):
        icl.LabelScorer("someone/model")
