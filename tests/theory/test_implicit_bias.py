"""The solver's duals, against the path that gradient descent takes."""

import numpy as np
import torch
from scipy.integrate import solve_ivp

import isotropy_icl as icl


def test_descent_ends_with_the_duals_as_its_weights():
    """Assumption 10 with η/B for η: t exp(-margin) / B tends to each dual, at η = 1."""
    tasks = icl.sample_tasks([5, 4, 3], [4] * 3, 4, 6, dtype=torch.float64)
    signals = tasks.signal_vectors().numpy()
    features = np.einsum("tki,tj->tkij", signals[:, :1] - signals[:, 1:], tasks.query)
    features = features.reshape(6, 2, 16)

    def weights(log_t, w):
        margins = features @ w
        return np.exp(log_t - margins) / (1 + np.exp(-margins).sum(1, keepdims=True)) / 6

    def velocity(log_t, w):
        return np.tensordot(weights(log_t, w), features)

    end = solve_ivp(velocity, [0, 2000], np.zeros(16), "LSODA", rtol=1e-10, atol=1e-10).y[:, -1]
    duals = icl.max_margin(tasks, tolerance=1e-10).dual[:, 1:]
    np.testing.assert_allclose(weights(2000, end), duals, rtol=1e-3, atol=1e-8)
