"""Chooses tile shapes and plans by timing them on first use, and remembers the choices."""
