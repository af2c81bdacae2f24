"""Benchmark the CUDA back end against PyTorch on the same GPU, and against the host's CPU.

    python scripts/benchmark_cuda.py [--corpus FILE] [SUITE ...]

`--trial` is a smoke test of this script: it uses tiny sizes, and the CPU instead of the GPU.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import baselines
import numpy as np
import torch
import torch_cuda
from baselines import Workload
from harness import (
    ROOT,
    format_median_and_range,
    print_row,
    print_table_header,
    run_baseline,
    run_command,
    split_corpus,
)

import charrnn
from charrnn import resources
from charrnn.training.job import open_job

COMMAND = sys.executable, "-m", "charrnn"
GPU_WORKLOADS = [
    *(Workload(cell, 2, 128, 50, 50) for cell in torch_cuda.MODULE_TYPES),
    *(Workload(cell, 2, 256, 64, 64) for cell in torch_cuda.MODULE_TYPES),
    Workload("lstm", 3, 512, 64, 100),
    Workload("lstm", 3, 1024, 128, 128),
    # Held-out shapes: they have no performance target, and the kernels are not tuned for them.
    Workload("lstm", 2, 200, 40, 80),
    Workload("gru", 1, 640, 32, 120),
]
CPU_WORKLOAD = Workload("lstm", 3, 512, 256, 100)
TRIAL_WORKLOAD = Workload("lstm", 2, 8, 3, 4)
ROUND_COUNT = 3
WARM_UP_STEPS = 3  # graph replay starts at the third step

StepFunction = Callable[[], int]  # returns the number of characters that it processed


class BenchmarkConfig(NamedTuple):
    corpus: Path
    directory: Path  # temporary
    is_trial: bool

    @property
    def device(self) -> str:
        return "cpu" if self.is_trial else "cuda"

    def scale_for_trial(self, amount: float) -> float:
        return amount / 10 if self.is_trial else amount


def measure_throughput(run_step: StepFunction, seconds: float) -> float:
    """Return characters per second over at least `seconds`, including the GPU's queued work."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    char_count = 0
    while not char_count or time.perf_counter() - start_time < seconds:
        char_count += run_step()
    synchronize()
    return char_count / (time.perf_counter() - start_time)


@contextmanager
def open_training(corpus: Path, workload: Workload, **settings: Any) -> Iterator[StepFunction]:
    """Yield a function that runs charrnn's training loop until its next yield."""
    settings = {"optimizer": "adamw", "learning_rate": 0.002, **workload._asdict(), **settings}
    settings |= {"dropout": 0.0, "weight_drop": 0.0, "val_frac": 0.0, "steps": 10**6}
    with open_job([str(corpus)], settings) as job:
        steps = job.run_steps()
        progress = job.run.trainer_state

        def run_step() -> int:
            initial_char_count = progress.character_count
            next(steps)
            return progress.character_count - initial_char_count

        yield run_step


def find_fastest_variant(
    ids: np.ndarray, workload: Workload, config: BenchmarkConfig
) -> tuple[str, StepFunction]:
    """Return the name and step function of the fastest PyTorch variant for `workload`."""

    def run_and_count(run_step: Callable[[], None]) -> int:
        run_step()
        return workload.batch_size * workload.seq_length

    variants = torch_cuda.list_variants(workload)[: 2 if config.is_trial else None]
    step_functions = {
        str(variant): partial(
            run_and_count, torch_cuda.build_step(ids, workload, variant, config.device)
        )
        for variant in variants
    }
    return max(step_functions.items(), key=lambda item: measure_throughput(item[1], 0.02))


def benchmark_training(config: BenchmarkConfig) -> None:
    """Compare steps with clipping and AdamW, by the median ratio over interleaved rounds."""
    columns = "charrnn", "PyTorch", "Ratio", "PyTorch's fastest variant"
    print_table_header("Microseconds a training step", "Shape", *columns)
    ids = np.unique([*map(ord, config.corpus.read_text("utf-8"))], return_inverse=True)[1]
    seconds = config.scale_for_trial(0.15)
    for workload in [TRIAL_WORKLOAD] if config.is_trial else GPU_WORKLOADS:
        variant, run_baseline_step = find_fastest_variant(ids, workload, config)
        settings = {"device": config.device, "embedding": torch_cuda.EMBEDDING_SIZE}
        with open_training(config.corpus, workload, **settings) as run_step:
            for _ in range(WARM_UP_STEPS):
                run_step()
            speeds = [
                (
                    measure_throughput(run_step, seconds),
                    measure_throughput(run_baseline_step, seconds),
                )
                for _ in range(ROUND_COUNT)
            ]
        durations = 1e6 * workload.batch_size * workload.seq_length / np.median(speeds, axis=0)
        ratio = format_median_and_range((speed / baseline for speed, baseline in speeds), unit="×")
        print_row(workload, *(f"{duration:,.0f}" for duration in durations), ratio, variant)


