"""Benchmark the installed charrnn command against its baselines, on the same workloads.

Prints Markdown tables. `make benchmark` installs the dependencies, and docs/performance.md explains
each measurement.
"""

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import baselines
from baselines import Workload
from harness import (
    CHARRNN,
    INSTRUCTION_SET_ENVIRONMENTS,
    ROOT,
    format_median_and_range,
    print_row,
    print_table_header,
    read_log_entries,
    read_throughput,
    run_baseline,
    run_command,
)

from charrnn import load, resources
from charrnn.config.schema import Architecture, TrainingConfig
from charrnn.errors import format_flag
from charrnn.nn.language import LanguageNetwork
from charrnn.training.cost_model import REFERENCE_SPEED

# Layers, hidden size, batch size and sequence length.
SIZES = [(1, 64, 32, 64), (2, 128, 50, 50), (1, 256, 32, 64), (2, 256, 64, 64), (3, 512, 64, 100)]
SIZES += [(2, 128, 1, 64), (3, 512, 1, 64), (2, 256, 4, 64), (2, 128, 256, 64), (2, 203, 37, 41)]
CELLS = ["lstm", "gru", "vanilla"]  # those that PyTorch implements
SMALL_WORKLOAD = Workload("lstm", 2, 128, 32, 64)
ADAMW_FLAGS = "--optimizer", "adamw", "--learning-rate", 0.002
LONG_LINE_LENGTH = 100  # characters
COMPARISON_COLUMNS = "charrnn", "PyTorch", "Its precision", "Ratio"

Measurement = Callable[[], float]


