import pytest

import isotropy_icl as icl
from isotropy_icl._values import read_value


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ("[5,4,3]", list[int], [5, 4, 3]),
        ("5, 4, 3", list[int], [5, 4, 3]),
        (2, list[float], [2.0]),
        ("[[5,5],[9,1]]", list[list[int]], [[5, 5], [9, 1]]),
        ("['a', 'b']", list[str], ["a", "b"]),
        ("org/model", list[str], ["org/model"]),
        ("false", bool, False),
        ("1e4", int, 10_000),
        ("None", int, None),
        ("[draft]", str, "[draft]"),
        (2024, str, "2024"),
    ],
)
def test_text_is_read_as_meant(value, kind, expected):
    found = read_value("name", value, kind)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "kind"),
    [("[5,x]", list[int]), (2.5, int), ("true", int), ("maybe", bool), ("nan", float), ("", int)],
)
def test_anything_else_is_refused_by_name(value, kind):
    with pytest.raises(icl.InputError, match="parameter width") as caught:
        read_value("width", value, kind)
    assert repr(value) in str(caught.value)
