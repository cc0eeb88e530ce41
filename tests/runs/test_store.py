import errno
import getpass
import json
import os
import socket
from pathlib import Path

import pytest
from safetensors.torch import load_file

from isotropy_icl.errors import IclError
from isotropy_icl.runs.runner import run

pytestmark = pytest.mark.usefixtures("inline")

# Written by the first release. It must stay readable, and must still be found by its key.
FORMAT_1 = """{
"format":1,
"experiment":"toy",
"revision":1,
"unit":{"seed":1,"steps":6,"scale":1.0},
"inputs":"066f70cb15aeb49ac2c61fba5393c8033e33ca23f571387e9a6df8914a7ff111",
"checkpoint":null,
"provenance":{"commit":"49875dd2e64b834fa5b82efdfb7345b6b09d306c","dirty":true,
"source":"381ad02c05d6",
"versions":{"isotropy-icl":"0.1.0","python":"3.11.7","numpy":"2.4.6","torch":"2.13.0+cpu"},
"profile":"recorded","device":"cpu","hardware":"AMD EPYC","system":"Linux","threads":1,
"precision":"float32","model_revision":null,"group_size":1,"wall_seconds":0.001,
"cpu_seconds":0.001,"finished":"2026-12-25T05:44:43Z"},
"data":{"end":[2.1521222591400146,-3.7698850631713867,-1.9049315452575684,-0.1881866455078125],
"words":["cat"],"threads":1},
"sha256":"b47b636b5c7e53f632a481129d239ad4aab0582ee6a6bfbce5cab8bd314505e0"
}
"""


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_record_of_format_1_is_found_and_read(plan):
    Path("out/toy/inputs").mkdir(parents=True)
    Path("out/toy/inputs", f"{json.loads(FORMAT_1)['inputs']}.json").write_text('["cat"]')
    Path("out/toy/any-label.5c8926d18e2472cc.json").write_text(FORMAT_1, newline="\r\n")
    (record,) = plan().results().records
    assert (record.unit.seed, record.inputs) == (1, ["cat"])
    assert record.data["end"][0] == 2.1521222591400146


def test_provenance_names_the_code_and_not_the_machine(plan, tmp_path):
    run(plan())
    provenance = plan().results().records[0].provenance
    assert provenance["precision"] == "float32"
    assert provenance["device"] == "cpu"
    assert {"torch", "numpy", "python", "isotropy-icl"} <= provenance["versions"].keys()
    assert provenance["hardware"] and provenance["wall_seconds"] >= 0
    text = json.dumps(provenance)
    assert str(tmp_path) not in text
    assert f'"{socket.gethostname()}"' not in text and f'"{getpass.getuser()}"' not in text


def test_key_follows_settings_inputs_and_revision(plan, toy, monkeypatch):
    keys = set(plan().units)
    assert keys == set(plan(scale="1").units) < set(plan(profile="paper").units)
    assert not keys & set(plan(scale=2).units)
    assert not keys & set(plan(words=["dog"]).units)
    run(plan())
    monkeypatch.setattr(toy, "REVISION", 2)
    assert len(plan().missing()) == 3
    assert plan().other_records() == []


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def inputs_of(record):
    return next(record.path.parent.glob("inputs/*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: truncate(r.path), r"seed0.*json is truncated"),
        (lambda r: r.path.write_bytes(b"\xff\x00\x80"), r"seed0.*json is truncated"),
        (lambda r: r.path.write_text("[]"), r"seed0.*no valid 'format'"),
        (lambda r: edit(r.path, '"format":1', '"format":2'), r"seed0.*format 2.*Upgrade"),
        (lambda r: edit(r.path, '"data"', '"date"'), r"seed0.*no valid 'data'"),
        (lambda r: edit(r.path, "-1.3", "-1.4"), r"seed0.*checksum"),
        (lambda r: edit(r.path, '"threads":1', '"threads":NaN'), r"seed0.*not a JSON record"),
        (lambda r: r.path.write_text(FORMAT_1), r"seed0.*another unit"),
        (lambda r: truncate(r.checkpoint), r"seed0.*safetensors, which is truncated"),
        (lambda r: r.checkpoint.unlink(), r"seed0.*safetensors, which is missing"),
        (lambda r: edit(inputs_of(r), "cat", "cow"), r"inputs.*json was changed"),
        (lambda r: inputs_of(r).unlink(), r"inputs.*json, which is missing"),
    ],
)
def test_damage_is_named_and_nothing_is_overwritten(plan, damage, message):
    run(plan())
    damage(plan().results().records[0])
    before = snapshot("out")
    with pytest.raises(IclError, match=message):
        run(plan(profile="paper"))
    assert snapshot("out") == before


def test_a_disk_failing_at_any_write_leaves_only_whole_records(plan, monkeypatch, finished):
    settings, code = {"seeds": [0, 1], "steps": 2}, errno.ENOSPC
    # The probe, the inputs, and for each unit two states and a record; one checkpoint.
    for n_good in range(9):
        folder, allowance = f"disk{n_good}", iter(range(n_good))

        def fsync(_, allowance=allowance):
            if next(allowance, None) is None:
                raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(IclError, match=f"Cannot write {folder}.*{os.strerror(code)}"):
            run(plan(folder, **settings))
        assert not list(Path(folder).rglob("*.draft"))
        monkeypatch.setattr(os, "fsync", lambda _: None)
        run(plan(folder, **settings))
        assert finished(plan(folder, **settings)) == [0, 1]


def test_a_file_in_place_of_the_folder(plan):
    Path("taken").write_text("mine")
    with pytest.raises(IclError, match="taken is a file"):
        plan("taken")
    with pytest.raises(IclError, match=r"Cannot write taken.below"):
        run(plan("taken/below"))
    assert Path("taken").read_text() == "mine"


def test_shipped_results_are_read_and_never_written(plan):
    run(plan("shipped/results"))
    before = snapshot("shipped")
    assert run(plan(None, "paper")) == 1
    assert snapshot("shipped") == before
    assert [path.name[:5] for path in Path("isotropy-results/toy").glob("*.json")] == ["seed3"]
    assert len(plan(None, "paper").results().records) == 4
    assert len(plan("isotropy-results", "paper").missing()) == 3


def test_a_label_cannot_leave_the_folder(plan, toy, monkeypatch):
    monkeypatch.setattr(toy, "label", lambda _: "../../My model.v2/é " + "x" * 300)
    path = plan().path(min(plan().units))
    assert path.parent == Path("out/toy")
    assert len(path.name) < 120


def test_the_manuals_checking_script_accepts_records_and_catches_an_edit(plan):
    manual = Path(__file__).parents[2] / "book/manual/runs.md"
    script = manual.read_text(encoding="utf-8").split("```python")[-1].split("```")[0]
    run(plan(None))
    exec(script, {})
    record = plan(None).results().records[0]
    assert load_file(record.checkpoint)["position"].tolist() == record.data["end"]
    edit(record.path, "-1.3", "-1.4")
    with pytest.raises(AssertionError):
        exec(script, {})
