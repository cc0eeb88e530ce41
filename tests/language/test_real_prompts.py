"""The experiment behind the chapter on real prompts."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import isotropy_icl as icl
from isotropy_icl.experiments import real_prompts
from isotropy_icl.runs.experiment import Record
from isotropy_icl.runs.store import to_json
from isotropy_icl.runs.verify import judge

CPU, SMOKE = torch.device("cpu"), real_prompts.PROFILES["smoke"]


def test_a_record_names_the_rows_behind_its_scores_and_holds_no_sentence(tiny):
    unit = list(real_prompts.units(SMOKE.model_copy(update={"models": (tiny(),)}), None))[-1]
    stored = to_json(list(real_prompts.compute(unit, None, CPU, None))[-1].data)
    rows, data = pd.read_csv(real_prompts.TICKETS).set_axis(range(1, 33)), json.loads(stored)
    assert not any(text in stored for text in rows["text"])
    assert data["counts"] == [[4, 2, 1], [1, 4, 2], [2, 1, 4], [1, 1, 1], [2, 2, 2]]
    for counts, shown in zip(data["counts"], data["examples"], strict=True):
        assert rows["label"][shown].value_counts()[data["labels"]].tolist() == counts
        assert not set(shown) & set(data["queries"])

    shown, asked = rows.loc[data["examples"][1]], rows.loc[data["queries"]]
    context = "".join(shown["text"] + " -> " + shown["label"] + "\n")
    labels = [f" {label}" for label in data["labels"]]
    scores = icl.LabelScorer(tiny()).score(context, asked["text"] + " ->", labels)
    np.testing.assert_allclose(data["scores"][1][:6], scores, atol=2e-3)

    record = Record(unit, data, {}, None, None)
    chosen = np.array(data["labels"])[scores.argmax(axis=1)]
    expected = (asked["label"] == chosen).groupby(asked["label"]).mean()[data["labels"]]
    found = real_prompts.table([record]).query("rotation == 1 and cure == 'none'")
    assert found["recall"].tolist() == 2 * expected.tolist()
    np.testing.assert_allclose(found["weight"], [1 / 3] * 3 + [1 / 7, 4 / 7, 2 / 7])
    assert {judge(each)[0] for each in real_prompts.verify(record, CPU)} == {"ok"}


def test_without_the_file_a_record_cannot_be_verified_and_says_where_it_is(monkeypatch):
    monkeypatch.setenv("ISOTROPY_ICL_TABLE", str(real_prompts.TICKETS))
    unit = next(real_prompts.units(real_prompts.PROFILES["recorded"], None))
    with pytest.raises(icl.InputError, match="task-specific-datasets"):
        next(real_prompts.verify(Record(unit, {}, {}, None, None), CPU))
