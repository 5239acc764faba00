"""The panel layout that all kernels share, and the small kernels that copy, transpose and add panels."""
