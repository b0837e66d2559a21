"""Generation on the training weights: the sublayers' own forward ops, with a cache."""
