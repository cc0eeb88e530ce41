"""Appendix J.2: pretrained language models on words."""
