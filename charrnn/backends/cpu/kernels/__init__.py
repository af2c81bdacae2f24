"""The compiled kernels.

Sizes: T time steps, B batch rows, N = T * B tokens, H hidden units, G gates, S state vectors per
cell, L layers and V vocabulary size. A GEMM multiplies (M, K) by (K, N).
"""
