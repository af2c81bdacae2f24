"""The kernel cache key, and the compiler's assumptions about Python, NumPy, Numba and the CPU."""

import ast
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import ir

from charrnn import CharRNNError
from charrnn.backends.cpu.codegen import array_layout, host, jit, kernel_cache
from charrnn.backends.cpu.codegen.vectors import INT64, Array
from tests.support.files import ROOT, write_file
from tests.support.processes import make_patched_command, run_subprocess


def sum_values(values):
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


def compute_uncached_key():
    kernel_cache._compute_common_digest.cache_clear()
    try:
        return kernel_cache.compute_key(sum_values)
    finally:
        kernel_cache._compute_common_digest.cache_clear()


def run_python(source, **environment):
    """Run `source` in a subprocess with extra `environment` variables, and return its stdout."""
    command = [sys.executable, "-c", source]
    stdout = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)
    return stdout.strip()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    jit._check_calling_convention.cache_clear()
    return tmp_path


@pytest.mark.parametrize(
    ("target", "attribute", "value"),
    [
        (array_layout, "DATA", array_layout.DATA + 2),
        (np, "__version__", "9.0"),
        (sys.implementation, "cache_tag", "cpython-399"),
    ],
    ids=["free-threaded layout", "NumPy", "Python"],
)
def test_cache_key_depends_on_environment(monkeypatch, target, attribute, value):
    original_key = compute_uncached_key()
    monkeypatch.setattr(target, attribute, value)
    assert compute_uncached_key() != original_key


def test_cache_key_depends_on_numba_version(tmp_path, monkeypatch):
    import numba

    assert numba.__version__.encode() in kernel_cache._read_numba_version()
    original_key = compute_uncached_key()
    write_file(tmp_path / "_version.py", "9.0")
    monkeypatch.setattr(numba.__spec__, "origin", str(tmp_path / "__init__.py"))
    assert compute_uncached_key() != original_key


def test_cache_key_covers_every_imported_module():
    source_paths = kernel_cache.list_common_sources()
    allowed_modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in source_paths
    }
    # Nothing in these modules is compiled into a kernel.
    exempt_modules = ("errors", "forking", "backends.buffers", "data.vocabulary")
    allowed_modules |= {f"charrnn.{name}" for name in exempt_modules}
    for path in source_paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("charrnn"):
                for alias in node.names:
                    assert {node.module, f"{node.module}.{alias.name}"} & allowed_modules, path


def test_numba_config_does_not_affect_kernels_and_is_restored(tmp_path):
    source = (
        "import numpy as np; from numba import config\n"
        "from charrnn.backends.cpu.kernels.rows import gather_rows\n"
        "out = gather_rows(np.zeros((2, 3), 'f4'), np.ones((2, 3), 'f4'))\n"
        "print(out.sum(), int(config.OPT), config.DISABLE_JIT)"
    )
    overrides = {
        "NUMBA_OPT": "0",
        "NUMBA_DISABLE_JIT": "1",
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_DEBUGINFO": "1",
        "NUMBA_LOOP_VECTORIZE": "0",
    }
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path / "default")) == "6.0 3 0"
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path / "custom"), **overrides) == "6.0 0 1"
    default_kernels, custom_kernels = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.kernel")}
        for name in ("default", "custom")
    )
    assert default_kernels and default_kernels == custom_kernels


@pytest.mark.parametrize("field", ["DATA", "RANK"])
def test_unsupported_array_layout_reports_error(prose_model, field):
    prelude = f"from charrnn.backends.cpu.codegen import array_layout; array_layout.{field} -= 1"
    result = run_subprocess("sample", prose_model, command=make_patched_command(prelude))
    assert (result.status, result.raw) == (1, b"")
    assert "unsupported array memory layout" in result.err


def test_unsupported_calling_convention_raises_and_caches_nothing(empty_cache, monkeypatch):
    from numba.core.datamodel.packer import ArgPacker

    as_arguments = ArgPacker.as_arguments

    def swap_matrix_dimensions(*arguments):
        words = list(as_arguments(*arguments))
        if len(words) > 9:  # a matrix's dimensions are its sixth and seventh words
            words[5], words[6] = words[6], words[5]
        return words

    monkeypatch.setattr(ArgPacker, "as_arguments", swap_matrix_dimensions)
    with pytest.raises(CharRNNError, match="calling convention"):
        jit.kernel(sum_values)(np.ones(3))
    assert not list(empty_cache.rglob("*.kernel"))
    monkeypatch.setattr(ArgPacker, "as_arguments", as_arguments)
    assert jit.kernel(sum_values)(np.ones(3)) == 3


