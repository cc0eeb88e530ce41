import dataclasses
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch

import isotropy_icl as icl
from isotropy_icl._project import shipped_root
from isotropy_icl._values import parse_assignments
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.experiments import get_experiment, load_results
from isotropy_icl.experiments.training.protocol import Point, frame_of, grid, tasks_at
from isotropy_icl.experiments.transformer.measures import head_table, point_rows
from isotropy_icl.models.recipe import as_tokens
from isotropy_icl.models.transformer import Architecture, Transformer
from isotropy_icl.runs import encoding
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.runs.verify import PlainContext

CPU = torch.device("cpu")
NAMES = ["transformer", "linear"]
TINY = {
    "n_classes": 5,
    "seeds": 1,
    "steps": 12,
    "batch_size": 8,
    "stable_ranks": 3,
    "energies": 120,
}


@pytest.fixture(autouse=True)
def small_draws(request, monkeypatch):
    if "shipped" not in request.node.name:
        monkeypatch.setattr("isotropy_icl.models.recipe.TASKS_A_DRAW", 40)


def units_of(name, profile="paper", **overrides):
    plan = Plan.of(get_experiment(name), profile, overrides, Store.at(None))
    return list(plan.units.values())


def record_into(folder, name, **overrides):
    """Computed in this process and stored as the runner would."""
    experiment = get_experiment(name)
    plan = Plan.of(experiment, "smoke", overrides, Store.at(folder))
    plan.store.prepare(name)
    for key, unit in plan.units.items():
        result = experiment.compute(unit, PlainContext(CPU))
        provenance = {"device": "cpu", "hardware": "x", "wall_seconds": 1.0}
        provenance["precision"] = result.precision
        encoded = encoding.encode_record(plan.identities[key], result, provenance)
        plan.store.write_record(plan.record_path(key), *encoded)
    return plan.results()


def disagreements(name, record):
    return [
        comparison.what
        for comparison in get_experiment(name).verify(record, PlainContext(CPU))
        if np.abs(np.subtract(comparison.recorded, comparison.recomputed)).max()
        > comparison.tolerance
    ]


def test_the_paper_profile_is_appendix_j1():
    units = units_of("transformer")
    assert len(units) == 60
    assert {(u.n_classes, u.depth) for u in units} == {(k, n) for k in (5, 10) for n in (1, 3, 5)}
    for unit in units:
        assert unit.architecture() == Architecture(unit.n_classes, 20, unit.depth, 2, 128, 512, 0.1)
        assert (unit.steps, unit.batch_size, unit.learning_rate) == (10_000, 128, 1e-4)
        assert (unit.examples_per_class, unit.test_tasks, unit.checkpoint) == (
            10,
            1000,
            not unit.seed,
        )
    five, ten = units[:2]
    assert five.stable_ranks == (1.5, 2, 2.5, 3, 3.5) and five.energies == (120, 240)
    assert ten.stable_ranks == tuple(np.arange(1.5, 6.1, 0.5)) and ten.energies == (480,)
    assert five.spectrum == pytest.approx(np.sqrt(20) * np.array([2, *[np.sqrt(2)] * 4]))


def test_the_recorded_profile_is_part_of_the_papers():
    recorded = units_of("transformer", "recorded")
    assert set(recorded) < set(units_of("transformer"))
    assert [u.depth > 1 for u in recorded] == [False] * 20 + [True] * 12
    assert units_of("linear", "recorded") == units_of("linear")


def test_test_tasks_have_minority_queries_and_shuffled_names():
    unit = units_of("transformer", n_classes=5)[0]
    tasks = tasks_at(unit, Point(120.0, 3, 2.0))
    counts = torch.nn.functional.one_hot(tasks.labels).sum(dim=1)
    assert (counts.sort(descending=True).values == torch.tensor([5, 4, 3, 2, 1])).all()
    query_counts = counts.gather(1, tasks.query_label[:, None]).flatten()
    assert query_counts.bincount() / 1000 == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.05)
    assert counts.argmax(dim=1).bincount() / 1000 == pytest.approx([0.2] * 5, abs=0.05)
    assert icl.stable_rank(tasks.centers[0]) == pytest.approx(2, rel=1e-4)
    assert tasks.centers[0].square().sum() == pytest.approx(120, rel=1e-4)


