"""Tasks from Definition 1, planted in a pretrained language model as input embeddings."""

from isotropy_icl.experiments.planted.settings import PROFILES
from isotropy_icl.experiments.planted.tables import context_table

__all__ = ["PROFILES", "context_table"]
