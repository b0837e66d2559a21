"""The `train` job: its settings, run folder, journal and loop."""