def test_the_minority_is_by_count_and_not_by_position():
    own = {"patterns": [[1, 9, 2, 8, 7]], "minority_classes": 2, "shuffle_classes": False}
    unit = units_of("linear", n_classes=5, **own)[0]
    assert tasks_at(unit, grid(unit)[0]).query_label.unique().tolist() == [0, 2]


def test_models_of_one_seed_meet_the_same_tasks_and_other_seeds_do_not():
    small = {"n_classes": 5, "test_tasks": 3}
    linear, other_seed = units_of("linear", **small)[:2]
    deep = units_of("transformer", depth=3, **small)[0]
    queries = [tasks_at(unit, grid(unit)[7]).query for unit in (linear, deep, other_seed)]
    assert torch.equal(queries[0], queries[1]) and not torch.equal(queries[0], queries[2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_classes": 7}, "also needs the settings spectrum"),
        ({"dim": 8}, "dim must be at least 10"),
        ({"patterns": [[3, 3, 3, 3, 3]]}, "set n_classes=5"),
        ({"n_classes": 5, "patterns": [[3, 3, 3, 3, 0]]}, "'patterns'"),
        ({"n_classes": 5, "spectrum": [1, 1, 1, 1, -1]}, "non-negative"),
        ({"stable_ranks": 6}, "from 1 to n_classes = 5"),
        ({"minority_classes": 6}, "at most n_classes = 5"),
        ({"heads": 3}, "multiple of heads"),
        ({"width": 16, "embedding": "padding"}, "at least dim + n_classes = 30"),
        ({"dropout": 1}, "'dropout'"),
        ({"depth": []}, "'depth'"),
    ],
)
def test_bad_settings_are_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        units_of("transformer", **overrides)


class Interrupted(Exception):
    pass


@dataclasses.dataclass
class StopAtEverySave(PlainContext):
    period: int = 5
    calls: int = 0
    stored: bytes | None = None

    def save_due(self):
        self.calls += 1
        return self.calls % self.period == 0

    def save(self, state):
        self.stored = encoding.encode_state(state, {})
        raise Interrupted

    def restore(self):
        return self.stored and encoding.decode_state(self.stored)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "extra"), [("transformer", {"depth": 3, "precision": "bfloat16"}), ("linear", {})]
)
def test_interruptions_in_training_and_testing_change_nothing(name, extra, device):
    experiment, (unit,) = get_experiment(name), units_of(name, "smoke", **TINY, **extra)
    expected = experiment.compute(unit, PlainContext(torch.device(device)))
    context = StopAtEverySave(torch.device(device))
    for _ in range(3):  # after steps 5 and 10, and at the third test point
        with pytest.raises(Interrupted):
            experiment.compute(unit, context)
    resumed = experiment.compute(unit, context)
    assert context.calls == 12 + 5
    assert json.dumps(resumed.data) == json.dumps(expected.data)
    torch.testing.assert_close(resumed.tensors, expected.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("transformer", {"learning_rate": 1e30}),
        ("transformer", {"learning_rate": 100, "weight_decay": 0}),
        ("linear", {"learning_rate": 1e6}),
    ],
)
def test_a_diverged_run_is_an_error(name, overrides):
    unit = units_of(name, "smoke", **TINY, **overrides)[0]
    with pytest.raises(IclError, match=r"diverged.*learning_rate"):
        get_experiment(name).compute(unit, PlainContext(CPU))


