from dataclasses import replace

import numpy as np
import pytest
import torch

from isotropy_icl.errors import InputError
from isotropy_icl.experiments import get_experiment, load_results
from isotropy_icl.runs.experiment import Record
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.runs.verify import PlainContext

EXPERIMENT = get_experiment("initialisation")
CONTEXT = PlainContext(torch.device("cpu"))
TINY = {"n_classes": 5, "depth": 2, "seeds": 1, "steps": 6, "batch_size": 16}


def first_weights(start):
    unit = next(unit for unit in EXPERIMENT.units(EXPERIMENT.settings("smoke")) if unit.depth == 2)
    return EXPERIMENT.new_model(unit.model_copy(update={"start": start, "depth": 3})).state_dict()


def test_the_negated_start_changes_the_sign_of_every_output_matrix_and_nothing_else():
    usual, negated = first_weights("usual"), first_weights("negated")
    for name, weight in usual.items():
        assert torch.equal(negated[name], -weight if name.endswith("out_proj.weight") else weight)


def test_clones_copy_the_first_layer_of_the_usual_start():
    usual, clones = first_weights("usual"), first_weights("clones")
    assert not torch.equal(*(usual[f"encoder.layers.{i}.linear1.weight"] for i in (0, 2)))
    for name, weight in clones.items():
        first = name.replace("layers.1", "layers.0").replace("layers.2", "layers.0")
        assert torch.equal(weight, usual[first])


def computed(name, **changes):
    plan = Plan.of(get_experiment(name), "smoke", TINY | changes, Store.at(None))
    provenance = {"device": "cpu", "precision": "float32"}
    return [
        Record(unit, plan.experiment.compute(unit, CONTEXT).data, provenance, None, None)
        for unit in plan.units.values()
    ]


def test_the_usual_start_is_the_beginning_of_a_transformer_run():
    table = EXPERIMENT.table(computed("initialisation"))
    (whole,) = computed("transformer", steps=9, test_tasks=1, stable_ranks=2)
    ratios = table.groupby("start").trace_ratio
    expected = np.ravel(whole.data["curve"]["trace_ratio"][TINY["steps"] - 1])
    np.testing.assert_array_equal(ratios.get_group("usual"), expected)
    assert not np.array_equal(ratios.get_group("clones"), expected)
    assert list(table) == list(EXPERIMENT.table([]))


def test_verify_tells_one_start_from_another():
    usual, clones = computed("initialisation")
    for record, agrees in [(clones, True), (replace(clones, data=usual.data), False)]:
        (replay,) = EXPERIMENT.verify(record, CONTEXT)
        assert np.allclose(replay.recorded, replay.recomputed, 0, replay.tolerance) == agrees


def test_an_unknown_start_is_refused_by_name():
    with pytest.raises(InputError, match="'starts' cannot be 'flipped'"):
        load_results("initialisation", overrides={"starts": "flipped"})
