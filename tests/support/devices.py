"""The back ends that this machine can test."""

import os
import shutil
import sys

HAS_GPU = os.environ.get("CHARRNN_TEST_GPU") == "1"  # set by `make test-cuda`
EMULATES_GPU = (
    not HAS_GPU
    and sys.platform == "linux"
    and shutil.which("g++") is not None
    and "CHARRNN_VECTORS" not in os.environ  # such a run tests only the CPU's kernels
)
DEVICES = ["cpu", "numpy", "cuda"] if HAS_GPU or EMULATES_GPU else ["cpu", "numpy"]
