"""Back ends do the arithmetic. `base.py` defines their interface, and this module selects one."""

from functools import cache
from typing import Any

from charrnn import resources
from charrnn.backends.base import Backend
from charrnn.errors import CharRNNError, format_option

_tested_devices: set[object] = set()  # the GPUs that have passed the self-test in this process
# By path, never by name: the name charrnn on PyPI belongs to an unrelated package.
_CUDA_INSTALL_ADVICE = (
    "run pip install '.[cuda]' in a clone of charrnn, or '.[cuda12]' for a driver older than 580"
)


def open_backend(device: str, thread_count: int | None = None) -> Backend:
    """Import and return the back end for `device`, and import no other.

    `thread_count` applies to the CPU back end, and defaults to the number of usable cores.
    """
    if device == "numpy":
        from charrnn.backends.numpy.backend import NumpyBackend

        return NumpyBackend()
    if device == "cuda":
        return _open_cuda_backend()
    from charrnn.backends.cpu.backend import CpuBackend

    return CpuBackend(thread_count or resources.count_usable_cores())


def get_ngram_class(device: str) -> type[Any]:
    """Return `LinearNgrams` for `device`. It runs on the host, so a GPU run uses the CPU's."""
    if device == "numpy":
        from charrnn.backends.numpy import ngrams as reference

        return reference.LinearNgrams
    from charrnn.backends.cpu.kernels import ngrams

    return ngrams.LinearNgrams


@cache
def _check_cuda_packages() -> None:
    """Raise an error for packages that pip installs together, but that break CuPy."""
    from importlib.metadata import distributions

    def is_installed(name: str) -> bool:
        return any(True for _ in distributions(name=name))

    cupy_packages = list(filter(is_installed, ("cupy", "cupy-cuda12x", "cupy-cuda13x")))
    if len(cupy_packages) > 1:
        raise CharRNNError(
            f"{format_option('device', 'cuda')} needs one CuPy, but {' and '.join(cupy_packages)} "
            f"have overwritten each other's files: run pip uninstall {' '.join(cupy_packages)}, "
            f"then {_CUDA_INSTALL_ADVICE}"
        )
    # CUDA 12's NVRTC is nvidia-cuda-nvrtc-cu12. The name without a suffix starts with CUDA 13.
    if cupy_packages == ["cupy-cuda12x"] and is_installed("nvidia-cuda-nvrtc"):
        raise CharRNNError(
            f"{format_option('device', 'cuda')} cannot use cupy-cuda12x beside CUDA 13's "
            "nvidia-cuda-nvrtc, which PyTorch installs: run pip uninstall cupy-cuda12x, then "
            "pip install '.[cuda]' in a clone of charrnn; for a driver older than 580, install "
            "'.[cuda12]' in a new virtual environment"
        )


def _open_cuda_backend() -> Backend:
    """Return the CUDA back end, after running the self-test once per GPU and process."""
    from charrnn.backends.self_test import find_mismatch

    _check_cuda_packages()
    try:
        from charrnn.backends.cuda.backend import CudaBackend
    except ImportError:
        raise CharRNNError(
            f"{format_option('device', 'cuda')} needs CuPy and CUDA's libraries: "
            f"{_CUDA_INSTALL_ADVICE}"
        ) from None
    try:
        with CudaBackend() as backend:
            is_tested = backend.device in _tested_devices
            mismatch = None if is_tested else find_mismatch(backend, open_backend("numpy"))
    except CharRNNError:
        raise
    except Exception as error:  # the CUDA libraries' exceptions have no common base class
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise CharRNNError(
            f"the GPU failed its self-test ({cause}); free its memory or, if a CUDA library is "
            f"missing, {_CUDA_INSTALL_ADVICE}"
        ) from error
    if mismatch:
        raise CharRNNError(
            f"the GPU's results differ from NumPy's ({mismatch}), so it is not used; "
            f"omit {format_option('device', 'cuda')}, and please report this with the GPU's model"
        )
    _tested_devices.add(backend.device)
    return backend
