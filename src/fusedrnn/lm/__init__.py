"""A word-level language model on sentences bucketed by length. `settings` must import without PyTorch."""
