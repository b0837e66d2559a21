"""Turns a call of a list of sublayers into the ops that run it."""
