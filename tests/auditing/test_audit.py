"""What `audit` reads, asks and reports."""

import doctest
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from stand_ins import COUNTS, OWN, TABLE, Scripted, StandIn, table_of
from typer.testing import CliRunner

import isotropy_icl as icl
from isotropy_icl import cli
from isotropy_icl.experiments.real_prompts import TICKETS
from isotropy_icl.language import pretrained


def run(*words):
    return CliRunner().invoke(cli.app, ["audit", *map(str, words)], catch_exceptions=False).stdout


def recalls_of(found, cure):
    return found.recalls[found.recalls["cure"] == cure].set_index("label")


def sentences(found):
    return " ".join(str(found).split())


def log_probability_by(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def log_probability(text):
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum()

    return log_probability


def test_the_plain_recalls_are_those_of_one_forward_pass_a_prompt(tiny, tmp_path):
    # Of equal length, since a random model always prefers the label with fewest tokens.
    rows = pd.read_csv(TICKETS)[:24].assign(label=np.repeat(list("XYZ"), 8))
    shown = rows.loc[[9, 0, 17, 1, 2, 10]]
    asked = rows.drop(shown.index)
    rows.to_csv(tmp_path / "all.csv", index=False, header=["said", "team"])
    shown.to_csv(tmp_path / "own.csv", index=False, header=["said", "team"])

    options = ["--template", r"Q: {text}\nA: {label}", "--instruction", "Pick {labels}."]
    options += ["--text=said", "--label=team", "--encoder=none", "--save", tmp_path / "out.json"]
    options += ["--csv", tmp_path / "out.csv", "--figure", tmp_path / "out.svg"]
    run(tmp_path / "all.csv", "--model", tiny(), "--examples", tmp_path / "own.csv", *options)

    log_probability = log_probability_by(tiny())
    found = pd.read_csv(tmp_path / "out.csv")
    for cure, part in {"balanced": shown[:3], "none": shown}.items():
        context = "Pick X, Y, Z.\n\n"
        context += "".join(f"Q: {text}\nA: {label}\n" for text, label in part.to_numpy())
        chosen = [
            max("XYZ", key=lambda label: log_probability(f"{context}Q: {text}\nA: {label}"))
            for text in asked["text"]
        ]
        expected = (asked["label"] == chosen).groupby(asked["label"]).mean()
        assert len(set(chosen)) > 1
        np.testing.assert_allclose(found[found["cure"] == cure]["recall"], expected)

    assert icl.load_classifier(tmp_path / "out.json").predict(asked["text"]).tolist() == chosen
    assert list(found) == ["cure", "label", "count", "recall", "low", "high"]
    assert (tmp_path / "out.svg").stat().st_size


@pytest.mark.parametrize("is_ready", [False, True])
def test_in_a_chat_the_examples_are_earlier_turns(tiny, is_ready):
    folder = tiny("llama", "pieces")
    model = icl.LabelScorer(folder, chat_template=True) if is_ready else folder
    options = {"instruction": "Sort.", "chat_template": not is_ready, "encoder": None}
    found = icl.audit(TABLE, model, examples=OWN[11:13], n_queries=8, **options)

    assert found.prompt == (
        "<s>2024-07-26 00:00, Friday 26 July [user] Sort.\n\na11 -></s>[assistant] a</s>"
        "[user] b0 -></s>[assistant] b</s>[user] "
    )
    log_probability = log_probability_by(folder)
    scores = [log_probability(f"{found.prompt}new -></s>[assistant]\n{label}") for label in "ab"]
    expected = torch.stack(scores).softmax(0)
    np.testing.assert_allclose(found.classifier.predict_proba(["new"])[0], expected, atol=1e-3)


def test_a_text_keeps_its_line_breaks_when_audited_and_when_served():
    model = StandIn()
    found = icl.audit(TABLE.assign(text=TABLE["text"] + "\r\n  Regards"), model, COUNTS)
    assert found.prompt.count("\n  Regards ->") == 19
    assert model.calls[0][1][0].endswith("\n  Regards ->")

    found.classifier.predict(["new\r\n  Regards\n"])
    assert model.calls[-1] == (found.prompt, ["new\n  Regards ->"])


class Oracle:
    """Is sure of the rest of the line, and so of every beginning of it."""

    def __init__(self, lines):
        self.lines = lines

    def score(self, context, queries, labels):
        written = [[f"\n{query}{label}" in self.lines for label in labels] for query in queries]
        return np.where(written, 0.0, -9.0)


@pytest.mark.parametrize("template", ["{text} -> {label}", "<{text}> is <{label}>."])
@pytest.mark.parametrize("names", [("refund", "refund status"), ("1", "10"), ("None", "No")])
def test_a_label_that_begins_another_does_not_take_its_answers(names, template):
    rows = table_of(dict.fromkeys(names, 20)).assign(text=[f"t{i}" for i in range(40)])
    lines = "\n".join(["", *(template.format(**row) for row in rows.to_dict("records")), ""])
    found = icl.audit(rows, Oracle(lines), dict.fromkeys(names, 2), template=template)
    assert found.recalls["recall"][:2].tolist() == [1, 1]


def test_a_class_called_none_is_named_by_the_users_own_examples():
    rows = table_of({"None": 20, "No": 20}).assign(text=[f"t{i}" for i in range(40)])
    lines = "\n".join(["", *(rows["text"] + " -> " + rows["label"]), ""])
    found = icl.audit(rows, Oracle(lines), examples=rows[::10])
    assert recalls_of(found, "none")["recall"].to_dict() == {"None": 1, "No": 1}

    with_a_gap = rows.assign(label=["NA", *rows["label"][1:]])
    with pytest.raises(icl.InputError, match="often means no label"):
        icl.audit(with_a_gap, Oracle(lines), examples=rows[::10])


def test_neither_the_form_of_the_counts_nor_the_order_of_the_rows_matters():
    found = icl.audit(TABLE[::-1], StandIn(), OWN["label"].value_counts())
    assert str(found) == str(icl.audit(TABLE, StandIn(), COUNTS))


@pytest.mark.parametrize("given", [{"counts": COUNTS}, {"examples": OWN}])
def test_no_query_is_among_the_examples_or_asked_twice(given):
    model = StandIn()
    shouted = TABLE.assign(text=TABLE["text"].str.upper())
    icl.audit(pd.concat([TABLE, shouted, TABLE.tail(9).assign(label="a")]), model, **given)

    asked = []
    for context, queries in model.calls:
        texts = re.findall(r"^\w\d+", "\n".join(queries).lower(), re.MULTILINE)
        assert not set(texts) & set(context.lower().split())
        asked += texts if context.count("\n") == 19 else []
    assert len(asked) == len(set(asked)) == 400
    assert not set(asked) & set(TABLE["text"].tail(9))


def test_it_says_how_many_rows_many_classes_need():
    sizes = {f"class {k:02}": 9 for k in range(50)}
    with pytest.warns(UserWarning, match="200 rows will be asked, and not 60"):
        found = icl.audit(table_of(sizes), StandIn(), dict.fromkeys(sizes, 1), n_queries=60)
    assert str(found).startswith("Asked 200 queries")


def always_right(text):
    return [-9.0 * (text[:1] != label) for label in "ab"]


@pytest.mark.parametrize("given", [{"counts": {"a": 2, "b": 1, "c": 0}}, {"examples": OWN[10:13]}])
def test_a_class_without_an_example_is_reported_and_counts(given):
    found = icl.audit(table_of({"a": 30, "b": 10, "c": 60}), Scripted(always_right), **given)
    assert recalls_of(found, "none").loc["c", "count":].tolist() == [0, 0, 0, 0]
    assert "no example of c" in sentences(found) and "cannot pass 0.40" in sentences(found)
    assert re.search(r"none 0\.40 \[0\.\d\d, 0\.40\] 0\.67 ", sentences(found))


def test_classes_that_the_counts_do_not_name_stay_out():
    rows = table_of({"a": 30, "b": 10, "c": 60})
    found = icl.audit(rows, Scripted(always_right), {"a": 2, "b": 1})
    assert set(found.recalls["label"]) == {"a", "b"}
    assert "60 of the file's 100 rows (60%)" in sentences(found)
    assert "none 1.00 " in sentences(found)


def test_the_class_that_collects_wrong_answers_is_named_though_it_is_small():
    found = icl.audit(TABLE, StandIn(leaning=[0, 0, 0, 3]), COUNTS)
    assert "d collects the most wrong answers" in sentences(found)
    assert found.excess.high < 0


def test_the_majority_cannot_get_more_than_all_the_answers():
    found = icl.audit(TABLE, StandIn(leaning=[99, 0, 0, 0]), COUNTS)
    assert [found.excess.value, found.excess.high] == pytest.approx([0.75, 0.75])


def test_ties_are_settled_by_lot():
    found = icl.audit(TABLE, Scripted(lambda _: np.zeros(4)), COUNTS)
    plain = recalls_of(found, "none")
    assert ((plain["low"] < 0.25) & (plain["high"] > 0.25)).all()

    answers = found.classifier.predict(TABLE["text"][:40])
    assert answers.tolist() == [found.classifier.predict([text])[0] for text in TABLE["text"][:40]]


def test_a_probability_of_zero_gives_finite_offsets():
    def scores_of(text):  # b is impossible for the texts that say nothing, and for a few others
        if text[:1] not in ("a", "b") or text.endswith("77"):
            return [0.0, -np.inf]
        return [0.0, -1.0] if text[0] == "b" else [0.0, -900.0]

    found = icl.audit(TABLE, Scripted(scores_of), {"a": 2, "b": 2})
    assert found.recommended != "none" and np.isfinite(list(found.offsets.values())).all()
    assert found.classifier.predict_proba(["a77"]).tolist() == [[1, 0]]


def test_a_nearest_mean_that_clearly_wins_is_named(monkeypatch):
    def embed(texts, name, device):
        return np.array([[text[0] == label for label in "abcd"] for text in texts], dtype=float)

    monkeypatch.setattr(pretrained, "embed", embed)
    found = icl.audit(TABLE, StandIn(), COUNTS, encoder="perfect")
    assert (recalls_of(found, "nearest_mean")["recall"] == 1).all()
    assert "embeddings clearly wins" in sentences(found) and found.recommended == "none"

    as_good = Scripted(lambda text: [-9.0 * (text[:1] != label) for label in "abcd"])
    assert "clearly wins" not in str(icl.audit(TABLE, as_good, COUNTS, encoder="perfect"))
    assert "nearest_mean" not in str(icl.audit(TABLE, StandIn(), COUNTS))


def test_a_text_whose_embedding_is_zero_is_answered_by_lot(monkeypatch):
    def embed(texts, name, device):
        known = [text[0] if text in set(OWN["text"]) or text[0] != "d" else "" for text in texts]
        return np.array([[first == label for label in "abcd"] for first in known], dtype=float)

    monkeypatch.setattr(pretrained, "embed", embed)
    found = icl.audit(TABLE, StandIn(), examples=OWN, encoder="forgets d")
    recalls = recalls_of(found, "nearest_mean")["recall"]
    assert recalls.tolist() == [1, 1, 1, pytest.approx(0.25, abs=0.12)]


def test_an_encoder_that_cannot_be_had_costs_only_its_row(tmp_path):
    with pytest.warns(UserWarning, match="nearest_mean is left out"):
        found = icl.audit(TABLE, StandIn(), COUNTS, encoder=str(tmp_path / "absent"))
    assert str(found) == str(icl.audit(TABLE, StandIn(), COUNTS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"counts": {"a": 2, "e": 1}}, "Unknown label 'e'"),
        ({"counts": None, "examples": OWN.assign(label="e")}, "examples have. Unknown label 'e'"),
        ({"counts": None, "examples": [("a1", "a")]}, "examples must be a file or a data frame"),
        ({"table": [("a1", "a")]}, "table must be a file or a data frame"),
        ({"template": None}, "template must be one string"),
        ({"instruction": ["Sort."]}, "instruction must be one string"),
        ({"instruction": "Sort \udce9"}, "half of a character"),
        ({"counts": {"a": 2, "d": 79}}, "'d' has 80 distinct texts to use, but needs 81"),
        ({"counts": {"a": 2, "d": -1}}, "The count of 'd'"),
        ({"counts": {"a": 2, "d": 0}}, "two labels or more"),
        ({"counts": [2, 1]}, "counts by label"),
        ({"counts": np.array([2, 1])}, "counts by label"),
        ({"examples": OWN}, "Give either"),
        ({"goal": "recal"}, "Did you mean 'recall'"),
        ({"model": 3}, "object with a method score, not 3"),
        ({"model": StandIn(), "chat_template": True}, "Give chat_template to your scorer"),
        ({"model": StandIn(), "device": "cpu"}, "Give device to your scorer"),
        ({"model": StandIn(), "dtype": "bfloat16"}, "Give dtype to your scorer"),
        ({"model": StandIn(leaning=[0, np.nan, 0, 0])}, "score is nan for the label ' b'"),
        ({"model": StandIn(leaning=[0, 0, np.inf, 0])}, "score is inf for the label ' c'"),
        ({"model": Scripted(lambda _: [0.0])}, "shape (100, 1), but need (100, 4)"),
        ({"template": "{label}: {text}"}, "needs {text} and then {label}"),
        ({"instruction": "Think. " * 400}, "is 1,024. Use smaller counts"),
    ],
)
def test_bad_input_is_refused_before_any_weights_are_read(changes, message, tiny, monkeypatch):
    monkeypatch.setattr(pretrained, "load_model", None)
    with pytest.raises(icl.InputError, match=re.escape(message)):
        icl.audit(**{"table": TABLE, "model": tiny(), "counts": COUNTS} | changes)


