"""Default settings: the validation set, the number of epochs, and fine-tuning."""

from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn.training import checkpoint
from tests.support.files import SHAKESPEARE_TEXT, read_log, write_file
from tests.support.training import train_until_yield

pytestmark = pytest.mark.usefixtures("use_one_thread")

TEST_TEXT = SHAKESPEARE_TEXT[60_000:80_000]


def compute_loss(model, text):
    return model.score(text).nats_per_char


def test_trailing_licence_text_does_not_stop_training_early():
    book = SHAKESPEARE_TEXT[2000:42_000]
    licence = "END OF THIS EBOOK, LICENSE 1.E.8\n" * 64
    plain, with_licence = (charrnn.train(text=text, epochs=7) for text in (book, book + licence))
    assert with_licence.info()["step"] == with_licence.info()["history"][-1]["step"]
    assert compute_loss(with_licence, TEST_TEXT) < compute_loss(plain, TEST_TEXT) + 0.03
    assert compute_loss(with_licence, licence) < 0.5


@pytest.mark.parametrize("text_type", ["records", pytest.param("prose", marks=pytest.mark.slow)])
def test_default_epochs_are_near_optimal_for_small_text_with_any_budget(words_path, text_type):
    if text_type == "records":
        words = words_path.read_text().split()
        texts = ["\n".join(words[offset::20]) for offset in (0, 2)]
        test_text = "\n".join(words[7::4])
        overrides = {"records": "line"}
    else:
        texts = [SHAKESPEARE_TEXT[offset : offset + 3000] for offset in (52_000, 82_000)]
        test_text = TEST_TEXT
        overrides = {}

    def compute_mean_loss(**length):
        """Average over two texts, since the seed alone moves one loss by about 0.02."""
        models = (charrnn.train(text=text, **overrides, **length) for text in texts)
        return np.mean([compute_loss(model, test_text) for model in models])

    explicit_losses = [compute_mean_loss(epochs=epochs) for epochs in (2, 3, 5, 8, 30)]
    assert explicit_losses[-1] > min(explicit_losses) + 0.2
    assert max(compute_mean_loss(), compute_mean_loss(time="1h")) < min(explicit_losses) + 0.03


def test_epoch_search_extends_range_while_loss_improves(run_command):
    run_command(
        "train", write_file("sums", "".join(f"{n} {n} {n}\n" for n in range(100, 330))), "-o", "m"
    )
    trainer_state = checkpoint.load_checkpoint(Path("m"))[0].trainer_state
    assert trainer_state.character_count > 6 * 2760 and len(trainer_state.trials) > 3


@pytest.mark.usefixtures("use_one_fold")
def test_time_cannot_extend_run_without_validation_set(
    run_command, run_failing_command, words_path
):
    run_command(
        "train", write_file("few", words_path.read_text()[:600]), "--records", "line", "-o", "m"
    )
    assert "no validation set" in run_failing_command(
        "train", "--resume", "m", "--time", "1m", status=2
    )
    run_command("train", "--resume", "m", "--epochs", 20)


def test_fine_tuning_on_one_line_changes_loss_little_and_reports_it(run_command, prose_model):
    line = "Ünïcode zigzags quickly vex my jukebox.\n"
    stderr = run_command(
        "train", write_file("line", line), "--init-from", prose_model, "-o", "m"
    ).err
    base = charrnn.load(prose_model)
    tuned = charrnn.load("m")
    assert abs(compute_loss(tuned, TEST_TEXT) - compute_loss(base, TEST_TEXT)) < 0.01
    assert "Symbols gained: 2." in stderr
    assert f"to {compute_loss(tuned, line):.3f} on the new text" in stderr


def make_log_lines(services, count, seed):
    rng = np.random.default_rng(seed)
    actions = "started", "stopped cleanly", "reloaded its settings", "rotated its log"
    return [
        f"{rng.choice(services)}[{rng.integers(9)}]: {rng.choice(actions)}" for _ in range(count)
    ]


def test_rehearsal_keeps_old_lines_below_anomaly_threshold(run_command, words_path):
    names = words_path.read_text().split()[::60]
    old_lines = make_log_lines(names[:30], 1500, 0)
    new_lines = make_log_lines(["Xorg", "NetworkManager", "ZFS"], 900, 1)
    write_file("old", "\n".join(old_lines[:1200]))
    run_command("train", "old", "--records", "line", "--epochs", 6, "-o", "base")
    write_file("older", "\n".join(old_lines[1200:]))
    write_file("newer", "\n".join(new_lines))

    def compute_peaks(model, name):
        rows = run_command("eval", model, name, "--per=line", "--format=json").rows
        return np.array([row["peak"] for row in rows])

    threshold = compute_peaks("base", "older").max()
    alert_rates = {}
    for name, flags in (("rehearsed", []), ("plain", ["--rehearsal", 0])):
        run_command("train", "newer", "--init-from", "base", "-o", name, *flags)
        alert_rates[name] = (compute_peaks(name, "older") > threshold).mean()
        assert (compute_peaks(name, "newer") > threshold).mean() < 0.05
    assert alert_rates["rehearsed"] < 0.05 and alert_rates["plain"] > 0.3


@pytest.mark.parametrize("model", ["prose_model", "words_model"])
def test_rehearsal_run_resumes_bit_exactly_without_base_file(run_command, request, model):
    base = write_file("base", request.getfixturevalue(model).read_bytes())
    overrides = {"init_from": "base", "steps": 80, "batch_size": 12, "seq_length": 40, "threads": 2}
    inputs = [str(write_file("new", SHAKESPEARE_TEXT[90_000:96_000]))]
    train_until_yield(inputs, overrides | {"output": "whole", "log": "whole.log"}, None)
    train_until_yield(inputs, overrides | {"output": "resumed", "log": "resumed.log"}, 55)
    base.unlink()
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("whole").read_bytes()
    assert read_log("resumed.log") == read_log("whole.log")


def test_rehearsal_requires_base_with_same_record_type(
    run_failing_command, prose_path, words_model
):
    assert "--init-from" in run_failing_command("train", prose_path, "--rehearsal", 0.5, status=2)
    flags = "--init-from", words_model, "--records", "none", "--rehearsal", 0.5
    assert "same record type" in run_failing_command("train", prose_path, *flags, status=2)
