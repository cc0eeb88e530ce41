"""What the experiments that train a model share."""
