"""Turns a call of a row of sublayers into the ops that run it."""