def test_numba_import_failure_reports_one_line_error(empty_cache, prose_model):
    command = make_patched_command("import sys; sys.modules['numba.core.cgutils'] = None")
    result = run_subprocess("sample", prose_model, command=command)
    assert result.status == 1 and result.err.count("\n") == 1 and "older Numba" in result.err


def return_integer(values):
    return len(values)


def call_numba_runtime(values):
    return np.random.random()


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [(return_integer, "must return float64"), (call_numba_runtime, "external symbol")],
)
def test_kernel_that_is_not_self_contained_is_rejected(empty_cache, function, expected_message):
    with pytest.raises(CharRNNError, match=expected_message):
        jit.kernel(function)(np.ones(3))


def test_array_dtype_is_independent_of_pointer_type():
    byte_pointer = ir.IntType(8).as_pointer()
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [byte_pointer]), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    shape = strides = [INT64(4)]
    assert Array(builder, function.args[0], "float32", shape, strides).load(0).is_float
    with pytest.raises(AssertionError, match="float64"):
        Array(builder, function.args[0], "float64", shape, strides).load(0)


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_compilation_restores_garbage_collector_state(empty_cache, is_gc_enabled):
    if not is_gc_enabled:
        gc.disable()
    try:
        assert jit.kernel(sum_values)(np.ones(3)) == 3
        assert gc.isenabled() == is_gc_enabled
    finally:
        gc.enable()


@pytest.mark.skipif("+avx2" not in host.FEATURES, reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize(
    ("cpu_name", "expected"),
    [
        ("haswell", "avx2 int16 int16"),
        ("znver2", "avx2 float32 int16"),
        ("sandybridge", "avx2 float32 float32"),
        ("no-such-processor", "sse int16 int16"),
    ],
)
def test_cpu_name_override_restricts_instruction_set(cpu_name, expected, monkeypatch):
    monkeypatch.delenv("CHARRNN_VECTORS", raising=False)
    source = """
from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.kernels import formats
assert "zmm" not in host._compile_probe()
print(host.INSTRUCTION_SET, formats.TRAINING_FORMAT.name, formats.INFERENCE_FORMAT.name)
"""
    assert run_python(source, NUMBA_CPU_NAME=cpu_name) == expected


@pytest.mark.skipif(not host.IS_X86, reason="compiles for x86 processors, but runs nothing")
@pytest.mark.parametrize(
    ("cpu_name", "expected"),
    [
        ("alderlake", "int16 int8 vpdpwssd vpdpbusd"),
        ("icelake-server", "int16 int8 vpdpwssd vpdpbusd"),
        ("skylake-avx512", "float32 int16 vfmadd vpmaddwd"),
        ("znver4", "bfloat16 int8 vdpbf16ps vpdpbusd"),
    ],
)
def test_selected_formats_compile_to_native_instructions(cpu_name, expected, monkeypatch):
    monkeypatch.delenv("CHARRNN_VECTORS", raising=False)
    source = """
import re
from llvmlite import binding, ir
from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.codegen.vectors import FLOAT_VECTOR, INT_VECTOR, Value
from charrnn.backends.cpu.kernels import formats
selected_formats = formats.TRAINING_FORMAT, formats.INFERENCE_FORMAT
print(*(number_format.name for number_format in selected_formats), end="")
for number_format in selected_formats:
    accumulator_type = INT_VECTOR if number_format.metadata_words else FLOAT_VECTOR
    signature = ir.FunctionType(accumulator_type, [FLOAT_VECTOR, FLOAT_VECTOR, accumulator_type])
    function = ir.Function(ir.Module(), signature, "f")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(number_format.multiply_add(*(Value(builder, llvm) for llvm in function.args)).llvm)
    module = binding.parse_assembly(str(function.module))
    assembly = host.create_target_machine().emit_assembly(module)
    print("", *re.findall(r"vfmadd|vp?dp\\w+|vpmadd\\w+", assembly), end="")
"""
    assert run_python(source, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES="") == expected
