"""The scan as Triton kernels."""
