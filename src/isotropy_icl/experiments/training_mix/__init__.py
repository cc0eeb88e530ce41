"""Beyond the paper: transformers trained on prompts whose counts or spectra vary."""
