import re

import pytest

from isotropy_icl._project import shipped_root
from isotropy_icl.site.formulas import pieces


@pytest.mark.parametrize(
    ("tex", "expected"),
    [
        (r"e^{-x} = -y", [[r"e^{-x}"], ["{}= -y"]]),
        (r"\mathbb{SO}^-(d) + 1", [[r"\mathbb{SO}^-(d)"], ["{}+ 1"]]),
        (r"\left(a + b\right) \le c", [[r"\left(a + b\right)"], [r"{}\le c"]]),
        (r"\begin{aligned} &a \\ &+ b \end{aligned}", [["a"], ["{}+ b"]]),
        (
            r"\begin{pmatrix} a & b + c \end{pmatrix}",
            [[r"\begin{pmatrix} a & b + c \end{pmatrix}"]],
        ),
        (r"10{,}000", [["10{,}000"]]),
    ],
)
def test_only_a_whole_group_goes_to_the_next_line(tex, expected):
    assert pieces(tex) == expected


def test_no_formula_of_the_book_loses_a_symbol():
    def symbols(tex):
        return re.sub(
            r"\\q?quad|\\\\|\{\}|[\s&]|\\(begin|end)\{(aligned|gathered|split)\}", "", tex
        )

    text = "".join(path.read_text() for path in (shipped_root() / "notebooks").glob("*.py"))
    formulas = re.findall(r"\$\$(.*?)\$\$", re.sub(r"(?m)^#[ >]*", "", text), flags=re.DOTALL)
    assert len(formulas) > 20
    for tex in formulas:
        parts = [part for term in pieces(tex) for part in term]
        assert symbols("".join(parts)) == symbols(tex)
        assert all(
            len(re.findall(r"(?<!\\)\{", p)) == len(re.findall(r"(?<!\\)\}", p)) for p in parts
        )