def test_trained_linear_attention_approaches_the_identity_and_its_exact_error(tmp_path):
    longer = {"steps": 150, "batch_size": 40, "learning_rate": 0.01, "test_tasks": 1000}
    results = record_into(tmp_path, "linear", **TINY | longer)
    (record,) = results.records
    assert record.data["curve"]["trace_ratio"][-1] > 3 > 1 > record.data["initial_trace_ratio"]
    spectrum = icl.spiked_spectrum(5, 3, 120)
    error = icl.error_rate(spectrum, [3] * 5, 10, weight=record.data["weight"], n_tasks=20_000)
    assert results.table.accuracy[0] == pytest.approx(1 - error.value, abs=0.03)


@pytest.mark.parametrize("name", NAMES)
def test_verify_accepts_a_record_and_notices_changes(name, tmp_path):
    record = record_into(tmp_path, name, **TINY).records[0]
    assert disagreements(name, record) == []
    record.data["first_losses"][2] += 0.01
    record.data["grid"]["accuracy"][0] += 0.02
    assert [what.split()[0] for what in disagreements(name, record)] == ["loss", "accuracy"]


@pytest.mark.parametrize("name", NAMES)
def test_the_table_keeps_its_columns_when_empty(name, tmp_path):
    table = record_into(tmp_path, name, **TINY).table
    assert list(get_experiment(name).table([]).columns) == list(table.columns)
    assert {"n_classes", "seed", "steps", "pattern", "stable_rank", "accuracy"} <= set(table)
    assert table.loc[4, ["pattern", "counts"]].tolist() == [5, "7 3 2 2 1"]


def planted_model(gain):
    """Head 2 scores with W = gain · I, and head 1 attends evenly."""
    model = Transformer(Architecture(5, 8, width=16, feedforward=4, embedding="padding")).eval()
    projection = model.encoder.layers[0].self_attn.in_proj_weight.data.zero_()
    projection[8:16, :8] = gain * 8**0.5 * torch.eye(8)
    projection[24:32, :8] = torch.eye(8)
    return model


def test_without_noise_the_log_count_prediction_is_exact():
    noisy = icl.sample_tasks([2] * 5, [7, 3, 2, 2, 1], 8, 60, [2, 4], shuffle_classes=True)
    task = torch.arange(60)
    tasks = dataclasses.replace(
        noisy,
        inputs=noisy.centers[task[:, None], noisy.labels],
        query=noisy.centers[task, noisy.query_label],
    )
    pairs = pd.DataFrame(point_rows(planted_model(0.25), tasks)[1])
    expected = np.log(pairs.rival_count / pairs.query_count) - 0.25 * 4  # orthogonal centres
    for score in ("head", "predicted"):
        np.testing.assert_allclose(pairs[f"{score}_gap"], expected, atol=2e-4)
        np.testing.assert_array_equal(pairs[f"{score}_error"], expected > 0)
    assert pairs.n_pairs.sum() == 60 * 4


def test_the_head_table_finds_a_planted_diagonal():
    tasks = icl.sample_tasks([20] * 5, [2] * 5, 8, 50, None)
    heads = pd.DataFrame(head_table(planted_model(0.25), tasks)).query("pull_back == 'embedding'")
    measures = ["head", "trace", "trace_ratio", "positive_share", "own_class"]
    np.testing.assert_allclose(
        heads[measures], [[1, 0, 0, 0, 0.2], [2, 2, 8**0.5, 1, 1]], atol=1e-3
    )


