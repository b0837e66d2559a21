"""The `domino-triton` command."""
