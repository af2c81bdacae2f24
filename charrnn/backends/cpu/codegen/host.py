"""The compilation target: its CPU name, features, vector width and register count."""

import os
from functools import cache

from llvmlite import binding

from charrnn.errors import SettingError

# Name: (float32 lanes in a vector register, number of vector registers).
INSTRUCTION_SETS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32), "sse": (4, 16)}

TRIPLE = binding.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
_CPU_OVERRIDE = os.environ.get("NUMBA_CPU_NAME")  # Numba's variable, to target an older CPU
_REQUESTED_CPU = _CPU_OVERRIDE or binding.get_host_cpu_name()

# Feature: the text that reveals it in the assembly of `_PROBE_IR`. avx512bf16 is only queried for
# AMD's CPUs, where AVX-512 implies it.
_FEATURE_MARKERS = {
    "avx": "vaddps",
    "avx512f": "zmm",
    "avx512bf16": "zmm",
    "avx512bw": "zmm",
    "avx2": "vpsllvd",
    "avx512vnni": "vpdpbusd",
    "avxvnni": "vpdpbusd",
    "dotprod": "sdot",
    "sse4a": "movntss",
}


def _detect_features() -> str:
    """Return LLVM's feature string for the target, such as `+avx2,-avx512f`."""
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        host_flags = binding.get_host_cpu_features().flatten().split(",")
        # An overriding CPU name implies its features, so only disable those that the host lacks.
        features = ",".join(
            flag for flag in host_flags if not _CPU_OVERRIDE or flag.startswith("-")
        )
    if not IS_X86:
        return features
    # Without +64bit, LLVM aborts on a CPU name that it does not recognize.
    return f"{features},+64bit" if features else "+64bit"


# LLVM's scheduling models for these processors are incomplete, so it aborts the process on a plain
# load. They compile as `generic`, plus the features that kernels use and their names imply.
_BROKEN_CPUS = {"ampere1b", "oryon-1"}
if _REQUESTED_CPU in _BROKEN_CPUS:
    CPU = "generic"
    FEATURES = f"+dotprod,+lse,{_detect_features()}".rstrip(",")
else:
    CPU = _REQUESTED_CPU
    FEATURES = _detect_features()


def create_target_machine() -> binding.TargetMachine:
    """Return a target machine with the relocation and code models that Numba uses."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    relocation = "static" if IS_X86 else "default"
    target = binding.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU, FEATURES, 3, relocation, "jitdefault", jit=True)


_PROBE_IR = """
define i32 @probe(ptr %floats, ptr %ints, ptr %bytes, ptr %others, ptr %number) {
  %x = load <16 x float>, ptr %floats
  %sums = fadd <16 x float> %x, %x
  store <16 x float> %sums, ptr %floats
  %first = extractelement <16 x float> %sums, i32 0
  store float %first, ptr %number, !nontemporal !{i32 1}
  %n = load <8 x i32>, ptr %ints
  %shifted = shl <8 x i32> %n, %n
  store <8 x i32> %shifted, ptr %ints
  %a = load <16 x i8>, ptr %bytes
  %b = load <16 x i8>, ptr %others
  %left = EXTEND <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %dot = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %dot
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
""".replace("EXTEND", "zext" if IS_X86 else "sext")


@cache
def _compile_probe() -> str:
    return create_target_machine().emit_assembly(binding.parse_assembly(_PROBE_IR))


def _has_feature(feature: str) -> bool:
    """Look up `feature` in `FEATURES`, or else in the probe's assembly.

    LLVM lists neither the features that a CPU name implies nor all of ARM's.
    """
    if flags := {f"+{feature}", f"-{feature}"} & set(FEATURES.split(",")):
        return f"+{feature}" in flags
    return _FEATURE_MARKERS[feature] in _compile_probe()


def _select_instruction_set() -> str:
    # LLVM legalizes vectors to the physical register width, so any choice runs on any host.
    if requested := os.environ.get("CHARRNN_VECTORS"):
        if requested not in INSTRUCTION_SETS:
            raise SettingError(
                f"CHARRNN_VECTORS must be one of {', '.join(INSTRUCTION_SETS)}, got {requested!r}"
            )
        return requested
    if not IS_X86:
        return "neon"
    if _has_feature("avx512f"):
        return "avx512"
    return "avx2" if _has_feature("avx") else "sse"


INSTRUCTION_SET = _select_instruction_set()
LANES, REGISTER_COUNT = INSTRUCTION_SETS[INSTRUCTION_SET]

# The reduced-precision dot-product instructions that exist at that vector width.
_INTEGER_FEATURE = {"avx512": "avx512bw", "avx2": "avx2"}.get(INSTRUCTION_SET)
HAS_INT16_DOT = IS_X86 and (not _INTEGER_FEATURE or _has_feature(_INTEGER_FEATURE))
HAS_VNNI = HAS_INT16_DOT and _has_feature("avx512vnni" if _has_feature("avx512f") else "avxvnni")
HAS_SDOT = IS_ARM and INSTRUCTION_SET == "neon" and _has_feature("dotprod")
# The bfloat16 dot product is known to beat float32 only on AMD's CPUs, which SSE4a identifies.
HAS_FAST_BFLOAT16 = (
    INSTRUCTION_SET == "avx512" and _has_feature("avx512bf16") and _has_feature("sse4a")
)
# Without VNNI, int16 takes a multiplication and an addition. That is no faster if both compete for
# the same two ports, as with AVX-512, or if only one port multiplies integers, as before Zen 3.
HAS_FAST_INT16 = HAS_VNNI or (
    HAS_INT16_DOT and INSTRUCTION_SET != "avx512" and CPU not in ("bdver4", "znver1", "znver2")
)
