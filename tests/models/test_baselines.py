import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isotropy_icl as icl


@given(st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any), st.integers(0, 1000))
def test_nearest_mean_equals_the_plain_distance(counts, seed):
    tasks = icl.sample_tasks(
        [3] * len(counts), counts, 5, 4, seed=seed, shuffle_classes=True, dtype=torch.float64
    )
    expected = np.full((4, len(counts)), -np.inf)
    for t in range(4):
        for k in tasks.labels[t].unique():
            mean = tasks.inputs[t][tasks.labels[t] == k].mean(dim=0)
            expected[t, k] = -(mean - tasks.query[t]).square().sum()
    np.testing.assert_allclose(icl.nearest_mean(tasks), expected)


def test_distances_that_overflow_are_refused():
    tasks = icl.sample_tasks([3, 2], [1, 1], 4, 5)
    with pytest.raises(icl.InputError, match="overflow"):
        icl.nearest_mean(dataclasses.replace(tasks, query=1e30 * tasks.query))
