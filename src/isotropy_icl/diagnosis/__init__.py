"""What the theory says about real embeddings, and what episodes drawn from them show."""

from isotropy_icl.diagnosis.files import WORD_VECTORS, read_embeddings
from isotropy_icl.diagnosis.table import Diagnosis, diagnose

__all__ = ["WORD_VECTORS", "Diagnosis", "diagnose", "read_embeddings"]
