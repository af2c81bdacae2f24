"""Shared benchmark utilities: timed subprocesses, the baseline process and Markdown tables."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).resolve().parent.parent
CHARRNN = str(Path(sys.executable).with_name("charrnn"))

# Environment variables that restrict charrnn and PyTorch to an instruction set.
INSTRUCTION_SET_ENVIRONMENTS = {
    "native": {},
    "avx2": {
        "NUMBA_CPU_NAME": "haswell",
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
    # Intel's AVX-512 with VNNI and no bfloat16, as in Ice Lake and Tiger Lake.
    "vnni": {"NUMBA_CPU_NAME": "icelake-server", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"},
}
# By default glibc returns large freed blocks to the kernel, which slows PyTorch by up to a third.
BASELINE_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# If set, these variables restrict NumPy to an older processor's BLAS kernels.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


class CommandResult(NamedTuple):
    stdout: bytes
    seconds: float  # wall-clock time


def run_command(*command: Any, **environment: str) -> CommandResult:
    """Run and time `command` with the extra variables in `environment`. Exit if it fails."""
    start_time = time.perf_counter()
    arguments = [str(argument) for argument in command]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, env=os.environ | environment)
    if result.returncode:
        sys.exit(f"command failed with exit status {result.returncode}: {' '.join(arguments)}")
    return CommandResult(result.stdout, time.perf_counter() - start_time)


def run_baseline(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` from `baselines.py` in a persistent process, whose caches stay warm."""
    return _get_baseline_executor().submit(function, *arguments).result()


@cache
def _get_baseline_executor() -> ProcessPoolExecutor:
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, BASELINE_ENVIRONMENT):
        executor.submit(int).result()  # spawns the worker while the environment is patched
    return executor


def format_median_and_range(
    values: Iterable[float], format_spec: str = ".2f", unit: str = ""
) -> str:
    """Format `values` as "median (minimum–maximum)", with `unit` after the median."""
    ordered = sorted(values)
    median = statistics.median(ordered)
    return f"{median:{format_spec}}{unit} ({ordered[0]:{format_spec}}–{ordered[-1]:{format_spec}})"


def print_table_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def read_log_entries(log_path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log_path.read_text().splitlines()]


def read_throughput(log_path: Path) -> float:
    """Return the characters per second in a training log, excluding the first fifth as warm-up."""
    entries = read_log_entries(log_path)
    first = entries[max(1, len(entries) // 5)]
    last = entries[-1]
    return (last["chars"] - first["chars"]) / (last["seconds"] - first["seconds"])


def split_corpus(corpus_text: str, directory: Path) -> tuple[Path, Path]:
    """Write the first 90% of `corpus_text` and the last 10% to files, and return their paths."""
    train_path = directory / "train.txt"
    test_path = directory / "test.txt"
    split_offset = len(corpus_text) * 9 // 10
    train_path.write_text(corpus_text[:split_offset], "utf-8")
    test_path.write_text(corpus_text[split_offset:], "utf-8")
    return train_path, test_path
