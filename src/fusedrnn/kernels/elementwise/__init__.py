"""Loops that evaluate pointwise equations and dropout over matrices in panels."""
