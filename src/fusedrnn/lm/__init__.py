"""A word-level language model on sentences bucketed by length. Only `settings` can be imported without PyTorch."""
