"""Timelines, the GPU's telemetry, and the report of how much communication a step hides."""
