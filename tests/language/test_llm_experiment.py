"""The experiment of appendix J.2, on the tiny models of this folder's fixtures."""

import dataclasses
import re
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from inline_workers import computed, disagreements, inline_workers
from manual import MANUAL, blocks, commands
from scipy.stats import sem
from typer.testing import CliRunner

import isotropy_icl as icl
from isotropy_icl import cli
from isotropy_icl._values import parse_assignments, read_value
from isotropy_icl.cli import runs
from isotropy_icl.experiments import _language, _llm_design, llm, load_results, make_plan
from isotropy_icl.experiments.llm import prompt_table
from isotropy_icl.language import geometry, pretrained, wordnet
from isotropy_icl.tables import read_words

WORDS = {label: own[:8] for label, own in list(read_words(wordnet.TABLE).items())[:5]}
SMALL = {"patterns": [[2, 2, 2, 2], [1, 2, 5, 1]], "n_prompts": 23, "queries_per_context": 5}
RUSSIAN = [("собака", "животное"), ("лошадь", "животное"), ("берёза", "растение")]


def compute(unit):
    *_, result = llm.compute(unit, WORDS, torch.device("cpu"), None)
    return result


def plan(profile="recorded", **overrides):
    return make_plan("llm", profile, overrides)


@pytest.fixture(scope="module")
def word_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "mine.csv"
    rows = [f"{word};{label}\r\n" for label, own in WORDS.items() for word in own]
    path.write_bytes("".join(["Text;Label\r\n", *rows]).encode("utf-16"))
    return path


@pytest.fixture(scope="module")
def study(tiny, word_file, tmp_path_factory):
    """A researcher's own run by the command line, and what a notebook then reads."""
    folder = tmp_path_factory.mktemp("results")
    settings = {**SMALL, "checked_models": tiny()}
    options = ["--model", tiny(), "--words", str(word_file), "--results", str(folder)]
    options += [f"--set={name}={value}" for name, value in settings.items()]
    with pytest.MonkeyPatch.context() as patch, inline_workers():
        patch.setattr(cli.options, "stop_at_ctrl_c", lambda *_: None)
        printed = CliRunner().invoke(cli.app, ["run", "llm", "--workers", "1", *options])
    assert printed.exit_code == 0, printed.output
    overrides = {**settings, "models": tiny(), "words": word_file}
    return load_results("llm", "recorded", overrides, results=folder), printed.stdout


def test_the_profiles_are_the_papers_design():
    paper, recorded = plan("paper"), plan()
    assert Counter(unit.model for unit in paper.units.values() if unit.subset is not None) == (
        dict.fromkeys(_language.PAPER_MODELS, 500)
    )
    assert {(u.queries_per_context, u.n_prompts, u.n_queried) for u in paper.units.values()} == {
        (1, 200, 5)
    }
    units = [unit for unit in recorded.units.values() if unit.subset is not None]
    larger = [unit for unit in units if unit.model in _llm_design.REDUCED.models]
    assert Counter((u.n_prompts, u.n_contexts, u.check) for u in larger) == {(100, 4, None): 200}
    units = units[: -len(larger)]
    checks = dict.fromkeys(["fresh_context", "float32", "letters"], 60)
    assert Counter(u.check for u in units) == {None: 1000, **checks}
    lead = np.cumsum([1 if "gpt2" in unit.model else -1 for unit in units])
    assert np.abs(lead).max() <= 8


@pytest.mark.parametrize("change", [{"models": "gpt2"}, {"seed": 1}, {"n_subsets": 20}])
def test_a_study_of_ones_own_leaves_the_larger_models_out(change):
    assert not {unit.model for unit in plan(**change).units.values()} & {
        *_llm_design.REDUCED.models
    }


def test_run_prints_the_tables_and_stops_when_subsets_run_out(study):
    results, printed = study
    wide = results.table.pivot(index="subset", columns="pattern", values="accuracy")
    assert not results.missing and 0 < len(wide) < 5
    assert "Table 2" in printed and f"{5 - len(wide)} units are empty" in printed
    assert re.search(f"1-2 +{len(wide)} +{(wide[1] - wide[2]).mean():.3g} ", printed)


def test_run_ends_with_the_command_that_shows_that_run(study):
    results, printed = study
    *command, folder, _, assignment, option, out = shlex.split(printed.splitlines()[-1])
    assert (option, out) == ("--out", "_build/mine")
    assert command == ["isotropy-icl", "build", "--only", "language_models", "--results"]
    settings = read_value("settings", parse_assignments([assignment])["settings"], dict)
    again = load_results("llm", "recorded", settings, results=folder)
    assert again.settings == results.settings
    assert not again.missing


