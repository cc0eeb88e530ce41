"""Appendix J.2: pretrained language models on words."""

from isotropy_icl.experiments.llm.settings import PROFILES
from isotropy_icl.experiments.llm.tables import prompt_table, short_names

__all__ = ["PROFILES", "prompt_table", "short_names"]
