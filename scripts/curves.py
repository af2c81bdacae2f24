"""Measure test loss against training time for charrnn and PyTorch, on the corpus's last 10%."""

import argparse
import json
import tempfile
from pathlib import Path

import baselines
from harness import (
    CHARRNN,
    format_median_and_range,
    print_row,
    print_table_header,
    read_throughput,
    run_baseline,
    run_command,
    split_corpus,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("seconds", type=float, nargs="+", help="training time budgets")
    parser.add_argument("--seeds", type=int, default=3, help="runs per reported median")
    options = parser.parse_args()
    text = options.corpus.read_text("utf-8-sig")
    time_budgets = sorted(options.seconds)
    with tempfile.TemporaryDirectory() as directory:
        train_path, test_path = split_corpus(text, Path(directory))
        model_path = Path(directory, "model")
        log_path = Path(directory, "log")
        command = [CHARRNN, "train", train_path, "-o", model_path, "--log", log_path]
        command += ["--force", "--quiet"]
        run_command(*command, "--time", "1s")  # compiles the kernels

        def train_and_evaluate(budget: float, seed: int) -> tuple[float, float, float]:
            """Return the test loss, the command's seconds and thousands of characters a second."""
            seconds = run_command(*command, "--time", f"{budget}s", "--seed", seed).seconds
            result = run_command(CHARRNN, "eval", model_path, test_path, "--format", "json")
            loss = json.loads(result.stdout)["nats_per_char"]
            return loss, seconds, read_throughput(log_path) / 1000

        print_table_header(
            "Loss against time",
            "Seconds",
            "charrnn",
            "PyTorch",
            "charrnn's whole command",
            "Its speed, in thousands",
        )
        baseline_losses = run_baseline(
            baselines.measure_torch_loss_curve, train_path, test_path, time_budgets
        )
        for budget, baseline_loss in zip(time_budgets, baseline_losses, strict=True):
            results = [train_and_evaluate(budget, seed) for seed in range(options.seeds)]
            losses, durations, speeds = zip(*results, strict=True)
            print_row(
                f"{budget:g}",
                format_median_and_range(losses, ".3f"),
                f"{baseline_loss:.3f}",
                format_median_and_range(durations, ".1f", " s"),
                format_median_and_range(speeds, ",.0f"),
            )


if __name__ == "__main__":
    main()
