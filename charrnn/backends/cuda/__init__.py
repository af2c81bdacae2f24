"""The back end for NVIDIA GPUs: traced kernels, cuBLAS and CUDA graphs, through CuPy."""