def test_a_loaded_checkpoint_is_the_model_that_was_tested(tmp_path):
    own = {"steps": 12, "batch_size": 8, "stable_ranks": 3, "energies": 120}
    (record,) = record_into(tmp_path, "transformer", n_classes=5, depth=2, **own).records
    model = icl.load_transformer(5, 2, profile="smoke", results=tmp_path, **own)
    for point, accuracy in zip(grid(record.unit), frame_of(record, "grid").accuracy, strict=True):
        tasks = tasks_at(record.unit, point)
        assert (model(tasks).argmax(dim=1) == tasks.query_label).sum() == round(100 * accuracy)
    np.testing.assert_allclose(model.key_query(), record.data["key_query"], atol=1e-5)
    unusual = icl.sample_tasks([9] * 5, [40, 0, 1, 0, 0], 10, 3, dtype=torch.float64)
    assert model(unusual).shape == (3, 5)
    with pytest.raises(InputError, match="trained with n_classes=5 and dim=10"):
        model(icl.sample_tasks([1, 1, 1], [1, 1, 1], dim=20, n_tasks=2))


def test_a_missing_checkpoint_names_the_command_that_makes_it(tmp_path):
    own = {"steps": 3, "stable_ranks": np.array([2.0, 3.0]), "norm": "pre"}
    with pytest.raises(InputError, match="isotropy-icl run transformer") as refusal:
        icl.load_transformer(5, 2, 1, profile="smoke", results=tmp_path, **own)
    words = shlex.split(str(refusal.value).partition("Train it with: ")[2])
    record_into(tmp_path, "transformer", **parse_assignments(w for w in words if "=" in w))
    assert icl.load_transformer(5, 2, 1, profile="smoke", results=tmp_path, **own)


@pytest.mark.parametrize("precision", ["fastest", "float32"])
@pytest.mark.parametrize("name", NAMES)
def test_todays_code_still_reproduces_the_shipped_records(name, precision, monkeypatch):
    """Fails if a random stream changes, as in sample_tasks: that would orphan the recorded runs."""
    if precision == "float32":  # as on a CPU without bfloat16
        module = "isotropy_icl.experiments.training.protocol"
        monkeypatch.setattr(f"{module}.fastest_dtype", lambda device: torch.float32)
    results = load_results(name, results=shipped_root() / "results")
    assert disagreements(name, results.records[0]) == []


@pytest.mark.parametrize("name", NAMES)
def test_the_shipped_records_are_exactly_the_recorded_profile(name):
    """A changed default would orphan hours of runs, and leave the book's panels empty."""
    plan = Plan.of(get_experiment(name), "recorded", {}, Store.at(shipped_root() / "results"))
    assert not plan.other_records()
    assert not plan.missing()


def test_the_shipped_checkpoints_fit_in_ten_megabytes():
    first_seeds = [unit for unit in units_of("transformer", "recorded") if unit.checkpoint]
    weights = [Transformer(unit.architecture()).parameters() for unit in first_seeds]
    assert len(first_seeds) == 6
    assert sum(2 * p.numel() for parameters in weights for p in parameters) < 9.5e6


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [{"dim": 10**6}, {"batch_size": 10**12}, {"steps": 10**14}])
def test_a_run_beyond_memory_is_refused_by_its_settings(name, size):
    ((setting, value),) = size.items()
    with pytest.raises(InputError, match=f"{setting}={value}.*GB is free"):
        get_experiment(name).compute(units_of(name, "smoke", **size)[0], PlainContext(CPU))


@pytest.mark.parametrize("name", NAMES)
def test_the_callers_torch_settings_change_no_record(name):
    experiment, unit = get_experiment(name), units_of(name, "smoke", **TINY)[0]
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        found = experiment.compute(unit, PlainContext(CPU))
    assert found.data == experiment.compute(unit, PlainContext(CPU)).data


@pytest.mark.parametrize("mask", ["none", "query"])
def test_a_long_prompt_needs_no_score_for_every_pair_of_tokens(mask):
    network = Transformer(Architecture(2, 3, depth=3, width=8, feedforward=8, mask=mask))
    tasks = icl.sample_tasks([3, 2], [1000, 500], dim=3, n_tasks=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        logits = icl.TrainedTransformer(network)(tasks)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1500**2
    torch.testing.assert_close(logits, network(as_tokens(tasks)))
