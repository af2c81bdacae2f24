"""Checks against the real CuPy, NVRTC and cuBLAS bindings that need no GPU.

Usage: `real_libraries.py FUNCTION [ARGUMENT ...]`. It runs in its own process, because the test
process replaces those libraries with `stand_in.py`.
"""

import inspect
import re
import sys
from types import SimpleNamespace

import cupy
import nvmath
import stand_in
from cupy._core import core
from cupy_backends.cuda.libs import nvrtc
from nvmath.bindings import cublas

_SUPPRESS_UNUSED_WARNING = "--diag-suppress=177"  # tracing leaves some values unused


def compile_for(*architectures):
    """Compile standard input with RawKernel's options. Print each architecture's kernel count."""
    options = "--std=c++17", "-ftz=true", "--device-as-default-execution-space"
    options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    source = sys.stdin.read()
    for architecture in architectures:
        program = nvrtc.createProgram(source, "kernels.cu", (), ())
        try:
            nvrtc.compileProgram(
                program, (*options, f"-arch={architecture}", "-Xptxas=-v", _SUPPRESS_UNUSED_WARNING)
            )
        except nvrtc.NVRTCError:
            sys.exit(nvrtc.getProgramLog(program))
        log = nvrtc.getProgramLog(program)
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF") and "warning" not in log.lower(), log
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        print(len(re.findall(f"Compiling entry function '.*' for '{architecture}'", log)))


def check_stand_in():
    """Assert that the stand-in's attributes, constants and parameter names match the real ones."""
    _check_members(stand_in.cupy, cupy)
    _check_members(stand_in.cublas, cublas)
    _check_members(stand_in.DeviceArray, cupy.ndarray)
    assert nvmath.CudaDataType.CUDA_R_32F == 0
    parameter_names = re.findall(r"(\w+)[,)]", cublas.gemm_ex.__doc__.splitlines()[0])
    assert parameter_names == list(inspect.signature(stand_in.cublas.gemm_ex).parameters)
    assert all(hasattr(cupy.cuda.runtime, f"cudaDevAttr{name}") for name in stand_in.ATTRIBUTES)


def _check_members(fake, real):
    for name, fake_member in vars(fake).items():
        if name.startswith("_"):
            continue
        real_member = getattr(real, name)
        if isinstance(fake_member, SimpleNamespace | type):
            _check_members(fake_member, real_member)
        if isinstance(fake, SimpleNamespace) and type(fake_member) is int:
            assert fake_member == real_member, name


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
