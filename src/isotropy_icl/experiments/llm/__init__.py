"""Appendix J.2: pretrained language models on words."""

from isotropy_icl._moved import moved_names

__getattr__ = moved_names(__name__)
