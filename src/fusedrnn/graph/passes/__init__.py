"""The passes, each a function that changes a graph in place. `compiler.py` has their order."""
