"""From users' files to packed, shuffled rows of tokens."""
