import copy
import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import isotropy_icl as icl

DRAWN = icl.sample_tasks([3, 2, 1], [2, 1, 1], dim=4, n_tasks=5, query_class=None)
ARRAYS = {name: part.numpy() for name, part in vars(DRAWN).items() if name != "centers"}


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.tensor, np.float64])
def test_arrays_without_centres_give_the_same_logits(convert):
    tasks = icl.Tasks(*map(convert, ARRAYS.values()))
    assert (tasks.n_classes, tasks.centers, tasks.labels.dtype) == (3, None, torch.int64)
    for model in (icl.linear_attention, icl.nearest_mean):
        torch.testing.assert_close(model(tasks).float(), model(DRAWN))


def test_reversed_views_frames_and_mixed_precision_are_read():
    parts = {name: part[::-1] for name, part in ARRAYS.items()}
    parts |= {
        "query": pd.DataFrame(parts["query"], dtype=float),
        "labels": np.uint8(parts["labels"]),
    }
    found = icl.nearest_mean(icl.Tasks(**parts))
    torch.testing.assert_close(found.flip(0).float(), icl.nearest_mean(DRAWN))


def test_copies_keep_a_class_that_no_label_names():
    tasks = icl.Tasks(**ARRAYS, n_classes=7)
    for other in (
        dataclasses.replace(tasks, query=2 * tasks.query),
        copy.deepcopy(tasks),
        pickle.loads(pickle.dumps(tasks)),
        icl.Tasks(**vars(tasks)),
    ):
        assert other.signal_vectors().shape == (5, 7, 4)


def test_drawn_tasks_come_apart_into_five_tensors():
    assert len(icl.Tasks(*(part[:2] for part in vars(DRAWN).values()))) == 2
    assert torch.equal(icl.Tasks(*dataclasses.astuple(DRAWN)).centers, DRAWN.centers)
    assert dataclasses.replace(DRAWN, centers=None).n_classes == 3
    two = {"labels": DRAWN.labels % 2, "query_label": DRAWN.query_label % 2}
    assert dataclasses.replace(DRAWN, centers=DRAWN.centers[:, :2], **two).n_classes == 2


def test_gradients_reach_the_inputs():
    inputs = DRAWN.inputs.clone().requires_grad_()
    icl.linear_attention(dataclasses.replace(DRAWN, inputs=inputs)).sum().backward()
    torch.testing.assert_close(inputs.grad, DRAWN.query[:, None].expand(5, 4, 4) / 4)


FROM_ONE = {"labels": ARRAYS["labels"] + 1, "query_label": ARRAYS["query_label"] + 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (FROM_ONE, "No label is 0"),
        ({**FROM_ONE, "n_classes": 3}, r"labels\[0, 3\] is 3.*from 0 to 2"),
        ({**FROM_ONE, "centers": DRAWN.centers}, r"labels\[0, 3\] is 3.*from 0 to 2"),
        ({"labels": ARRAYS["labels"] - 1}, r"labels\[0, 0\] is -1"),
        ({"query_label": [0, 1, 0.5, 0, 0]}, r"query_label\[2\] is 0.5"),
        ({"query_label": [0, 1, np.nan, 0, 0]}, r"query_label\[2\] is nan"),
        ({"query_label": list("abcab")}, "query_label must be an array of real numbers"),
        ({"query": np.ones((5, 3))}, r"\(5, 3\), but must be \[task = 5, dim = 4\]"),
        ({"query": np.full((5, 4), np.inf)}, r"query\[0, 0\] is inf"),
        ({"inputs": np.ones((5, 4))}, r"\(5, 4\), but must be \[task, example, dim\]"),
        ({"inputs": np.ones((5, 0, 4))}, "not empty"),
        ({"inputs": [[[1]], [[1, 2]]]}, "inputs must be an array"),
        ({"inputs": None}, "inputs is None"),
        ({"n_classes": "3"}, "n_classes must be a whole number"),
    ],
)
def test_bad_parts_are_named(change, message):
    with pytest.raises(icl.InputError, match=message):
        icl.Tasks(**{**ARRAYS, **change})
