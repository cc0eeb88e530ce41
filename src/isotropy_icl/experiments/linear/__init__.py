"""Appendix J.1.2: one layer of linear attention, trained like the transformers."""
