"""Every fast path against one forward pass a prompt of a stock model."""

from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import isotropy_icl as icl
from isotropy_icl.language import model, onednn, pretrained, runner

CONTEXT = "herb -> plant\ncolt -> animal\ncocoa -> food\nzooplankton -> animal\n" * 2
QUERIES = ["hen ->", "hellgrammiate ->", "hen ->", "tea -> ", "x"]
LABELS = [" plant", " animal", " plant food", " planetoid", "s"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def shared_start(texts):
    return [own[0] for own in takewhile(lambda own: len(set(own)) == 1, zip(*texts, strict=False))]


class Plain:
    """The reference: nothing shared, nothing packed."""

    def __init__(self, folder, start=()):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.encode = lambda text: [*start, *tokenizer.encode(text, add_special_tokens=False)]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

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
            return [[*end, 2][len(ids)] for end in ends if end[: len(ids)] == ids.tolist()]

        start = torch.tensor([shared_start(ends)])
        found = self.model.generate(start, prefix_allowed_tokens_fn=allowed, max_new_tokens=20)
        return ends.index(found[0, :-1].tolist())


def count_passes(language_model):
    shapes, embedding = [], language_model.runner.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("architecture", "changes", "packed"),
    [
        *((architecture, {}, True) for architecture in runner.PACKABLE),
        ("bloom", {}, False),
        ("gemma3_text", {"sliding_window": 16}, False),
        ("mamba", {}, False),
        ("gemma2", {"final_logit_softcapping": 2.0}, False),
        ("mistral", {"sliding_window": 16}, False),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}, False),
    ],
)
def test_scores_equal_plain_ones(tiny, architecture, changes, packed, device):
    folder, prompt = tiny(architecture, **changes), (CONTEXT, QUERIES, LABELS)
    scorer = icl.LabelScorer(folder, device=device)
    passes, tolerance = count_passes(scorer._model), 1e-3 if device == "cpu" else 1e-2
    assert_allclose(scorer.score(*prompt), Plain(folder).score(*prompt), atol=tolerance)
    assert (len(passes) == 1) == packed


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("is_amd", [True, False])
def test_scores_do_not_depend_on_the_maker_of_the_cpu(tiny, architecture, is_amd, monkeypatch):
    monkeypatch.setattr(onednn, "_suits_this_cpu", lambda: is_amd)
    folder = tiny(architecture)
    scores = icl.LabelScorer(folder, device="cpu").score(CONTEXT, QUERIES, LABELS)
    assert_allclose(scores, Plain(folder).score(CONTEXT, QUERIES, LABELS), atol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "bloom"])
def test_a_context_is_computed_once_and_leaves_no_trace_in_the_next(tiny, architecture):
    scorer, plain = icl.LabelScorer(tiny(architecture)), Plain(tiny(architecture))
    passes = count_passes(scorer._model)
    for context in (CONTEXT * 2, CONTEXT.upper()):
        passes.clear()
        for query in QUERIES[:3]:
            prompt = (context, [query], LABELS[:2])
            assert_allclose(scorer.score(*prompt), plain.score(*prompt), atol=1e-3)
        assert sum(length > 32 for _, length in passes) == 1


@pytest.mark.parametrize("architecture", runner.PACKABLE)
def test_a_large_tree_has_no_mask_for_its_context(tiny, architecture, monkeypatch):
    loaded = model.LanguageModel(tiny(architecture), "float32", "cpu", False)
    prompts, masks = [(CONTEXT * 6, QUERIES[:2])], []
    (whole,) = loaded.decode(prompts, LABELS)
    loaded.runner.model.base_model.register_forward_pre_hook(
        lambda _, __, given: masks.append(given.get("attention_mask")), with_kwargs=True
    )
    monkeypatch.setattr(runner, "_LARGEST_WHOLE_TREE", 100)
    assert_allclose(loaded.decode(prompts, LABELS)[0].log_probs, whole.log_probs, atol=1e-3)
    assert masks[0] is None and masks[1].shape[2] <= 48 < 200 < masks[1].shape[3]


