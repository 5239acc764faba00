"""Plain NumPy from the textbook equations: the tests' oracle, and the unfused baseline.

It deliberately shares nothing with `cells/` or `kernels/`.
"""