def test_an_absent_model_is_named_first_and_blocks_no_other(study, tiny, word_file, monkeypatch):
    monkeypatch.setattr(cli.options, "stop_at_ctrl_c", lambda *_: None)
    options = ["--words", str(word_file), "--results", str(study[0].records[0].path.parents[1])]
    options += ["--model", "./nowhere", *(f"--set={name}={value}" for name, value in SMALL.items())]
    both = CliRunner().invoke(cli.app, ["run", "llm", *options, "--model", tiny()])
    assert both.stderr.startswith("Skipping ./nowhere. Cannot load")
    assert "Table 2" in both.stdout
    assert "./nowhere" in str(both.exception)
    alone = CliRunner().invoke(cli.app, ["run", "llm", *options])
    assert (both.exit_code, alone.exit_code, alone.stdout) == (1, 1, "")
    assert "no such folder" in str(alone.exception)


def test_a_template_and_an_instruction_reach_the_model(study, tiny, word_file):
    own = {"template": "Word: {text}\\nKind: {label}.", "instruction": "One of {labels}."}
    units = plan(models=tiny(), words=word_file, **SMALL, **own).units
    assert not units.keys() & plan(models=tiny(), words=word_file, **SMALL).units.keys()
    unit = next(unit for unit in units.values() if unit.subset == 0)
    data = compute(unit).data
    words = {label: WORDS[label] for label in data["classes"]}
    context = llm.sample_contexts(unit, words, pattern=1)[0]
    assert re.fullmatch(
        rf"One of {', '.join(words)}\.\n\n(Word: \w+\nKind: \w+\.\n){{8}}Word: \w+\nKind:",
        context.text + context.queries[0],
    )
    scorer = icl.LabelScorer(tiny(), "bfloat16")
    scores = scorer.score(context.text, ["Word: N/A\nKind:"], [f" {label}" for label in words])
    prior = np.divide(data["patterns"][0]["prior"][0], 1000)
    np.testing.assert_allclose(prior, torch.tensor(scores[0]).softmax(0), atol=0.02)


def test_the_encoding_is_no_part_of_the_key(tmp_path):
    rows = "\n".join(["text,label", *(f"{w}{k},{label}" for w, label in RUSSIAN for k in range(3))])
    (path := tmp_path / "ru.csv").write_text(rows, "utf-8")
    unicode = plan(words=path, patterns="2,2")
    path.write_text(rows, "cp1251")
    assert unicode.units == plan(words=path, patterns="2,2", encoding="cp1251").units
    assert list(unicode.inputs) == ["животное", "растение"]


@pytest.mark.parametrize("fast", ["float16", "float32"])
def test_another_precision_is_recorded_and_moves_no_centre(study, monkeypatch, fast):
    monkeypatch.setattr(pretrained, "fast_dtype", lambda *_: fast)
    monkeypatch.setattr(llm, "_last_gram", [])
    centres = study[0].records[0]
    result = compute(centres.unit)
    assert (centres.unit.dtype, result.precision) == ("bfloat16", fast)
    assert result.data["gram"].tolist() == centres.data["gram"]
    assert not disagreements("llm", next(r for r in study[0].records if r.unit.subset == 0))


def test_the_first_token_pools_as_the_embedding_table_says(study, tiny):
    table = transformers.AutoModel.from_pretrained(tiny()).get_input_embeddings().weight.detach()
    encode = pretrained.load_tokenizer(tiny()).encode
    centres = np.array(
        [table[[encode(w)[0] for w in own]].mean(0).numpy() for own in WORDS.values()]
    )
    (pooled,) = (each.data["pooled"] for each in study[0].records if "pooled" in each.data)
    np.testing.assert_allclose(pooled["first token"], geometry.gram_matrix(centres), atol=0.005)


def test_the_tables_say_what_the_public_scorer_says(study, tiny):
    records = study[0].records
    record = next(each for each in records if each.unit.subset == 1)
    words = {label: WORDS[label] for label in record.data["classes"]}
    names, labels = np.array(list(words)), [f" {label}" for label in words]
    scorer, rows, priors = icl.LabelScorer(tiny(), "bfloat16"), [], []
    n_to_majority = 0
    for context in llm.sample_contexts(record.unit, words, pattern=2):
        shown = Counter(line.split()[-1] for line in context.text.splitlines())
        predicted = names[scorer.predict(context.text, context.queries, labels)]
        scores = scorer.score(context.text, [*context.queries, "N/A ->"], labels)
        corrected = names[(scores[:-1] - scores[-1]).argmax(axis=1)]
        priors.append(torch.tensor(scores[-1]).softmax(0))
        texts = [context.text + query for query in context.queries]
        rows += map(list, zip(names[context.answers], predicted, corrected, texts, strict=True))
        n_to_majority += sum(shown[label] > 1 for label in predicted)

    found = prompt_table(record).query("pattern == 2")
    assert found[["answer", "predicted", "corrected", "prompt"]].to_numpy().tolist() == rows
    prior = np.divide(record.data["patterns"][1]["prior"], 1000)
    np.testing.assert_allclose(prior, np.stack(priors), atol=0.02)
    summed = study[0].table.query("subset == 1 and pattern == 2").iloc[0]
    assert (summed.n_prompts, summed.n_contexts, summed.counts) == (23, 5, "5 2 1 1")
    assert summed.accuracy == np.mean([row[0] == row[1] for row in rows])
    assert summed.corrected_accuracy == np.mean([row[0] == row[2] for row in rows])
    assert summed.n_wrong_to_majority == n_to_majority

    members = [list(WORDS).index(name) for name in names]
    gram = np.array(records[0].data["gram"])[np.ix_(members, members)]
    centred = gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()
    assert summed.stable_rank == pytest.approx(centred.trace() / np.linalg.norm(centred, 2))