@pytest.mark.parametrize("option", ["--csv", "--save-prompt", "--save"])
def test_the_command_never_writes_over_the_examples(option, tmp_path, monkeypatch):
    own = tmp_path / "own.csv"
    OWN.to_csv(own)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelt in (own, "~/own.csv"):  # bash leaves the ~ of --examples=~/own.csv
        with pytest.raises(icl.InputError, match="would destroy"):
            run(TICKETS, "--model", "unused", "--examples", spelt, option, own)


@pytest.mark.parametrize("owner", ["--model", "--encoder"])
def test_the_command_never_writes_over_a_models_files(owner, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with pytest.raises(icl.InputError, match="would destroy"):
        run(TICKETS, "--model", "unused", owner, folder, "--save", folder / "config.json")


def test_a_label_in_two_spellings_is_not_merged_and_not_passed_over(tmp_path):
    rows = TABLE.assign(text="é" + TABLE["text"], label=["a", "a", "A", *TABLE["label"][3:]])
    rows.to_csv(tmp_path / "all.csv", index=False, encoding="cp1252")
    for given in ({"counts": COUNTS}, {"examples": OWN}):
        with pytest.warns(UserWarning, match=r"all\.csv.*'A'.*'a'"):
            found = icl.audit(tmp_path / "all.csv", StandIn(), encoding="cp1252", **given)
        assert re.search("Left out: 1 of|no example of A", str(found))


@pytest.mark.parametrize("name", ["audit", "Classifier", "load_classifier", "LabelScorer"])
def test_the_examples_that_need_a_model_run_as_written(name, real):
    real("HuggingFaceTB/SmolLM2-135M-Instruct")
    written = getattr(icl, name).__doc__.replace("# doctest: +SKIP", "")
    example = doctest.DocTestParser().get_doctest(written, {}, name, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > 3 and not outcome.failed
