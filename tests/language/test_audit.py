"""`audit` against plain forward passes, and against a stand-in whose true recalls are known."""

import re
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from typer.testing import CliRunner

import isotropy_icl as icl
from isotropy_icl import cli
from isotropy_icl.auditing import Audit, calibrate
from isotropy_icl.experiments.real_prompts import TICKETS

COUNTS = {"a": 12, "b": 4, "c": 2, "d": 1}
SIZES = {"a": 120, "b": 60, "c": 40, "d": 40}
TABLE = pd.DataFrame(
    [(f"{name}{i}", name) for name, n in SIZES.items() for i in range(n)], columns=["text", "label"]
)
OWN = pd.concat(TABLE[TABLE["label"] == name].head(n) for name, n in COUNTS.items())


class StandIn:
    """Picks a label with probability softmax(2 for the right one + bias log count + whim)."""

    def __init__(self, seed=0, bias=0.0, whim=0.0):
        self.seed, self.bias, self.whim, self.calls = seed, bias, whim, []

    def noise(self, text):
        return np.random.default_rng([self.seed, zlib.crc32(text.encode())])

    def score(self, context, queries, labels):
        self.calls.append((context, queries))
        counts = np.array([context.count(f"{label}\n") for label in labels])
        right = np.array([[query[0] == label[-1] for label in labels] for query in queries])
        prior = self.bias * np.log(counts) + self.whim * self.noise(context).normal(size=4)
        return 2 * right + prior + self.noise(context + queries[0]).gumbel(size=right.shape)


def true_recalls(bias, whim):
    prior = bias * np.log(list(COUNTS.values()))
    whims = whim * np.random.default_rng(0).normal(size=(100_000, 1, 4))
    odds = np.exp(2 * np.eye(4) + prior + whims)
    return np.diag((odds / odds.sum(axis=2, keepdims=True)).mean(axis=0))


def run(*words):
    return CliRunner().invoke(cli.app, ["audit", *map(str, words)], catch_exceptions=False).stdout


def test_the_plain_recalls_are_those_of_one_forward_pass_a_prompt(tiny, tmp_path):
    # Of equal length, since a random model always prefers the label with fewest tokens.
    rows, folder = pd.read_csv(TICKETS).assign(label=np.repeat(list("XYZW"), 8)), tiny()
    rows.to_csv(tmp_path / "all.csv", index=False)
    shown, asked = rows.loc[[9, 0, 17, 1, 2, 10]], rows[:24].drop([9, 0, 17, 1, 2, 10])
    shown.to_csv(tmp_path / "own.csv", index=False)
    options = ["--template", r"Q: {text}\nA: {label}", "--instruction", "Pick {labels}."]
    options += ["--csv", tmp_path / "out.csv", "--figure", tmp_path / "out.svg"]
    run(tmp_path / "all.csv", "--model", folder, "--examples", tmp_path / "own.csv", *options)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    labels, found = "XYZ", pd.read_csv(tmp_path / "out.csv")

    def log_probability(text):
        ids = torch.tensor(tokenizer(text)["input_ids"])
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum()

    for cure, part in {"none": shown, "balanced": shown[:3]}.items():
        context = "Pick X, Y, Z.\n\n"
        context += "".join(f"Q: {text}\nA: {label}\n" for text, label in part.to_numpy())
        chosen = [
            max(labels, key=lambda label: log_probability(f"{context}Q: {text}\nA: {label}"))
            for text in asked["text"]
        ]
        expected = (asked["label"] == chosen).groupby(asked["label"]).mean()
        assert len(set(chosen)) > 1
        np.testing.assert_allclose(found[found["cure"] == cure]["recall"], expected)
    assert list(found) == ["cure", "label", "count", "recall", "low", "high"]
    assert (tmp_path / "out.svg").stat().st_size


@pytest.mark.parametrize(("given", "whim"), [({"counts": COUNTS}, 0.8), ({"examples": OWN}, 0)])
def test_the_intervals_cover(given, whim):
    plain, cured = true_recalls(1, whim), true_recalls(0, whim)
    mixes = {"mean recall": [1] * 4, "accuracy": list(SIZES.values()), "majority": [1, 0, 0, 0]}
    recalls, gains = [], []
    for seed in range(40):
        found = icl.audit(TABLE, StandIn(seed, 1, whim), seed=seed, **given)
        recalls += list((found.recalls["low"][:4] <= plain) & (plain <= found.recalls["high"][:4]))
        for cure in ("log_count", "balanced"):
            for name, mix in mixes.items():
                low, high = found.gains[cure][name].interval()
                gains.append(low <= np.average(cured - plain, weights=mix) <= high)
    assert np.mean(recalls) > 0.9 and 0.9 < np.mean(gains) < 1


@pytest.mark.parametrize("given", [{"counts": COUNTS}, {"examples": OWN}])
def test_a_cure_is_recommended_only_where_there_is_a_bias(given):
    def share_cured(bias, n):
        audits = [icl.audit(TABLE, StandIn(seed, bias), seed=seed, **given) for seed in range(n)]
        return np.mean([found.recommended != "none" for found in audits])

    assert share_cured(0, 20) <= 0.05 and share_cured(3, 5) == 1


def test_a_cure_that_clearly_loses_accuracy_comes_last():
    # Log count saves every rare query and loses a third of the others. Contextual saves half.
    margins = np.r_[np.tile([1, 5, 5], 40), np.tile([0.2, 1.5], 60), [0.5] * 3]
    classes = pd.DataFrame({"count": [9, 1], "rows": [95, 5]})
    found = Audit([("", np.c_[margins, 0 * margins])] * 2, [np.repeat([0, 1], 120)], classes, "")
    assert found.gains["log_count"]["mean recall"].value == pytest.approx(1 / 3)
    assert found.gains["contextual"]["mean recall"].value == pytest.approx(1 / 4)
    assert found.recommended == "contextual"


