"""What appendix G says of the solver's solution and of the sampler's tasks."""

import numpy as np
import pytest

import isotropy_icl as icl


def differences(tasks):
    signals = tasks.signal_vectors().double().numpy()
    return signals[:, :1] - signals[:, 1:]


@pytest.mark.parametrize("n_tasks", [1, 6, 40])
def test_the_three_steps_of_the_trace_ratio_bound(n_tasks):
    tasks = icl.sample_tasks(icl.spiked_spectrum(8, 6, 600), [5] * 8, 12, n_tasks)
    features = np.einsum("tki,tj->tkij", differences(tasks), tasks.query).reshape(-1, 144)
    worst_margin = (features @ np.eye(12).ravel()).min()
    solution = icl.max_margin(tasks)
    total, norm = solution.dual.sum(), np.linalg.norm(solution.weight)
    assert worst_margin > 0
    assert total * np.abs(features @ features.T).mean(axis=1).max() >= 1
    assert np.trace(solution.weight) >= worst_margin * total
    assert norm <= 12**0.5 / worst_margin
    assert norm**2 == pytest.approx(total, rel=1e-6)


def test_a_signal_difference_carries_the_noise_of_both_classes():
    """Theorem 21(3): with one class's noise in the offset, the mean would be 0.98."""
    tasks = icl.sample_tasks(icl.training_spectrum(10), [10] * 10, 20, 4000)
    lengths = np.sum(differences(tasks) ** 2, axis=2).mean(axis=1)
    assert lengths.mean() == pytest.approx(1, abs=0.008)
