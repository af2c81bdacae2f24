"""Measure one and two MPI ranks, and extrapolate with the cost model in docs/clusters.md."""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path

from harness import CHARRNN, ROOT, print_row, print_table_header, read_throughput, run_command

from charrnn import distributed
from charrnn.backends import open_backend
from charrnn.config.schema import Architecture, TrainingConfig
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.parameters import count_parameters
from charrnn.training.cost_model import Speed

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
BATCH_SIZE = 64  # of the measured runs
SEQ_LENGTH = 64
VOCABULARY_SIZE = 70
# The assumed bandwidth in bytes per second, and latency in seconds.
INTERCONNECTS = {"10 Gbit": (1.1e9, 30e-6), "100 Gbit": (11e9, 2e-6)}
BYTES_PER_WEIGHT = 12  # communicated in each step
COLLECTIVES_PER_STEP = 7
_PRINT_SPEED_CODE = f"""
import sys
sys.path.append({str(ROOT / "scripts")!r})
from rank_costs import print_measured_speed
print_measured_speed()
"""


def print_measured_speed() -> None:
    """Measure the cost model's parameters, and print them on rank 0. Every rank must call this."""
    backend = open_backend("cpu", 1)
    communicator = distributed.get_communicator()
    speed = Speed.measure(backend, TrainingConfig(), communicator)
    if communicator.is_root:
        print(*speed)


def estimate_step_seconds(
    speed: Speed, architecture: Architecture, batch_size: int, rank_count: int, interconnect: str
) -> float:
    """Return the modelled step time for `rank_count` ranks, each with one core of `speed`."""
    bandwidth, latency = INTERCONNECTS[interconnect]
    seconds_per_weight = BYTES_PER_WEIGHT * (rank_count - 1) / rank_count / bandwidth
    cluster_speed = speed._replace(
        thread_count=rank_count, exchange_seconds_per_weight=seconds_per_weight
    )
    latency_seconds = COLLECTIVES_PER_STEP * math.log2(rank_count) * latency
    network = LanguageNetwork(architecture, VOCABULARY_SIZE)
    return (
        cluster_speed.estimate_step_seconds(network, TrainingConfig(batch_size, SEQ_LENGTH))
        + latency_seconds
    )


def print_measured_scaling(
    corpus: Path, round_count: int, two_rank_speed: Speed, precision: str
) -> None:
    """Print the measured and modelled step times for one rank and for two."""
    flags = ["--layers", 2, "--hidden", 256, "--batch-size", BATCH_SIZE, "--seq-length", SEQ_LENGTH]
    flags += ["--steps", 60, "--threads", 1, "--val-frac", 0, "--force", "--quiet"]
    flags += ["--precision", precision]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        flags += ["-o", Path(directory, "model"), "--log", log_path]

        def measure_step_seconds(rank_count: int) -> float:
            run_command(MPIEXEC, "-n", rank_count, CHARRNN, "train", corpus, *flags)
            return BATCH_SIZE * SEQ_LENGTH / read_throughput(log_path)

        rounds = [(measure_step_seconds(1), measure_step_seconds(2)) for _ in range(round_count)]
    measured_seconds = list(map(statistics.median, zip(*rounds, strict=True)))
    architecture = Architecture("lstm", 2, 256)
    network = LanguageNetwork(architecture, VOCABULARY_SIZE)
    training_config = TrainingConfig(BATCH_SIZE, SEQ_LENGTH)
    one_rank_speed = two_rank_speed._replace(thread_count=1, exchange_seconds_per_weight=0)
    modelled_seconds = [
        one_rank_speed.estimate_step_seconds(network, training_config),
        two_rank_speed.estimate_step_seconds(network, training_config),
    ]
    for name, (one_rank_seconds, two_rank_seconds) in (
        ("Measured", measured_seconds),
        ("The model", modelled_seconds),
    ):
        print_row(
            precision,
            name,
            f"{one_rank_seconds * 1e3:.1f} ms",
            f"{two_rank_seconds * 1e3:.1f} ms",
            f"{one_rank_seconds / two_rank_seconds:.2f}×",
        )


def print_projected_scaling(speed: Speed) -> None:
    rank_counts = 8, 64, 512
    rank_columns = [f"{rank_count} ranks" for rank_count in rank_counts]
    print_table_header("Projected gain over one core", "Model", "Batch", "Network", *rank_columns)
    sizes = (2, 256, 64), (2, 256, 1024), (3, 1024, 1024), (3, 1024, 8192)
    for layer_count, hidden_size, batch_size in sizes:
        architecture = Architecture("lstm", layer_count, hidden_size)
        network = LanguageNetwork(architecture, VOCABULARY_SIZE)
        weight_count = count_parameters(network.build_layout())
        model_name = f"{layer_count}×{hidden_size}, {weight_count / 1e6:.1f}M weights"
        for interconnect in INTERCONNECTS:
            one_rank_seconds, *cluster_seconds = (
                estimate_step_seconds(speed, architecture, batch_size, rank_count, interconnect)
                for rank_count in (1, *rank_counts)
            )
            speedups = [f"{one_rank_seconds / seconds:.1f}×" for seconds in cluster_seconds]
            print_row(model_name, f"{batch_size:,}", interconnect, *speedups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=ROOT / "data/shakespeare.txt")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    result = run_command(MPIEXEC, "-n", 2, sys.executable, "-c", _PRINT_SPEED_CODE)
    thread_count, *float_fields = result.stdout.split()
    speed = Speed(int(thread_count), *map(float, float_fields))
    print(speed)
    print_table_header(
        "2×256 LSTM (64, 64), Muon", "Precision", "Step", "One rank", "Two ranks", "Gain"
    )
    print_measured_scaling(options.corpus, options.rounds, speed, "auto")
    print_measured_scaling(
        options.corpus, options.rounds, speed._replace(precision_speedup=1), "float32"
    )
    print_projected_scaling(speed)


if __name__ == "__main__":
    main()