class Benchmark:
    """The benchmark suites. They write their files to the temporary `directory`."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options = options
        self.directory = directory
        self.corpus = options.corpus
        self.thread_counts = sorted({1, resources.count_usable_cores()})
        self.model_path = directory / "model.safetensors"
        self.log_path = directory / "log.jsonl"
        self.output_flags = "-o", self.model_path, "--log", self.log_path, "--force"

    def run_rounds(self, *measurements: Measurement) -> list[tuple[float, ...]]:
        """Return the results of each of `measurements`, interleaved so noise affects all alike."""
        rounds = [[measure() for measure in measurements] for _ in range(self.options.rounds)]
        return list(zip(*rounds, strict=True))

    def tune_baseline(
        self, function: Callable[..., float], candidates: Iterable[Any]
    ) -> tuple[Any, Measurement]:
        """Return the fastest argument tuple in `candidates`, and a measurement that uses it.

        Each candidate counts with the better of two short trials of `function`.
        """
        seconds = self.options.seconds
        _, best_arguments = max(
            (run_baseline(function, *arguments, seconds / 8), arguments)
            for arguments in 2 * list(candidates)
        )
        return best_arguments, partial(run_baseline, function, *best_arguments, seconds)

    def measure_training(
        self, workload: Workload, corpus: Path, *flags: Any, steps: int = 0
    ) -> float:
        """Run `charrnn train`, and return the characters per second in its log.

        If `steps` is 0, the cost model chooses a count that takes about three times --seconds.
        """
        architecture = Architecture(*workload[:3])
        network = LanguageNetwork(architecture, count_symbols(corpus))
        step_seconds = REFERENCE_SPEED.estimate_step_seconds(
            network, TrainingConfig(*workload[3:], "adamw")
        )
        steps = steps or max(5, math.ceil(3 * self.options.seconds / step_seconds))
        command = [CHARRNN, "train", corpus]
        for name, value in workload._asdict().items():
            command += [format_flag(name), value]
        command += ["--embedding", baselines.EMBEDDING_SIZE, "--dropout", 0, "--weight-drop", 0]
        command += ["--val-frac", 0, "--steps", steps]
        run_command(*command, *self.output_flags, "--quiet", *flags)
        return read_throughput(self.log_path)

    def tune_pytorch(
        self, workload: Workload, corpus: Path, has_records: bool = False
    ) -> tuple[str, Measurement]:
        """Return PyTorch's faster precision, and a measurement with it at the best thread count."""
        allows_bfloat16 = self.options.precision == "auto" and run_baseline(
            baselines.is_torch_bfloat16_supported
        )
        candidates = product(
            [corpus], [workload], [has_records], {False, allows_bfloat16}, self.thread_counts
        )
        arguments, measure = self.tune_baseline(baselines.measure_torch_training, candidates)
        _, _, _, uses_bfloat16, _ = arguments
        return "bfloat16" if uses_bfloat16 else "float32", measure

    def compare_with_pytorch(
        self, title: str, workloads: Iterable[Workload], corpus: Path, has_records: bool = False
    ) -> None:
        print_table_header(title, "Shape (batch, window)", *COMPARISON_COLUMNS)
        flags = [*ADAMW_FLAGS, "--precision", self.options.precision]
        if has_records:
            flags += ["--records", "line"]
        self.measure_training(SMALL_WORKLOAD, corpus, *flags, steps=5)  # compiles the kernels
        for workload in workloads:
            precision, measure_baseline = self.tune_pytorch(workload, corpus, has_records)
            measure_charrnn = partial(self.measure_training, workload, corpus, *flags)
            speeds = self.run_rounds(measure_charrnn, measure_baseline)
            print_row(workload, *map(format_median, speeds), precision, format_ratio(*speeds))

    def benchmark_default_command(self) -> None:
        """Compare a default `train` command, end to end, with PyTorch's steps at the same shape."""
        print_table_header(
            "The default command", "Shape (batch, window)", "Seconds", *COMPARISON_COLUMNS
        )
        command = [CHARRNN, "train", self.corpus, *self.output_flags, "--quiet"]
        durations = []
        run_command(*command, "--steps", 5)

        def measure_charrnn() -> float:
            durations.append(run_command(*command).seconds)
            return read_log_entries(self.log_path)[-1]["chars"] / durations[-1]

        measure_charrnn()
        model_info = load(self.model_path).info()
        workload = Workload(*(model_info[name] for name in Workload._fields))
        precision, measure_baseline = self.tune_pytorch(workload, self.corpus)
        speeds = self.run_rounds(measure_charrnn, measure_baseline)
        duration = format_median_and_range(durations, ".1f")
        print_row(workload, duration, *map(format_median, speeds), precision, format_ratio(*speeds))

    def benchmark_training(self) -> None:
        sizes = [SIZES[index] for index in self.options.sizes]
        workloads = [Workload(cell, *size) for cell in self.options.cells for size in sizes]
        self.compare_with_pytorch("Training", workloads, self.corpus)

    def benchmark_random_shapes(self) -> None:
        generator = random.Random(self.options.seed)

        def sample_log_uniform(low: int, high: int) -> int:
            return round(low * (high / low) ** generator.random())

        workloads = [
            Workload(
                cell=generator.choice(self.options.cells),
                layers=generator.randint(1, 3),
                hidden=sample_log_uniform(64, 512),
                batch_size=sample_log_uniform(1, 256),
                seq_length=sample_log_uniform(20, 128),
            )
            for _ in range(self.options.shapes)
        ]
        title = f"Random shapes, seed {self.options.seed}"
        self.compare_with_pytorch(title, workloads, self.corpus)

    def benchmark_other_corpora(self) -> None:
        workloads = [SMALL_WORKLOAD._replace(cell=cell) for cell in self.options.cells]
        records_path = self.prepare_records_file()
        self.compare_with_pytorch("Training on records", workloads, records_path, has_records=True)
        if corpus := self.options.large_vocabulary:
            title = f"Training with {count_symbols(corpus):,} symbols"
            self.compare_with_pytorch(title, workloads, corpus)

    def benchmark_optimizer_and_threads(self) -> None:
        print_table_header(
            "Optimiser and threads", "Shape", "Muon's speed, against AdamW's", "Gain from threads"
        )
        for workload in (Workload("lstm", *SIZES[index]) for index in self.options.sizes):
            measure = partial(self.measure_training, workload, self.corpus)
            adamw_speeds, muon_speeds, single_thread_speeds = self.run_rounds(
                partial(measure, *ADAMW_FLAGS), measure, partial(measure, "--threads", 1)
            )
            print_row(
                workload,
                format_ratio(muon_speeds, adamw_speeds),
                format_ratio(muon_speeds, single_thread_speeds),
            )

    def benchmark_stability(self) -> None:
        """Measure the slowdown late in a long run, and under CPU contention."""
        tiny_workload = Workload("lstm", 1, 64, 16, 32)
        measure_uncontended = partial(self.measure_training, SMALL_WORKLOAD, self.corpus)
        print_table_header("Steadiness", "Case", "Speed, against the plain run's")

        def measure_late_to_early_ratio() -> float:
            self.measure_training(tiny_workload, self.corpus, steps=20_000)
            timestamps = [entry["seconds"] for entry in read_log_entries(self.log_path)]
            intervals = [end - start for start, end in pairwise(timestamps)]
            return statistics.median(intervals[:20]) / statistics.median(intervals[-20:])

        def measure_contended() -> float:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
                try:
                    return measure_uncontended()
                finally:
                    busy_process.kill()

        (ratios,) = self.run_rounds(measure_late_to_early_ratio)
        print_row(
            f"The last tenth of 20,000 steps against the first, {tiny_workload}",
            format_median_and_range(ratios, unit="×"),
        )
        speeds = self.run_rounds(measure_contended, measure_uncontended)
        print_row(f"Beside one busy process, {SMALL_WORKLOAD}", format_ratio(*speeds))

    def benchmark_inference(self) -> None:
        print_table_header(
            "Sampling and scoring", "Work", "Size", "charrnn", "ONNX Runtime", "Ratio"
        )
        for hidden_size in self.options.hidden:
            self._benchmark_model_inference(SMALL_WORKLOAD._replace(hidden=hidden_size))

    def _benchmark_model_inference(self, workload: Workload) -> None:
        # Each job takes about --seconds, so start-up is a small fraction of its time.
        char_count = int(self.options.seconds * 3e10 / workload.hidden**2)
        score_file = ["eval", self.model_path, "--format", "json", "--precision"]
        score_lines = ["eval", self.model_path, "--per", "line", "--precision", "int8"]
        sample = ["sample", self.model_path, "--seed", 0]
        batch_sizes = 16, 64, 256, 1024
        compare = partial(self._compare_with_onnx, workload.hidden)

        # The model is trained because the speed of striped scoring depends on its state's decay.
        self.measure_training(workload, self.corpus, steps=300)
        text = self.corpus.read_text("utf-8-sig")
        text = (text * (char_count // len(text) + 1))[:char_count]
        text_path = self.write_file("file.txt", text)
        stream_shapes = [(256, 1), (4096, 1)]
        compare("Sampling one stream", [*sample, "--length"], char_count // 3, [(1, 1)])
        compare("Scoring one file", [*score_file, "int8"], text_path, stream_shapes)
        compare("The same, both in float32", [*score_file, "float32"], text_path, stream_shapes)

        single_line = text.replace("\n", " ")
        line_count = char_count // LONG_LINE_LENGTH
        starts = random.Random(0).sample(range(char_count - LONG_LINE_LENGTH), line_count)
        lines = (single_line[start : start + LONG_LINE_LENGTH - 1] + "\n" for start in starts)
        lines_path = self.write_file("lines.txt", "".join(lines))
        long_line_shapes = product([LONG_LINE_LENGTH], batch_sizes[:3])
        compare("Scoring long lines", score_lines, lines_path, long_line_shapes)

        self.measure_training(workload, self.prepare_records_file(), "--records", "line", steps=100)
        sample_count = char_count // 7
        compare("Short samples", [*sample, "-n"], sample_count, product([1], batch_sizes))
        # Duplicate lines would inflate the result, because a shared prefix is scored only once.
        samples = run_command(CHARRNN, *sample, "-n", sample_count, "--unique").stdout.decode()
        lines_path = self.write_file("lines.txt", samples)
        mean_length = round(len(samples) / samples.count("\n"))
        compare("Scoring short lines", score_lines, lines_path, product([mean_length], batch_sizes))

    def _compare_with_onnx(
        self,
        hidden_size: int,
        case_name: str,
        command: list[Any],
        last_argument: Any,
        onnx_shapes: Iterable[tuple[int, int]],
    ) -> None:
        """Print the throughput of `command`, excluding start-up, next to ONNX Runtime's.

        `last_argument` is a count for `sample` or a path for `eval`. ONNX Runtime uses the fastest
        (sequence length, batch size) in `onnx_shapes`.
        """
        is_sampling = command[0] == "sample"
        minimal_argument = 1 if is_sampling else self.write_minimal_input()
        onnx_path = self._export_onnx(is_quantized="float32" not in command)

        def measure_charrnn() -> float:
            startup_seconds = run_command(CHARRNN, *command, minimal_argument).seconds
            result = run_command(CHARRNN, *command, last_argument)
            text = result.stdout.decode() if is_sampling else last_argument.read_text("utf-8")
            return len(text) / (result.seconds - startup_seconds)

        run_command(CHARRNN, *command, minimal_argument)  # compiles the kernels
        candidates = (
            (onnx_path, *shape, thread_count)
            for shape in onnx_shapes
            for thread_count in self.thread_counts
        )
        _, measure_baseline = self.tune_baseline(baselines.measure_onnx_inference, candidates)
        speeds = self.run_rounds(measure_charrnn, measure_baseline)
        print_row(case_name, f"2×{hidden_size}", *map(format_median, speeds), format_ratio(*speeds))

    def _export_onnx(self, is_quantized: bool) -> Path:
        float32_path = self.directory / "float32.onnx"
        int8_path = self.directory / "int8.onnx"
        run_command(CHARRNN, "export", self.model_path, "-o", float32_path, "--force")
        run_baseline(baselines.quantize_onnx_model, float32_path, int8_path)
        return int8_path if is_quantized else float32_path

    def benchmark_startup(self) -> None:
        print_table_header("Start-up", "Command", "Seconds", "On an empty cache")
        commands = {
            "`train`, three steps": ["train", self.corpus, "--steps", 3, *self.output_flags],
            "`sample`, 10 characters": ["sample", self.model_path, "--length", 10],
            "`eval`, 10 characters": ["eval", self.model_path, self.write_minimal_input()],
            "`--help`": ["--help"],
        }

        def measure_cold_and_warm(command: list[Any]) -> list[float]:
            cache_directory = tempfile.mkdtemp(dir=self.directory)
            return [
                run_command(CHARRNN, *command, NUMBA_CACHE_DIR=cache_directory).seconds
                for _ in range(2)
            ]

        for case_name, command in commands.items():
            rounds = [measure_cold_and_warm(command) for _ in range(self.options.rounds)]
            cold_seconds, warm_seconds = zip(*rounds, strict=True)
            print_row(
                case_name,
                format_median_and_range(warm_seconds),
                format_median_and_range(cold_seconds, ".1f"),
            )

    def prepare_records_file(self) -> Path:
        """Return the --records path, or else write the corpus's words to a file, one per line."""
        words = self.corpus.read_text("utf-8-sig").split()
        return self.options.records or self.write_file("words.txt", "\n".join(words))

    def write_minimal_input(self) -> Path:
        return self.write_file("short.txt", "0123456789")

    def write_file(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text, "utf-8")
        return path


SUITES = {
    "headline": Benchmark.benchmark_default_command,
    "training": Benchmark.benchmark_training,
    "random": Benchmark.benchmark_random_shapes,
    "other_texts": Benchmark.benchmark_other_corpora,
    "costs": Benchmark.benchmark_optimizer_and_threads,
    "steadiness": Benchmark.benchmark_stability,
    "inference": Benchmark.benchmark_inference,
    "start_up": Benchmark.benchmark_startup,
}


def format_median(speeds: Iterable[float]) -> str:
    """Format the median of `speeds` with three significant digits."""
    rounded = float(f"{statistics.median(speeds):.3g}")
    return f"{rounded:,.0f}"


def format_ratio(speeds: Iterable[float], baseline_speeds: Iterable[float]) -> str:
    """Format the per-round ratios, which cancel any drift in the machine's speed."""
    ratios = (speed / baseline for speed, baseline in zip(speeds, baseline_speeds, strict=True))
    return format_median_and_range(ratios, unit="×")


def count_symbols(corpus: Path) -> int:
    return len(set(corpus.read_text("utf-8-sig")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("suites", nargs="*", default="headline", choices=list(SUITES))
    add_argument("--corpus", type=Path, default=ROOT / "data/shakespeare.txt")
    add_argument("--records", type=Path, help="a file of short lines")
    add_argument("--large-vocabulary", type=Path, help="a text with thousands of symbols")
    add_argument("--seconds", type=float, default=1, help="approximate time per measurement")
    add_argument("--rounds", type=int, default=5, help="measurements per reported median")
    add_argument(
        "--instructions",
        default="native",
        choices=INSTRUCTION_SET_ENVIRONMENTS,
        help="the instruction set for training, in both charrnn and PyTorch",
    )
    add_argument(
        "--precision",
        default="auto",
        choices=["auto", "float32"],
        help="the precision for training, in both charrnn and PyTorch",
    )
    add_argument("--cells", nargs="+", default=CELLS[:1], choices=CELLS)
    add_argument(
        "--sizes", type=int, nargs="+", default=range(len(SIZES)), help="indices into SIZES"
    )
    add_argument("--shapes", type=int, default=12, help="the number of random shapes")
    add_argument("--seed", type=int, default=0, help="the seed for the random shapes")
    add_argument(
        "--hidden", type=int, nargs="+", default=[128, 256, 512], help="hidden sizes for inference"
    )
    options = parser.parse_args()
    suite_names = [options.suites] if isinstance(options.suites, str) else options.suites
    if "inference" in suite_names and not find_spec("onnxruntime"):
        parser.error("the inference suite requires ONNX Runtime, which requires Python 3.14")
    os.environ.update(INSTRUCTION_SET_ENVIRONMENTS[options.instructions])
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(options, Path(directory))
        for suite_name in suite_names:
            SUITES[suite_name](benchmark)


if __name__ == "__main__":
    main()