def benchmark_loss(config: BenchmarkConfig) -> None:
    print_table_header(
        "Nats a character on the last tenth", "Flags", "Loss", "Whole command", "Model"
    )
    train_path, test_path = split_corpus(config.corpus.read_text("utf-8"), config.directory)
    model_path = config.directory / "model.safetensors"
    flags = "--time", f"{config.scale_for_trial(10):g}s", "--device", config.device
    seconds = run_command(*COMMAND, "train", train_path, "-qo", model_path, *flags).seconds
    result = run_command(*COMMAND, "eval", model_path, test_path, "--format", "json")
    loss = json.loads(result.stdout)["nats_per_char"]
    model_size = "{layers}×{hidden}".format(**charrnn.load(model_path).info())
    print_row(" ".join(flags), f"{loss:.3f}", f"{seconds:.1f} s", model_size)


def benchmark_inference(config: BenchmarkConfig) -> None:
    """Time warm API calls and whole commands with default options, so the CPU samples in int8."""
    columns = "Call, GPU", "Call, CPU", "Command, GPU", "Command, CPU"
    title = f"Seconds, beside {resources.count_usable_cores()} cores"
    print_table_header(title, "Model", "Work", *columns)
    text = config.corpus.read_text("utf-8")
    sample_count = 10 if config.is_trial else 1000
    corpus = config.directory / "scored.txt"
    corpus.write_text(text[: int(config.scale_for_trial(len(text)))], "utf-8")
    devices = config.device, "cpu"
    for hidden_size in [8] if config.is_trial else [144, 512]:
        model_path = config.directory / f"{hidden_size}.safetensors"
        model = charrnn.train(
            corpus,
            output=model_path,
            device=config.device,
            layers=2,
            hidden=hidden_size,
            steps=int(config.scale_for_trial(500)),
        )
        cases = {
            f"Scoring {corpus.stat().st_size / 1e6:.1f} MB": (
                partial(model.score_files, corpus),
                ("eval", model_path, corpus),
            ),
            f"{sample_count:,} samples": (
                partial(model.samples, sample_count),
                ("sample", model_path, "-n", sample_count),
            ),
        }
        for case_name, (call, arguments) in cases.items():
            durations = [measure_call(partial(call, device=device)) for device in devices]
            durations += [
                run_command(*COMMAND, *arguments, "--device", device).seconds for device in devices
            ]
            print_row(f"2×{hidden_size}", case_name, *(f"{seconds:.3f}" for seconds in durations))


def measure_call(call: Callable[[], Any]) -> float:
    """Return the median seconds of `call`, after a warm-up call that compiles the kernels."""
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=ROUND_COUNT))


def benchmark_cores(config: BenchmarkConfig) -> None:
    workload = TRIAL_WORKLOAD if config.is_trial else CPU_WORKLOAD
    core_count = resources.count_usable_cores()
    seconds = config.scale_for_trial(2)
    columns = "One core", f"{core_count} cores", "Scaling", "PyTorch", "Ratio"
    print_table_header(f"Characters a second on the CPU, {workload}", *columns)
    speeds = []
    for thread_count in (1, core_count):
        with open_training(config.corpus, workload, threads=thread_count) as run_step:
            for _ in range(WARM_UP_STEPS if thread_count > 1 else 1):
                run_step()
            speeds.append(measure_throughput(run_step, seconds))
    single_core_speed, all_core_speed = speeds
    measure_baseline = partial(
        run_baseline, baselines.measure_torch_training, config.corpus, workload, False
    )
    baseline_speed = max(
        measure_baseline(uses_bfloat16, core_count, seconds)
        for uses_bfloat16 in {False, run_baseline(baselines.is_torch_bfloat16_supported)}
    )
    print_row(
        f"{single_core_speed:,.0f}",
        f"{all_core_speed:,.0f}",
        f"{all_core_speed / single_core_speed:.1f}×",
        f"{baseline_speed:,.0f}",
        f"{all_core_speed / baseline_speed:.2f}×",
    )


SUITES = {
    "training": benchmark_training,
    "inference": benchmark_inference,
    "loss": benchmark_loss,
    "cores": benchmark_cores,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--corpus", type=Path, default=ROOT / "data/shakespeare.txt")
    parser.add_argument("--trial", action="store_true")
    options = parser.parse_args()
    suites = [SUITES[name] for name in options.suites or SUITES]
    if not options.trial:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        for run_suite in suites:
            run_suite(BenchmarkConfig(options.corpus, Path(directory), options.trial))


if __name__ == "__main__":
    main()
