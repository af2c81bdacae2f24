"""Train on a directory's train.tsv with any extra flags, and report test.tsv's metrics and speed.

    python scripts/tasks.py surnames --task classify --time 60s

--peers adds the baselines: PyTorch's training speed and, for a classifier, a linear SVM.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from baselines import measure_throughput
from harness import CHARRNN, read_throughput, run_command

import charrnn
from charrnn import resources
from charrnn.errors import format_flag

ROUND_COUNT = 3


def read_pairs(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8").split("\n") if line]


def compute_word_f1(targets: list[str], predictions: list[str]) -> float:
    """Return the micro-averaged F1 score of word segmentation."""

    def find_word_spans(text: str) -> set[tuple[int, int]]:
        ends = list(accumulate(map(len, text.split())))
        return set(zip([0, *ends], ends, strict=False))

    pairs = list(zip(map(find_word_spans, targets), map(find_word_spans, predictions), strict=True))
    correct_count = sum(len(expected & predicted) for expected, predicted in pairs)
    return 2 * correct_count / sum(len(expected) + len(predicted) for expected, predicted in pairs)


def compute_calibration_error(probabilities: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error, over ten bins of equal width."""
    bins = np.minimum(probabilities * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(probabilities))


def measure_training_speedup(model_path: Path, train_path: Path, flags: list[str]) -> str:
    """Return the median and range of charrnn's float32 training speed divided by PyTorch's.

    Every text in PyTorch's batch has the mean length, so PyTorch computes no padding.
    """
    import torch
    from safetensors.numpy import load_file
    from torch_tasks import from_tensors

    model_info = charrnn.load(model_path).info()
    network = from_tensors(load_file(model_path), model_info["cell"], model_info["dropout"])
    optimizer = torch.optim.AdamW(network.parameters(), 0.001, fused=True)
    pairs = read_pairs(train_path)
    separator = model_info["target_separator"]
    targets = [target.split(separator) if separator else target for _, target in pairs]
    input_length = round(statistics.mean(len(text) + 1 for text, _ in pairs))
    target_length = round(statistics.mean(len(target) + 1 for target in targets))
    batch_size = model_info["batch_size"] * model_info["seq_length"] // input_length
    input_ids = torch.randint(2, (input_length, batch_size))
    decoder_input_ids = torch.randint(2, (target_length, batch_size))

    def run_step() -> int:
        logits = network(input_ids, input_ids, decoder_input_ids).flatten(0, 1)
        optimizer.zero_grad()
        target_ids = torch.zeros(len(logits), dtype=torch.int64)
        torch.nn.functional.cross_entropy(logits, target_ids).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        return input_ids.numel()

    def measure_baseline(thread_count: int) -> float:
        torch.set_num_threads(thread_count)
        return measure_throughput(run_step, 0.7)

    log_path = model_path.with_name("log")
    command: list[Any] = [CHARRNN, "train", train_path, *flags]
    for name in ("layers", "hidden", "batch_size", "seq_length", "dropout"):
        command += [format_flag(name), model_info[name]]
    command += ["--optimizer", "adamw", "--precision", "float32", "--steps", 60, "--val-frac", 0]
    command += ["--log", log_path, "-o", model_path.with_name("timed"), "-q", "--force"]
    ratios = []
    for _ in range(ROUND_COUNT):
        run_command(*command)
        baseline_speed = max(map(measure_baseline, {1, resources.count_usable_cores()}))
        ratios.append(read_throughput(log_path) / baseline_speed)
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def evaluate_svm(
    train_pairs: list[list[str]], texts: list[str], targets: list[str]
) -> dict[str, float]:
    """Fit a linear SVM on character n-grams, and return its accuracy and speed on `texts`."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    vectorizer = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(1, 5), lowercase=False, sublinear_tf=True
    )
    pipeline = make_pipeline(vectorizer, LinearSVC()).fit(*zip(*train_pairs, strict=True))
    return {
        "svm_accuracy": float(np.mean(pipeline.predict(texts) == targets)),
        "svm_lines_per_second": measure_throughput(lambda: len(pipeline.predict(texts)), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--time", required=True)
    parser.add_argument(
        "--peers", dest="with_baselines", action="store_true", help="also measure the baselines"
    )
    parser.add_argument("--keep", type=Path, help="a path to save the model to")
    options, flags = parser.parse_known_args()
    train_path = options.directory / "train.tsv"
    test_path = options.directory / "test.tsv"
    texts, targets = map(list, zip(*read_pairs(test_path), strict=True))
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, "model")
        start_time = time.monotonic()
        run_command(
            CHARRNN, "train", train_path, *flags, "--time", options.time, "-o", model_path, "-q"
        )
        model = charrnn.load(model_path)
        results: dict[str, Any] = {"seconds": time.monotonic() - start_time, "model": repr(model)}
        evaluation = run_command(CHARRNN, "eval", model_path, test_path, "--format", "json")
        results |= json.loads(evaluation.stdout)
        results["labels"] = None  # the per-label metrics are too long to print
        if options.keep:
            model.save(options.keep)
        if not isinstance(model, charrnn.LanguageModel):
            top_predictions = [prediction for (prediction,) in model.top(texts, 1)]
            predictions, probabilities = zip(*top_predictions, strict=True)
            results["lines_per_second"] = measure_throughput(lambda: len(model.predict(texts)), 1)
            results["calibration_error"] = compute_calibration_error(
                np.array(probabilities), np.array(predictions) == targets
            )
            if isinstance(model, charrnn.Tagger):
                results["word_f1"] = compute_word_f1(targets, list(predictions))
            if options.with_baselines:
                results["times_pytorch"] = measure_training_speedup(model_path, train_path, flags)
            if options.with_baselines and isinstance(model, charrnn.Classifier):
                results |= evaluate_svm(read_pairs(train_path), texts, targets)
    print(options.directory.name, json.dumps(results, ensure_ascii=False))


if __name__ == "__main__":
    main()
