"""The scan as Numba kernels on explicit SIMD vectors."""
