"""The chapter's shortcut and its pooled learner, against whole tasks and the written cost."""

import pytest
import torch
from rehearsal import cells_of, run_cell, source_of

import isotropy_icl as icl
from isotropy_icl.stats import Estimate, agrees

K, DIM, COUNT = 8, 60, 2
SPECTRUM = icl.flat_spectrum(K, 4, 100)


@pytest.fixture(scope="module")
def names():
    """The chapter's functions, with none of its experiments run."""
    found = {"n_queries": 40_000, "chapter": type("Chapter", (), {"device": "cpu"})}
    run_cell("import numpy as np, torch, isotropy_icl as icl", found)
    for cell in cells_of(source_of("sample_complexity")):
        if cell.source.startswith(("def draw", "def attention", "def pooled")):
            run_cell(
                cell.source.rsplit("\n\n\n", 1)[0] if "sweep(" in cell.source else cell.source,
                found,
            )
    return found


@pytest.fixture(scope="module")
def whole():
    tasks = icl.sample_tasks(SPECTRUM, [COUNT] * K, DIM, 10_000, query_class=0)
    members = torch.nn.functional.one_hot(tasks.labels, K).to(tasks.inputs)
    averages = members.mT @ tasks.inputs / COUNT
    return averages @ averages.mT, tasks.query[:, None] @ averages.mT


@pytest.mark.parametrize("learner", ["attention", "pooled"])
def test_2k_coordinates_give_the_errors_of_whole_tasks(names, whole, learner):
    short = names["draw"](SPECTRUM, DIM, seed=0)(COUNT)
    slow, quick = (names[learner](*each, DIM / COUNT).argmax(dim=2) for each in (whole, short))
    wrong = Estimate.share((quick != torch.arange(K)).sum(dim=1), K)
    assert agrees(wrong - Estimate.mean((slow[:, 0] != 0).numpy()), 0, 0.03).passed


def test_the_pooled_learner_minimises_theorem_gs_cost(names, whole):
    gram, overlaps = (part[:200].double() for part in whole)
    misses = overlaps - (gram - DIM / COUNT * torch.eye(K))
    costs = (misses @ gram.inverse() * misses).sum(dim=2)
    scores = names["pooled"](gram, overlaps, DIM / COUNT)[:, 0]
    assert torch.equal(scores.argmax(dim=1), costs.argmin(dim=1))