def test_the_error_of_an_accuracy_is_that_of_its_contexts_means(study):
    record = next(each for each in study[0].records if each.unit.subset == 0)
    unit = record.unit.model_copy(update={"n_prompts": 20})
    outcomes = {name: values[:20] for name, values in record.data["patterns"][0].items()}
    cut = dataclasses.replace(record, unit=unit, data={**record.data, "patterns": [outcomes]})
    means = np.equal(outcomes["answer"], outcomes["predicted"]).reshape(4, 5).mean(axis=1)
    assert llm.table([cut])["accuracy_se"].item() == pytest.approx(sem(means), abs=1e-5)


def test_the_checks_repeat_the_first_prompts_or_draw_fresh_contexts(study):
    found = {r.unit.check: prompt_table(r) for r in study[0].records if r.unit.subset == 0}
    first = found[None].groupby("pattern").head(3)
    assert found["float32"]["prompt"].tolist() == first["prompt"].tolist()
    assert found["fresh_context"]["prompt"].str.rpartition("\n")[0].nunique() == 6
    assert set(found["letters"]["prompt"][0].split()[2::3]) == set("ABCD")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_interruptions_change_no_record(tiny, word_file, tmp_path, monkeypatch, device):
    monkeypatch.setitem(llm._CONTEXTS_A_STEP, device, 2)
    own = SMALL | {"models": tiny(), "words": word_file, "n_subsets": 1}
    whole, cut = (computed("llm", tmp_path / str(s), device, s, **own).records for s in (600, 0))
    assert cut[-1].data == whole[-1].data and not disagreements("llm", cut[-1])


@pytest.mark.parametrize("name", ["answer", "predicted", "corrected"])
def test_verify_notices_changed_outcomes(study, name):
    records = study[0].records
    assert not any(disagreements("llm", record) for record in records)
    record = next(each for each in records if each.unit.subset == 0)
    patterns = [{**p, name: [(k + 1) % 4 for k in p[name]]} for p in record.data["patterns"]]
    assert disagreements(
        "llm", dataclasses.replace(record, data={**record.data, "patterns": patterns})
    )


def test_a_retrained_folder_is_another_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "mine")
    before = plan(models=folder, n_subsets=1).units
    shutil.copy(f"{tiny('qwen2')}/model.safetensors", folder)
    assert not before.keys() & plan(models=folder, n_subsets=1).units.keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "mine.csv has 5 classes, but the patterns have 7"),
        ({"patterns": "9,1,1"}, "need 9 in every class, but 'action' has 8"),
        ({"patterns": "8,8,8"}, "need 9 in every class"),
        ({"patterns": "[[2,2],[3,2,1]]"}, "they have 2 and 3"),
        ({"patterns": "2,0"}, "'patterns' cannot be"),
        ({"patterns": "2,1", "n_minority": 3}, "n_minority is 3"),
        ({"template": "{label}: {text}"}, "needs {text} and then {label}"),
        ({"template": "{text} {text} {label}"}, "once each"),
        ({"template": "{text} {label}", "arrow": "="}, "only one of them"),
    ],
)
def test_settings_that_the_words_cannot_fill_are_refused(word_file, overrides, message):
    with pytest.raises(icl.InputError, match=message):
        plan(words=word_file, **overrides)


def test_a_prompt_beyond_the_window_is_refused_before_any_work(tiny, tmp_path):
    overrides = {"models": tiny(max_position_embeddings=64)}
    with pytest.raises(icl.InputError, match=r"can reach \d+ tokens, but the window .* is 64"):
        load_results("llm", "smoke", overrides, results=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_manuals_table_fits_its_command_which_ends_as_the_manual_says(tmp_path, monkeypatch):
    page = MANUAL / "own-model-and-words.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-words.csv").write_text(blocks(page, "text")[0])
    run, build = commands(page)[:2]
    overrides = runs._overrides(run[8::2], [run[4]], run[6], None)
    assert shlex.split(runs._next_step(plan(**overrides), None).splitlines()[-1]) == build
