"""Compiles the CPU kernels as if the host were another processor, and runs none of them.

    python tests/support/cross_compile.py TRIPLE CPU_NAME IR_DIRECTORY

Prints a JSON summary. LLVM aborts the process if it cannot compile for that processor.

Processors with the same instructions get the same IR from Numba, so the first one saves it in
IR_DIRECTORY, and the others only translate it to machine code.
"""

import ctypes
import hashlib
import json
import re
import sys
import uuid
from pathlib import Path

from llvmlite import binding

NO_OP_KERNEL = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 1.0)


def patch_host(triple, cpu_name):
    """Make llvmlite report this host to both charrnn and Numba, with no feature list."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: triple
    binding.get_host_cpu_name = lambda: cpu_name
    binding.get_host_cpu_features = binding.FeatureMap


def generate_kernel_ir():
    """Return the optimized IR of each kernel that training, scoring and sampling call."""
    import numpy as np

    import charrnn
    from charrnn.backends.cpu.codegen import compiler, jit, kernel_cache
    from charrnn.backends.cpu.runtime import replay, work_stealing
    from charrnn.cells import CELLS

    modules = []
    machine_cpu_names = set()
    optimize_module = compiler._optimize_module
    create_machine = binding.Target.create_target_machine

    def record_module(module, machine):
        optimize_module(module, machine)
        modules.append(str(module))

    def record_cpu_name(target, cpu, *arguments, **keywords):
        machine_cpu_names.add(cpu)
        return create_machine(target, cpu, *arguments, **keywords)

    compiler._optimize_module = record_module
    binding.Target.create_target_machine = record_cpu_name
    kernel_cache.read_kernel = lambda key: None
    kernel_cache.write_kernel = lambda key, object_code: None
    jit._check_calling_convention = lambda compile_object: None
    jit._link_object = lambda object_code, name: ctypes.cast(NO_OP_KERNEL, ctypes.c_void_p).value
    # No kernel writes its outputs, and an uninitialized value in one could stop training.
    np.empty = np.zeros
    np.empty_like = np.zeros_like
    options = {"hidden": 8, "steps": 1, "val_frac": 0, "dropout": 0.1, "threads": 1}
    for cell in CELLS:
        model = charrnn.train(text="To be, or not to be.\n" * 9, cell=cell, **options)
        model.score("To be")
        model.sample(length=2)
    charrnn.train(pairs=[("ab", "ba"), ("cd", "dc")] * 9, task="translate", **options)
    # These runs are too short to reach replay or work stealing.
    vector = np.zeros(1, np.int64)
    matrix = np.zeros((1, 1), np.int64)
    replay._run_program(matrix)
    work_stealing._dispatch_words(vector, 0, vector, 0)
    work_stealing.steal_until_changed(vector, 0, matrix, 0)
    # Numba has a target machine of its own, for its runtime and builtins.
    assert machine_cpu_names == {compiler.host.CPU}, machine_cpu_names
    return modules


def main(triple, cpu_name, ir_directory):
    patch_host(triple, cpu_name)
    from charrnn.backends.cpu.codegen import host
    from charrnn.backends.cpu.kernels import formats

    flags = {name: value for name, value in vars(host).items() if isinstance(value, int)}
    path = Path(ir_directory, hashlib.sha256(str(flags).encode()).hexdigest())
    if not path.exists():
        temporary_path = path.with_name(str(uuid.uuid4()))
        temporary_path.write_text(json.dumps(generate_kernel_ir()))
        temporary_path.replace(path)
    modules = json.loads(path.read_text())
    machine = host.create_target_machine()
    assembly = "".join(machine.emit_assembly(binding.parse_assembly(text)) for text in modules)
    summary = {
        "kernels": sorted(set(re.findall(r"(\w+)_[0-9a-f]{24}:", assembly))),
        "inference_format": formats.INFERENCE_FORMAT.name,
        "uses_sdot": "sdot" in assembly.split(),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
