"""From a table of text and label to embeddings."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotropy_icl._checks import as_counts, as_query_classes
from isotropy_icl._project import user_path
from isotropy_icl._tables import TEXT_HEADERS, column_name
from isotropy_icl.diagnosis.files import LABEL_NAMES, warn_of_near_labels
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
    columns = (
        (column_name(text),) if text else TEXT_HEADERS,
        (column_name(label),) if label else LABEL_NAMES,
    )
    rows = dict.fromkeys(row[1:] for row in read_examples(user_path(path), encoding, *columns))
    texts, labels = [row[0] for row in rows], [row[1] for row in rows]
    warn_of_near_labels(labels)
    # Refuse too few examples before the slow part.
    places, members = as_query_classes(queried, len(counts)), class_members(labels, len(labels))
    split_rows(members, as_counts(counts), places, np.random.default_rng(0))

    from isotropy_icl.language.encoder import embed  # importing transformers takes seconds

    return embed(texts, model, device), np.array(labels, dtype=object)
