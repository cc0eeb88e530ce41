"""Appendix J.1.2: one layer of linear attention, trained like the transformers."""

from isotropy_icl._moved import moved_names

__getattr__ = moved_names(__name__)