def test_a_model_that_is_not_packed_forms_logits_only_at_the_label(tiny):
    scorer, rows = icl.LabelScorer(tiny("gemma3_text")), []
    read_out = scorer._model.runner.model.get_output_embeddings()
    read_out.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    scorer.score(CONTEXT * 5, ["hellgrammiate " * 9 + "->"], LABELS[:2])
    assert rows == [1]


def test_a_real_model(real):
    name, prompt = real("HuggingFaceTB/SmolLM2-135M-Instruct"), ("a b\n", ["hen ->"], LABELS[2:4])
    assert_allclose(icl.LabelScorer(name).score(*prompt), Plain(name).score(*prompt), atol=1e-3)


@pytest.mark.parametrize("chat", [False, True])
def test_tokens_may_span_the_join_and_a_chat_puts_the_query_in_the_reply(tiny, chat):
    plain = Plain(tiny("llama", "pieces"), start=[] if chat else [1])
    assert plain.encode("hen -> animal")[: len(plain.encode("hen ->"))] != plain.encode("hen ->")
    scorer = icl.LabelScorer(tiny("llama", "pieces"), chat_template=chat)
    seen = f"<s>2024-07-26 00:00, Friday 26 July [user] {CONTEXT}</s>[assistant]\n"
    expected = plain.score(seen if chat else CONTEXT, QUERIES, LABELS)
    assert_allclose(scorer.score(CONTEXT, QUERIES, LABELS), expected, atol=1e-3)


def test_at_long_ropes_switch_each_token_is_scored_from_its_own_prefix(tiny):
    labels, encode = [" plant", " plant food and more"], Plain(tiny()).encode
    start = len(encode(CONTEXT + "hen ->"))
    folder = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=start + 1)
    plain, scorer = Plain(folder), icl.LabelScorer(folder)
    expected = [
        sum(plain.log_probs(tokens[:i])[-1, tokens[i]] for i in range(start, len(tokens)))
        for tokens in (encode(CONTEXT + "hen ->" + label) for label in labels)
    ]
    for n in (1, 2):
        assert_allclose(scorer.score(CONTEXT, ["hen ->"], labels[:n])[0], expected[:n], atol=1e-3)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_decoding_equals_constrained_generation(tiny, style):
    labels = [" planetoid", " plant life", " plant food", " animal", " anise", " food", " group"]
    queries, folder = [f"{word} ->" for word in "abcdefghijklmn"], tiny("llama", style)
    plain = Plain(folder, start=[1] * (style == "pieces"))
    expected = [plain.generate(CONTEXT + query, labels) for query in queries]
    assert len(set(expected)) > 2
    assert icl.LabelScorer(folder).predict(CONTEXT, queries, labels).tolist() == expected


def test_constrained_probabilities_of_single_tokens_and_of_a_label_that_begins_another(tiny):
    folder, queries = tiny(initializer_range=1.0), [f"{word} ->" for word in "abcdef"]
    plain, decode = Plain(folder), model.LanguageModel(folder, "float32", "cpu", False).decode
    scores = torch.tensor(plain.score(CONTEXT, queries, LABELS[:2]))
    found = decode([(CONTEXT, queries)], LABELS[:2])[0].log_probs
    assert_allclose(found, scores.log_softmax(-1), atol=0.02)
    following = [plain.log_probs(plain.encode(CONTEXT + q + " plant"))[-1] for q in queries]
    likeliest = torch.stack(following).amax(0).argmax()
    labels = [" plant", " plant" + pretrained.load_tokenizer(folder).decode(likeliest)]
    going_on = np.exp(np.diff(plain.score(CONTEXT, queries, labels)))
    (decoded,) = decode([(CONTEXT, queries)], labels)
    assert_allclose(np.exp(decoded.log_probs), np.c_[1 - going_on, going_on], atol=0.02)
    assert decoded.predicted.tolist() == (going_on[:, 0] > 0.5).tolist()
    assert set(decoded.predicted) == {0, 1}


