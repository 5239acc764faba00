"""Matrix products and convolutions of callers' arrays, on the tiles and threads of the recurrent kernels."""
