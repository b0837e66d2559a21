"""Benchmarks. Run the scripts from the repository's root."""
