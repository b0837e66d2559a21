"""CUDA graphs of both kinds: a whole step under `dt.graphed`, and a model's own two passes."""