def test_batching_and_splitting_change_nothing_and_bound_the_work(tiny, monkeypatch):
    loaded = model.LanguageModel(tiny(), "float32", "cpu", False)
    prompts = [(CONTEXT[: 30 * i], [f"word{n} ->" for n in range(10 * i)]) for i in (2, 0, 4, 1)]
    alone = [loaded.decode([prompt], LABELS)[0] for prompt in prompts]
    monkeypatch.setattr(model, "_BRANCH_TOKENS", 30)
    loaded.runner.batch_tokens, passes = 300, count_passes(loaded)
    for together, expected in zip(loaded.decode(prompts, LABELS), alone, strict=True):
        assert_allclose(together.log_probs, expected.log_probs, atol=1e-3)
    assert all(150 < batch * length <= 300 and length < 120 for batch, length in passes[:-1])
    assert max(batch for batch, _ in passes) > 1


def test_centres_are_means_of_words_as_they_stand_in_a_prompt(tiny):
    plain, classes = Plain(tiny()), [["herb", "hellgrammiate"], ["tea"]]
    table = plain.model.get_input_embeddings().weight.detach()
    expected = [np.mean([table[plain.encode(w)].mean(0) for w in own], axis=0) for own in classes]
    fine, coarse = (model.LanguageModel(tiny(), d, "cpu", False) for d in ("float32", "bfloat16"))
    assert_allclose(fine.centres(classes), expected, atol=3e-3)
    assert (fine.centres(classes) == coarse.centres(classes)).all()


@pytest.mark.parametrize("fastest", ["float32", "bfloat16"])
def test_no_precision_is_emulated(tiny, monkeypatch, fastest):
    monkeypatch.setattr(pretrained, "fastest_dtype", lambda _: getattr(torch, fastest))
    on_a_gpu = [pretrained.fast_dtype(dtype, "cuda") for dtype in ("float32", "bfloat16")]
    assert on_a_gpu == ["float32", fastest.replace("32", "16")]
    assert pretrained.fast_dtype("float16", "cpu") == "float32"
    scorer, prompt = icl.LabelScorer(tiny(), torch.bfloat16), (CONTEXT, QUERIES[:2], LABELS)
    assert scorer._model.table.dtype == getattr(torch, fastest)
    assert_allclose(scorer.score(*prompt), Plain(tiny()).score(*prompt), rtol=0.05)


def test_edge_cases_work_and_bad_prompts_are_refused(tiny):
    scorer = icl.LabelScorer(tiny())
    assert scorer.score(CONTEXT, [], LABELS).shape == (0, len(LABELS))
    assert scorer.predict(CONTEXT, [], LABELS).shape == (0,)
    assert scorer.predict(CONTEXT, np.array(QUERIES[:2]), [" plant"]).tolist() == [0, 0]
    whole = scorer.score(CONTEXT, [""], LABELS)
    assert_allclose(scorer.score("", [CONTEXT], LABELS), whole, atol=1e-3)
    for *arguments, message in [
        (CONTEXT * 40, QUERIES, LABELS, "window of .* is 1,024"),
        ([CONTEXT], QUERIES, LABELS, "context must be one string"),
        (CONTEXT, "vine ->", LABELS, "queries must be a list of strings"),
        (CONTEXT, pd.DataFrame({"text": QUERIES}), LABELS, "queries must be a list"),
        (CONTEXT, QUERIES, [" a", 3], "a label must be one string, not 3"),
        (CONTEXT, QUERIES, [], "labels is empty"),
        (CONTEXT, QUERIES, [" a", ""], "label '' has no tokens"),
        (CONTEXT, QUERIES, [" a", " a"], "same as another"),
        ("", [""], LABELS, "No token comes before"),
    ]:
        with pytest.raises(icl.InputError, match=message):
            scorer.predict(*arguments)
