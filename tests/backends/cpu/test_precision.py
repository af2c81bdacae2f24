"""Commands in reduced-precision formats are deterministic, and close to their float32 results."""

import numpy as np
import pytest

from charrnn.backends.cpu.kernels import formats
from charrnn.nn.language import LanguageNetwork
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file


@pytest.fixture(params=[formats.INT8, formats.INT16], ids=lambda number_format: number_format.name)
def inference_format(request, monkeypatch):
    """Select each format that `--precision int8` can mean, depending on the processor."""
    monkeypatch.setattr(formats, "INFERENCE_FORMAT", request.param)


def test_quantized_file_score_is_close_to_float32_with_little_recomputation(
    run_command, prose_model, inference_format, monkeypatch
):
    command = (
        "eval",
        prose_model,
        write_file("text.txt", SHAKESPEARE_TEXT[70_000:170_000]),
        "--format",
        "json",
    )
    float32_loss = run_command(*command).rows[0]["nats_per_char"]
    input_sizes = []
    forward = LanguageNetwork.forward

    def record_forward(self, inputs, *arguments):
        input_sizes.append(inputs.size)
        return forward(self, inputs, *arguments)

    monkeypatch.setattr(LanguageNetwork, "forward", record_forward)
    quantized_loss = run_command(*command, "--precision", "int8", "--threads", 1).rows[0][
        "nats_per_char"
    ]
    assert 0 < abs(quantized_loss - float32_loss) < 0.002
    assert 100_000 <= sum(input_sizes) < 120_000


def test_quantized_line_score_is_independent_of_other_lines(
    run_command, words_path, words_model, inference_format
):
    lines = words_path.read_text().splitlines(keepends=True)
    command = "eval", words_model, "--per", "line", "--precision", "int8"
    all_scores = run_command(*command, words_path).out.splitlines()
    subset_scores = run_command(
        *command, write_file("subset.txt", "".join(lines[::200]))
    ).out.splitlines()
    assert subset_scores == all_scores[::200]


def test_quantization_changes_few_samples(run_command, words_model, inference_format):
    command = "sample", words_model, "-n", 3000, "--seed", 1
    float32_samples = run_command(*command, "--precision", "float32").out.split("\n")
    quantized_samples = run_command(*command, "--precision", "auto").out.split("\n")
    assert np.mean(np.array(float32_samples) == np.array(quantized_samples)) > 0.85
    assert run_command(*command, "-n", 5).out.split() == quantized_samples[:5]


def test_int16_training_is_deterministic_and_close_to_float32(run_command, prose_path, monkeypatch):
    monkeypatch.setattr(formats, "TRAINING_FORMAT", formats.INT16)

    def train_and_evaluate(precision):
        run_command(
            "train",
            prose_path,
            *TINY_FLAGS,
            "--steps",
            60,
            "--precision",
            precision,
            "-o",
            "m",
            "--force",
        )
        return run_command("eval", "m", prose_path, "--format", "json").rows[0]["nats_per_char"]

    float32_loss = train_and_evaluate("float32")
    int16_loss = train_and_evaluate("auto")
    assert train_and_evaluate("auto") == int16_loss
    assert 0 < abs(int16_loss - float32_loss) < 0.005
