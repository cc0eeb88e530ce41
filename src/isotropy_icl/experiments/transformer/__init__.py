"""Appendix J.1: softmax transformers across stable rank, label imbalance and depth."""

from isotropy_icl._moved import moved_names

__getattr__ = moved_names(__name__)
