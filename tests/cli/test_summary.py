"""The summary after training: advice on the run's length, and the memorization check."""

import re

import pytest

from charrnn.cli.summary import format_advice
from charrnn.model.metadata import LogEntry
from charrnn.tasks.generate import memorization
from charrnn.training.job import open_job
from charrnn.training.state import TrainerState, Trial
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file

SECRET = "wifi password: Zq7-kx92-Tm4v"
RISING_TRIALS = [Trial(2, 2.4), Trial(3, 2.5)]


def make_trainer_state(val_losses, **attributes):
    """Return the state of a 300-step run with one of `val_losses` for every 100 steps."""
    history = [
        LogEntry(100 * number, 0, 1.0, 0, 0, val_loss)
        for number, val_loss in enumerate(val_losses, 1)
    ]
    return TrainerState(300, history=history, validation_size=len(val_losses), **attributes)


def make_lines_with_secret():
    """Return lines of prose with eight copies of `SECRET` among them."""
    lines = SHAKESPEARE_TEXT[2000:22_000].lower().splitlines()
    for copy_index in range(8):
        lines.insert(40 + 70 * copy_index, SECRET)
    return lines


@pytest.mark.parametrize(
    ("trainer_state", "expected_text"),
    [
        (
            make_trainer_state([2, 1.6, 1.5], elapsed_seconds=3),
            "1.500 at step 300, so a longer run may",
        ),
        (make_trainer_state([2, 1.6, 1.5], budget_seconds=60, elapsed_seconds=59), "--time 5m"),
        (make_trainer_state([2, 1.6, 1.5], budget_seconds=60, max_steps=300), "more --epochs"),
        (
            make_trainer_state([2, 1.5, 1.6]),
            "1.500 at step 200 to 1.600 at step 300, so this model overfits",
        ),
        (make_trainer_state([2, 1.5, 1.499]), "no gain"),
        (make_trainer_state([2, 1.6, 1.5], trials=RISING_TRIALS), "needs more text"),
        (make_trainer_state([1.5]), "only once"),
        (make_trainer_state([]), "no validation set"),
    ],
)
def test_advice_matches_loss_trend(trainer_state, expected_text):
    advice = format_advice(trainer_state)
    assert expected_text in advice
    assert ("--time" in advice) == ("longer run may" in advice)


@pytest.mark.parametrize("flags", [[], ["--records", "line"]])
def test_summary_locates_memorized_secret_without_printing_it(run_command, flags):
    lines = make_lines_with_secret()
    write_file("texts/a.txt", SHAKESPEARE_TEXT[50_000:51_000].lower())
    write_file("texts/b.txt", "\n".join(lines))
    stderr = run_command("train", "texts", "--epochs", 10, "-o", "m", *flags).err
    summary = stderr.split("Trained for")[1]
    assert run_command("sample", "m", "--prime", "wifi", "--temperature", 0).out.startswith(SECRET)
    match = re.search(r"text: (\d+) spans\. .* texts/b.txt, line (\d+)\.", summary)
    span_count, line_number = map(int, match.groups())
    assert span_count >= 6 and lines[line_number - 1] == SECRET
    assert "Zq7" not in summary


def test_memorization_result_is_independent_of_block_size(run_command, monkeypatch):
    write_file("text", "\n".join(make_lines_with_secret()[:200]))
    with open_job(["text"], {"epochs": 20, "val_frac": 0, "hidden": 64}) as job:
        list(job.run_steps())
        model = job.run.get_best_model()
        monkeypatch.setattr(memorization, "SCORING_BLOCK_SIZE", 10**6)
        expected = memorization.find_memorized_spans(model, job.dataset, 10**6, job.backend)
        monkeypatch.setattr(memorization, "SCORING_BLOCK_SIZE", 61)
        actual = memorization.find_memorized_spans(model, job.dataset, 10**6, job.backend)
    assert actual == expected and expected.span_count >= 3


def test_repeated_separator_characters_do_not_count_as_memorized(run_command):
    words = SHAKESPEARE_TEXT[2000:8000].lower().split()
    separators = "=" * 70, "- " * 35
    text = "".join(f"{word}\n{separators[index % 2]}\n" for index, word in enumerate(words[:300]))
    assert "no span" in run_command("train", write_file("text", text), "--epochs", 4).err
    sample = run_command("sample", "model.safetensors", "--prime", "\n=", "--temperature", 0).out
    assert "=" * 30 in sample


def test_short_run_reports_checked_fraction_and_validates_across_text(run_command):
    text_path = write_file("text", SHAKESPEARE_TEXT)
    stderr = run_command("train", text_path, *TINY_FLAGS, "--steps", 600).err
    assert re.search(r"in the [34]\.\d% of it that was checked", stderr)
    with open_job([], {"resume": "model.safetensors"}) as job:
        trainer_state = job.run.trainer_state
        spans = job.dataset.validation_spans.select_evenly(trainer_state.validation_stride)
        indices, _ = spans.get_indices(0, trainer_state.validation_size)
    assert trainer_state.validation_size <= 5000
    assert indices.max() > 0.7 * len(SHAKESPEARE_TEXT)


def test_summary_counts_samples_that_copy_short_records(run_command):
    text_path = write_file("text", "cat\ndog\n" * 200)
    stderr = run_command("train", text_path, "--records", "line", "--steps", 200).err
    assert int(re.search(r"records of the text: (\d+) of 50", stderr)[1]) > 42
