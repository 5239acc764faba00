"""Benchmarks. They call the layers as a user would, and check every result before timing it."""
