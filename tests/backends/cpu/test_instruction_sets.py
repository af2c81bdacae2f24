"""Runs the kernels at every vector width, which LLVM supports on any host, and cross-compiles."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from charrnn.backends.cpu.codegen import host
from tests.support.files import ROOT

ARM64 = "aarch64-unknown-linux-gnu"
X86_64 = "x86_64-unknown-linux-gnu"
SUBPROCESS_TIMEOUT_SECONDS = 1200
# The names that LLVM reports on laptops and cloud machines. Extend them when llvmlite is upgraded.
CPU_NAMES = {
    ARM64: """
        generic a64fx ampere1 ampere1a ampere1b ampere1c apple-a18 apple-m1 apple-m2 apple-m3
        apple-m4 apple-m5 cobalt-100 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73
        cortex-a76 cortex-a77 cortex-a78 cortex-a78c cortex-a710 cortex-a715 cortex-a720
        cortex-a725 cortex-x1 cortex-x1c cortex-x2 cortex-x3 cortex-x4 cortex-x925 gb10 grace kryo
        neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 olympus oryon-1
        thunderx2t99 tsv110
    """,
    X86_64: """
        generic x86-64 k8 core2 penryn nehalem westmere sandybridge ivybridge haswell broadwell
        skylake skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server
        tigerlake rocketlake alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake
        pantherlake wildcatlake novalake sapphirerapids emeraldrapids graniterapids
        graniterapids-d diamondrapids sierraforest clearwaterforest silvermont goldmont
        goldmont-plus tremont gracemont amdfam10 btver2 bdver1 bdver2 bdver3 bdver4 znver1 znver2
        znver3 znver4 znver5
    """,
}
PROCESSORS = [(triple, name) for triple, names in CPU_NAMES.items() for name in names.split()]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Numba must link ELF objects")


def run_kernel_tests(instruction_set):
    test_ids = [
        "tests/backends/test_kernels.py",
        "tests/decoding/test_sampling.py::test_greedy_decoding_matches_oracle[lstm]",
        "tests/decoding/test_sampling.py::test_samples_follow_filtered_distribution",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *test_ids]
    command += ["-k", "not numpy"]  # that back end is independent of `instruction_set`
    environment = os.environ | {"CHARRNN_VECTORS": instruction_set}
    if instruction_set == "avx2" and host.INSTRUCTION_SET == "avx512":
        environment["NUMBA_CPU_NAME"] = "haswell"  # without VNNI, like most laptops
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=SUBPROCESS_TIMEOUT_SECONDS,
    )


def test_kernel_tests_pass_at_non_native_vector_widths():
    instruction_sets = [name for name in ("avx512", "avx2", "neon") if name != host.INSTRUCTION_SET]
    with ThreadPoolExecutor() as pool:
        for result in pool.map(run_kernel_tests, instruction_sets):
            assert result.returncode == 0, result.stdout


@pytest.fixture(scope="module")
def ir_directory(tmp_path_factory):
    """Return a directory common to all pytest-xdist workers: their temporary ones' parent."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


def cross_compile(triple, cpu_name, ir_directory):
    """Compile the kernels for a host with this processor, and return the script's summary."""
    overrides = "CHARRNN_VECTORS", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"
    environment = {name: value for name, value in os.environ.items() if name not in overrides}
    command = [
        sys.executable,
        ROOT / "tests/support/cross_compile.py",
        triple,
        cpu_name,
        ir_directory,
    ]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_SECONDS
    )
    # LLVM only warns about a name that it does not know.
    assert (result.returncode, result.stderr[-2000:]) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.slow
@linux_only
def test_processors_that_abort_llvm_compile_with_int8_dot_products(ir_directory):
    for cpu_name in ("oryon-1", "ampere1b"):
        summary = cross_compile(ARM64, cpu_name, ir_directory)
        assert summary["inference_format"] == "int8" and summary["uses_sdot"]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(("triple", "cpu_name"), PROCESSORS)
def test_kernels_compile_for_every_processor(triple, cpu_name, ir_directory):
    summary = cross_compile(triple, cpu_name, ir_directory)
    expected_kernels = {
        "forward_through_time",
        "backward_through_time",
        "run_macro_kernel",
        "generate_symbols",
    }
    assert expected_kernels <= set(summary["kernels"])
    assert summary["uses_sdot"] == (triple == ARM64 and summary["inference_format"] == "int8")
