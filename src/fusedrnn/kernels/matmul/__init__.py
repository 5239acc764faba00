"""Matmul kernels for each precision, the packing of their weights, and GEMM on callers' arrays."""
