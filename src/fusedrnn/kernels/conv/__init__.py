"""Two-dimensional convolution and its gradients, done directly or by Winograd's algorithm."""
