"""Code generation: a function for each kernel, with every size constant, and one that calls them in order."""
