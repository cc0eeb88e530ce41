import json
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, model_validator

from isotropy_icl._values import apply_overrides, parse_assignments, read_value
from isotropy_icl.errors import InputError
from isotropy_icl.runs.experiment import Settings


class Example(Settings):
    steps: int = Field(10, ge=1)
    rate: float = 0.1
    seeds: tuple[int, ...] = (0,)
    patterns: tuple[tuple[int, ...], ...] = ((1, 1),)
    models: tuple[str, ...] = ("a",)
    words: str | None = "words.csv"
    chat: bool = False
    precision: Literal["auto", "float32"] = "auto"

    @model_validator(mode="after")
    def _fits(self):
        if self.rate > self.steps:
            raise ValueError("rate must be at most steps")
        return self


@pytest.mark.parametrize(
    ("name", "given_as", "meaning"),
    [
        ("steps", "500", 500),
        ("steps", "1e4", 10_000),
        ("steps", np.int64(7), 7),
        ("rate", "1e-4", 0.0001),
        ("rate", ".5", 0.5),
        ("seeds", "3", (3,)),
        ("seeds", "0,1, 2", (0, 1, 2)),
        ("seeds", "[0,1]", (0, 1)),
        ("seeds", "(0, 1)", (0, 1)),
        ("seeds", 3, (3,)),
        ("seeds", range(2), (0, 1)),
        ("seeds", np.arange(2), (0, 1)),
        ("patterns", "[[3,2],[4,1]]", ((3, 2), (4, 1))),
        ("patterns", "[3,2]", ((3, 2),)),
        ("patterns", "3,2", ((3, 2),)),
        ("patterns", [3, 2], ((3, 2),)),
        ("patterns", "[3,2],[4,1]", ((3, 2), (4, 1))),
        ("patterns", "((3,2),(4,1))", ((3, 2), (4, 1))),
        ("models", "org/a,org/b", ("org/a", "org/b")),
        ("models", "['a', 'b']", ("a", "b")),
        ("models", "123", ("123",)),
        ("models", ["a,b"], ("a,b",)),
        ("words", "2024", "2024"),
        ("words", "null", None),
        ("words", Path("null"), "null"),
        ("chat", "true", True),
        ("chat", "False", False),
    ],
)
def test_values_are_read_as_meant(name, given_as, meaning):
    assert apply_overrides(Example(), {name: given_as}) == Example(**{name: meaning})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("step", "5", "Unknown setting 'step'. Did you mean 'steps'"),
        ("steps", "many", "'steps' cannot be 'many'.*integer"),
        ("steps", "1.5", "'steps' cannot be '1.5'"),
        ("steps", "true", "'steps' cannot be 'true'"),
        ("steps", True, "'steps' cannot be True"),
        ("steps", "", "'steps' cannot be ''"),
        ("steps", "1,000", "'steps' cannot be '1,000'"),
        ("steps", "0", "'steps' cannot be 0.*greater than or equal to 1"),
        ("rate", "nan", "'rate' cannot be 'nan'.*finite"),
        ("rate", "11", "rate must be at most steps"),
        ("seeds", "0,x", "'seeds' cannot be '0,x'.*integer"),
        ("seeds", "[0,true]", "'seeds' cannot be"),
        ("seeds", "{4,4,2}", "'seeds' cannot be"),
        ("patterns", "{4,4,2}", "'patterns' cannot be"),
        ("seeds", "[0,1", "'seeds' cannot be"),
        ("chat", "maybe", "'chat' cannot be 'maybe'"),
        ("precision", "half", "'auto' or 'float32'"),
    ],
)
def test_refusals_name_the_setting(name, value, message):
    with pytest.raises(InputError, match=message):
        apply_overrides(Example(), {name: value})


@given(st.lists(st.integers(), min_size=1), st.lists(st.text(), min_size=1))
def test_json_always_means_itself(seeds, models):
    texts = parse_assignments([f"seeds={json.dumps(seeds)}", f"models = {json.dumps(models)}"])
    assert apply_overrides(Example(), texts) == Example(seeds=seeds, models=models)


@pytest.mark.parametrize("assignment", ["steps", "=5", ""])
def test_an_assignment_needs_a_name_and_a_value(assignment):
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse_assignments([assignment])


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("patterns", list[list[int]], "4,4,4"),
        ("seeds", list[int], "(0, 1)"),
        ("models", list[str], "a, 'b'"),
        ("words", str, '"my words.csv"'),
        ("words", str, "it's.csv"),
        ("chat", bool, "False"),
    ],
)
def test_a_build_and_a_run_read_the_same_text_alike(name, kind, text):
    given = parse_assignments([f"{name}={text}"])
    in_a_run = apply_overrides(Example(), given).model_dump(mode="json")[name]
    assert read_value(name, given[name], kind) == in_a_run


@pytest.mark.parametrize("text", ['"{text}" "{label}"', "'a' 'b'", "it's", 'say "x"'])
def test_quotation_marks_inside_a_text_are_kept(text):
    assert apply_overrides(Example(), parse_assignments([f"words={text}"])).words == text
