"""Cutting TeX into pieces between which a line may break. MathJax 3 breaks none itself."""

import re

_TOKEN = re.compile(r"\\(?:begin|end)\{\w+\*?\}|\\[a-zA-Z]+|\\.|\S|\s+", re.DOTALL)
_OPERATORS = {"=", "+", "-", "<", ">"} | {
    rf"\{name}"
    for name in ("le", "ge", "leq", "geq", "approx", "propto", "mapsto", "wedge", "vee", "cdot")
}
_PAUSES = {",", r"\quad", r"\qquad"}
_OPENING, _CLOSING = {"(", "[", r"\{", r"\langle"}, {")", "]", r"\}", r"\rangle"}
_NO_OPERAND = {"", r"\!", *_OPERATORS, *_PAUSES, *_OPENING}
_LAYOUTS = re.compile(r"\\(?:begin|end)\{(?:aligned|gathered|split)\}")


def pieces(tex: str) -> list[list[str]]:
    r"""Terms, cut outside all brackets, each as its parts, cut inside them.

    >>> pieces(r"a = f(b + c, \frac{d + e}{2})")
    [['a'], ['{}= f(b', '{}+ c,', '\\frac{d + e}{2})']]
    """
    terms, groups, brackets, previous = [[""]], 0, 0, ""
    for token in _TOKEN.findall(_LAYOUTS.sub("", tex)):
        free = groups == 0 and previous not in ("^", "_", r"\right")
        groups += token in ("{", r"\left") or token.startswith(r"\begin")
        groups -= token in ("}", r"\right") or token.startswith(r"\end")
        if free and token in ("&", r"\\"):
            token = " "
        operator = token in _OPERATORS and previous not in _NO_OPERAND
        if free and (operator or (previous in _PAUSES and token.strip() and token not in _PAUSES)):
            if not brackets:
                terms.append([])
            terms[-1].append("{}" if operator else "")  # {} keeps the space around an operator
        brackets += free * ((token in _OPENING) - (token in _CLOSING))
        terms[-1][-1] += token
        previous = token.strip() or previous
    return [[part.strip() for part in term] for term in terms]
