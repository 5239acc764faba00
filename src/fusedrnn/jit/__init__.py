"""Vector values and loops, CPU targets, compilation and the cache. Knows nothing of RNNs."""
