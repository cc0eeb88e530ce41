"""From a table of text and label to embeddings."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotropy_icl._checks import as_counts, as_query_classes
from isotropy_icl.diagnosis.files import warn_of_near_labels
from isotropy_icl.diagnosis.inputs import Rows, class_members, split_rows
from isotropy_icl.language.words import read_examples


def embed_table(
    path: Path,
    model: str,
    counts: list[int],
    queried: list[int],
    text: str | None,
    label: str | None,
    encoding: str | None,
    device: str,
) -> tuple[Rows, NDArray[np.object_]]:
    """A repeated row counts once, or a query could be among its own examples."""
    rows = read_examples(path, text, label, encoding).drop_duplicates()
    texts, labels = rows["text"].tolist(), rows["label"].tolist()
    warn_of_near_labels(labels)
    # Refuse too few examples before the slow part.
    places, members = as_query_classes(queried, len(counts)), class_members(labels, len(labels))
    split_rows(members, as_counts(counts), places, np.random.default_rng(0))

    from isotropy_icl.language.encoder import embed  # importing transformers takes seconds

    return embed(texts, model, device), np.array(labels, dtype=object)
