"""Tasks from Definition 1, planted in a pretrained language model as input embeddings."""
