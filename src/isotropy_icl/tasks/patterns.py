"""The label counts of the paper's Table 1."""

from isotropy_icl._checks import whole_number
from isotropy_icl.errors import InputError

_PATTERNS = {
    5: [[3, 3, 3, 3, 3], [4, 3, 3, 3, 2], [5, 4, 3, 2, 1], [6, 4, 2, 2, 1], [7, 3, 2, 2, 1]],
    10: [
        [3, 3, 3, 3, 3, 3, 3, 3, 3, 3],
        # Our copy of the paper has nine entries. A tenth of 3 restores the length of 30.
        [4, 4, 4, 3, 3, 3, 3, 2, 2, 2],
        [6, 5, 4, 4, 3, 3, 2, 1, 1, 1],
        [8, 5, 4, 3, 3, 2, 2, 1, 1, 1],
        [9, 6, 4, 3, 2, 2, 1, 1, 1, 1],
    ],
}

# Appendix J.1 draws queries from these positions of a pattern: its smallest 3 of 5, or 7 of 10.
MINORITY_CLASSES = {5: (2, 3, 4), 10: (3, 4, 5, 6, 7, 8, 9)}


def label_pattern(n_classes: int, pattern: int) -> list[int]:
    """Examples a class in Table 1, from pattern 1 (balanced) to pattern 5 (most imbalanced).

    >>> label_pattern(n_classes=5, pattern=5)
    [7, 3, 2, 2, 1]
    """
    n_classes = whole_number("n_classes", n_classes, 2)
    if n_classes not in _PATTERNS:
        raise InputError(f"Table 1 has patterns for 5 and 10 classes, not {n_classes}.")
    return list(_PATTERNS[n_classes][whole_number("pattern", pattern, 1, 5) - 1])
