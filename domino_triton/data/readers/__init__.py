"""Finds the files that `--data` names, and reads them a record at a time."""
