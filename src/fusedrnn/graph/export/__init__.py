"""Exports graphs as a C library: a header, and an object file that holds the code and the weights."""
