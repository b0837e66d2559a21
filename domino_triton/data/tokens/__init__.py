"""Turns records into tokens, which are kept in the cache folder as a corpus."""
