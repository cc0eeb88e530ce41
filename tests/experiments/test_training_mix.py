import numpy as np
import pytest
import torch
from scipy import stats

import isotropy_icl as icl
from isotropy_icl._project import shipped_root
from isotropy_icl.experiments import get_experiment
from isotropy_icl.experiments.training.protocol import grid, tasks_at
from isotropy_icl.experiments.training_mix.recipe import MixedRecipe
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.runs.verify import PlainContext

EXPERIMENT = get_experiment("training_mix")


def units_of(name, profile, **overrides):
    return list(Plan.of(get_experiment(name), profile, overrides, Store.at(None)).units.values())


def test_random_counts_are_uniform_over_the_ways_to_fill_every_class():
    tasks = MixedRecipe((3, 2, 1), 3, 2, random_counts=True).sample(3000, seed=0)
    ways, frequencies = tasks.class_counts().unique(dim=0, return_counts=True)
    assert len(ways) == 10 and ways.min() == 1 and (ways.sum(dim=1) == 6).all()
    assert stats.chisquare(frequencies).pvalue > 1e-3
    own = tasks.class_counts().gather(1, tasks.query_label[:, None])
    assert own.float().mean() == pytest.approx(2, abs=0.06)  # a large class is not asked more


def test_random_spectra_are_spiked_with_uniform_stable_rank_and_the_same_energy():
    tasks = MixedRecipe((4, 2, 2, 1), 5, 2, stable_ranks=(1.5, 3.5)).sample(300, seed=0)
    spectra = torch.linalg.svdvals(tasks.centers)
    ranks = [icl.stable_rank(spectrum) for spectrum in spectra]
    np.testing.assert_allclose(spectra, [icl.spiked_spectrum(4, r, 25) for r in ranks], atol=1e-4)
    assert stats.kstest(ranks, "uniform", (1.5, 2)).pvalue > 1e-3


def test_the_mixes_of_a_seed_differ_only_in_what_they_name():
    drawn = {
        unit.mix: unit.recipe().sample(200, seed=1)
        for unit in units_of("training_mix", "recorded", seeds=1)
    }
    balanced, task = drawn["balanced"], torch.arange(200)
    assert (balanced.class_counts() == 3).all()
    np.testing.assert_allclose(
        torch.linalg.svdvals(balanced.centers[0]), icl.training_spectrum(10), rtol=1e-4
    )
    noise = balanced.inputs - balanced.centers[task[:, None], balanced.labels]
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-3
    for mix, tasks in drawn.items():
        assert torch.equal(tasks.labels, balanced.labels) == (mix in ("balanced", "spectra"))
        assert torch.equal(tasks.centers, balanced.centers) == (mix in ("balanced", "counts"))
        found = tasks.inputs - tasks.centers[task[:, None], tasks.labels]
        torch.testing.assert_close(found, noise)
        assert (tasks.query - tasks.centers[task, tasks.query_label]).std() < 1.05


def test_the_test_tasks_are_those_of_appendix_j1():
    mixed = units_of("training_mix", "recorded", test_tasks=3)[3]
    plain = units_of("transformer", "recorded", test_tasks=3, n_classes=10)[0]
    assert grid(mixed) == grid(plain)
    assert torch.equal(*(tasks_at(unit, grid(unit)[7]).query for unit in (mixed, plain)))


def test_a_run_tests_the_model_and_the_nearest_mean_at_every_point():
    unit = units_of("training_mix", "smoke", mixes="both", steps=3)[0]
    result = EXPERIMENT.compute(unit, PlainContext(torch.device("cpu")))
    tasks = tasks_at(unit, grid(unit)[-1])
    right = icl.nearest_mean(tasks).argmax(dim=1) == tasks.query_label
    assert result.data["grid"]["nearest_mean_accuracy"][-1] == pytest.approx(right.float().mean())
    assert len(result.data["grid"]["accuracy"]) == 10 and result.tensors is None


def test_todays_code_replays_a_shipped_run_of_each_mix():
    plan = Plan.of(EXPERIMENT, "recorded", {}, Store.at(shipped_root() / "results"))
    records = plan.results().records
    assert records and not plan.missing() and not plan.other_records()
    for record in records[:4]:
        (losses,) = EXPERIMENT.verify(record, PlainContext(torch.device("cpu")))
        np.testing.assert_allclose(losses.recomputed, losses.recorded, atol=losses.tolerance)
