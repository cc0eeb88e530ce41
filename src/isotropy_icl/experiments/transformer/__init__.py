"""Appendix J.1: softmax transformers across stable rank, label imbalance and depth."""