def test_the_three_printed_lines_apply_the_cure():
    model = StandIn(bias=3)
    found = icl.audit(TABLE, model, COUNTS)
    names = {"model": model, "prompt": found.prompt, "text": "d new"}
    model.noise = lambda _: type("Quiet", (), {"normal": zeros, "gumbel": zeros})
    exec("\n".join(line.strip() for line in str(found).splitlines()[-3:]), names)
    assert names["label"] == "d" and model.calls[-1] == (found.prompt, ["d new ->"])
    assert model.score(*model.calls[0], names["endings"]).argmax(axis=1).max() == 0  # uncured
    assert found.excess.interval()[0] > 0.5


def zeros(size):
    return np.zeros(size)


class Oracle:
    """Is sure of the rest of the line, and so of every beginning of it."""

    def __init__(self, lines):
        self.lines = lines

    def score(self, context, queries, labels):
        written = [[f"\n{query}{label}" in self.lines for label in labels] for query in queries]
        return np.where(written, 0.0, -9.0)


@pytest.mark.parametrize("template", ["{text} -> {label}", "<{text}> is <{label}>."])
@pytest.mark.parametrize("names", [("refund", "refund status"), ("1", "10"), ("10", "1")])
def test_a_label_that_begins_another_does_not_take_its_answers(names, template):
    rows = TABLE[:180].replace({"label": dict(zip("ab", names, strict=True))})
    lines = "\n".join(["", *(template.format(**row) for row in rows.to_dict("records")), ""])
    found = icl.audit(rows, Oracle(lines), dict.fromkeys(names, 2), template=template)
    assert found.recalls["recall"][:2].tolist() == [1, 1]


def test_counts_may_come_from_value_counts():
    found = [icl.audit(TABLE, StandIn(), each) for each in (COUNTS, OWN["label"].value_counts())]
    assert str(found[0]) == str(found[1])


@pytest.mark.parametrize("given", [{"counts": COUNTS}, {"examples": OWN}])
def test_no_query_is_among_its_own_examples_or_asked_twice(given):
    model, shouted = StandIn(), TABLE.assign(text=TABLE["text"].str.upper())
    icl.audit(pd.concat([TABLE, shouted, TABLE.tail(9).assign(label="a")]), model, **given)
    asked = []
    for context, queries in model.calls:
        texts = re.findall(r"^\w\d+", "\n".join(queries).lower(), re.MULTILINE)
        assert not set(texts) & set(context.lower().split())
        asked += texts if context.count("\n") == 19 else []
    assert len(asked) == len(set(asked)) > 150 and not set(asked) & set(TABLE["text"].tail(9))


def test_batch_offsets_never_see_the_query_that_they_judge():
    answers, mix = np.tile([0, 1], 12), np.array([0.75, 0.25])
    scores = np.r_[np.eye(2)[answers] + [5, 0], np.zeros((3, 2))]
    cured = calibrate(scores, answers, [3, 1], mix)
    np.testing.assert_allclose(cured["batch"] - cured["none"], [[-5.75, -0.25]] * 24)
    scores[0, 0] += 1000  # spoils every fit that sees it
    chosen = calibrate(scores, answers, [3, 1], mix)["batch"].argmax(axis=1)
    spared = np.flatnonzero((chosen == answers) & (answers == 0))
    assert spared.tolist() == [0, 20]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"counts": {"a": 2, "B": 1}}, "Unknown label 'B'"),
        ({"counts": {"a": 2, "d": 39}}, "'d' has 40 distinct texts to use, but needs 41"),
        ({"counts": {"a": 2, "d": 0}}, "The count of 'd'"),
        ({"counts": {"a": 2}}, "two labels or more"),
        ({"counts": [2, 1]}, "counts by label"),
        ({"counts": np.array([2, 1])}, "counts by label"),
        ({"examples": OWN}, "Give either"),
        ({"model": StandIn(), "chat_template": True}, "Give chat_template to your scorer"),
        ({"template": "{label}: {text}"}, "needs {text} and then {label}"),
        ({"table": pd.concat([TABLE, OWN.assign(label="A")])}, "'A' is spelt 'a' on row 0"),
        ({"table": TABLE[["text"]]}, "one of the columns ['text'] 'label'"),
        ({"instruction": "Think. " * 400}, "is 1,024. Use smaller counts"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(changes, message, tiny, monkeypatch):
    monkeypatch.setattr("isotropy_icl.auditing.LabelScorer", None)
    with pytest.raises(icl.InputError, match=re.escape(message)):
        icl.audit(**{"table": TABLE, "model": tiny(), "counts": COUNTS} | changes)


@pytest.mark.parametrize("option", ["--csv", "--save-prompt"])
def test_the_command_never_writes_over_the_examples(option, tmp_path, monkeypatch):
    OWN.to_csv(own := tmp_path / "own.csv")
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelt in (own, "~/own.csv"):  # bash leaves the ~ of --examples=~/own.csv
        with pytest.raises(icl.InputError, match="would destroy"):
            run(TICKETS, "--model", "unused", "--examples", spelt, option, own)


def test_a_misspelt_label_is_placed_by_its_line_in_a_file_of_any_encoding(tmp_path):
    rows = TABLE.assign(text="é" + TABLE["text"], label=["a", "a", "A", *TABLE["label"][3:]])
    rows.to_csv(tmp_path / "all.csv", index=False, encoding="cp1252")
    with pytest.raises(icl.InputError, match=r"all\.csv, line 4: .* 'A' is spelt 'a' on line 2"):
        run(tmp_path / "all.csv", "--model=unused", "--counts=a=2,b=1", "--encoding=cp1252")
