"""A benchmark's results: their records, their files, and the figures that are computed from them."""
