"""Time budgets, the planner and early stopping."""

import json
import shlex
import time
from itertools import pairwise
from pathlib import Path

import pytest

from charrnn.config.schema import (
    Architecture,
    DurationConfig,
    InputConfig,
    TextFormat,
    TrainingConfig,
)
from charrnn.data.dataset import Dataset, load_dataset
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import Vocabulary
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.language import LanguageNetwork
from charrnn.tasks.generate.task import GenerateTask
from charrnn.training import checkpoint, epoch_search, scheduling
from charrnn.training.clock import Clock
from charrnn.training.cost_model import REFERENCE_SPEED, Speed
from charrnn.training.job import open_job
from charrnn.training.planner import Planner
from charrnn.training.state import Run
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file

MODEL_PATH = Path("model.safetensors")


class FakeTime:
    """Clocks that advance only explicitly, so that no test depends on the machine's speed."""

    def __init__(self, monkeypatch):
        self.wall_time = self.cpu_time = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.wall_time)
        monkeypatch.setattr(time, "process_time", lambda: self.cpu_time)
        monkeypatch.setattr(Speed, "measure", lambda *_: Speed(1, 1e8))
        self.compile_times = []
        monkeypatch.setattr("charrnn.training.clock.compile_times", self.compile_times)

    def advance(self, seconds):
        self.wall_time += seconds
        self.cpu_time += seconds


@pytest.fixture
def fake_time(monkeypatch):
    return FakeTime(monkeypatch)


def make_plan(size, seconds=None, speed=REFERENCE_SPEED, symbol_count=70, **overrides):
    dataset = Dataset(
        None, TextFormat(), Spans.from_bounds([0], [size]), Spans.from_bounds([], []), 0, 0
    )
    vocabulary = Vocabulary.from_characters(map(chr, range(32, 31 + symbol_count)), TextFormat())
    metadata = ModelMetadata(Architecture(), TextFormat(), vocabulary, TrainingConfig(), 0, "")
    return Planner(overrides, GenerateTask(dataset, metadata), speed).make_plan(seconds)


def open_timed_job(text_path, **overrides):
    settings = {
        "hidden": 8,
        "batch_size": 2,
        "seq_length": 8,
        "val_frac": 0,
        "log": "log",
        "output": str(MODEL_PATH),
    }
    return open_job([str(text_path)], settings | overrides)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1.5m", 90), ("1h 30min", 5400), ("2H", 7200)]
)
def test_time_option_parses_durations(text, seconds):
    assert DurationConfig.get_settings()[-1].parse(text) == seconds


@pytest.mark.parametrize("flags", ["--time 5", "--time 0s", "--time soon", "--time 1m --steps 5"])
def test_invalid_time_is_usage_error(run_failing_command, prose_path, flags):
    assert "--time" in run_failing_command("train", prose_path, *flags.split(), status=2)


@pytest.mark.parametrize("later_step_seconds", [0.1, 0.03, 0.25])
def test_rate_decay_follows_clock_to_end_of_budget(
    run_command, prose_path, fake_time, later_step_seconds
):
    with open_timed_job(prose_path, time=60) as job:
        for _ in job.run_steps():
            fake_time.advance(0.1 if fake_time.wall_time < 30 else later_step_seconds)
    trainer_state = job.run.trainer_state
    summary_seconds = (
        scheduling.SCORING_COST
        * scheduling.get_memorization_check_size(trainer_state)
        * trainer_state.training_seconds
        / trainer_state.character_count
    )
    assert 59.5 < fake_time.wall_time + summary_seconds <= 60.5
    log = [json.loads(line) for line in Path("log").read_text().splitlines()]
    for line in log[20:]:
        expected = min(1, max((1 - line["seconds"] / (59.6 - summary_seconds)) / 0.6, 0.01))
        assert line["learning_rate"] / job.run.peak_rate == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("step_seconds", [0.001, 0.5])
def test_epoch_limited_plan_ends_within_budget(run_command, fake_time, monkeypatch, step_seconds):
    monkeypatch.setattr(Speed, "measure", lambda *_: Speed(1, 1e12))
    with open_timed_job(write_file("text", "ab" * 1000), time=10, records="file") as job:
        planned_steps = job.run.trainer_state.total_steps
        for _ in job.run_steps():
            fake_time.advance(step_seconds)
    trainer_state = job.run.trainer_state
    assert fake_time.wall_time <= 10.5 and trainer_state.learning_rate < 0.2 * job.run.peak_rate
    assert (
        trainer_state.step == planned_steps
        if step_seconds < 0.1
        else trainer_state.step < planned_steps / 4
    )


def test_epoch_search_is_aborted_within_budget(run_command, fake_time, monkeypatch):
    monkeypatch.setattr(Speed, "measure", lambda *_: Speed(1, 1e12))
    record_update = Run.record_update
    monkeypatch.setattr(
        Run, "record_update", lambda *args: fake_time.advance(0.05) or record_update(*args)
    )
    with open_timed_job(write_file("text", SHAKESPEARE_TEXT[:3000]), time=10, threads=1) as job:
        assert fake_time.wall_time > 5 and not job.run.trainer_state.trials
        list(job.run_steps())
    assert 8.5 < fake_time.wall_time <= 10.1


def test_resumed_run_uses_remaining_budget_and_excludes_suspension(
    run_command, run_failing_command, prose_path, fake_time
):
    with open_timed_job(prose_path, time=60) as job:
        for yield_index, _ in enumerate(job.run_steps()):
            fake_time.advance(0.1)
            if yield_index == 50:
                fake_time.wall_time += 500  # suspended by Ctrl-Z
            if yield_index == 200:
                job.save()
                break
    fake_time.wall_time += 9000
    for overrides, steps in (({}, 600), ({"time": 90}, 900)):
        with open_job([], {"resume": str(MODEL_PATH)} | overrides) as job:
            for _ in job.run_steps():
                fake_time.advance(0.1)
        # The summary takes the remaining 1/24 of the budget.
        assert job.run.trainer_state.step == pytest.approx(steps * 23 / 24, abs=8)
    assert "already" in run_failing_command(
        "train", "--resume", MODEL_PATH, "--time", "1m", status=2
    )


def test_clock_excludes_compilation(fake_time):
    clock = Clock()
    fake_time.advance(7)
    fake_time.compile_times.append(5)
    assert clock.end_lap() == 2


def test_clock_counts_time_spent_reading_clocks(fake_time, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: fake_time.advance(0.25) or fake_time.cpu_time)
    clock = Clock()
    assert sum(clock.end_lap() for _ in range(9)) == 2


def test_printed_flags_reproduce_planned_run(run_command):
    text = write_file("text", SHAKESPEARE_TEXT[:4000])
    flags = next(
        line
        for line in run_command("train", text, "--threads", 1).err.splitlines()
        if "--steps" in line
    )
    run_command("train", text, *shlex.split(flags), "--threads", 1, "-o", "again")
    assert Path("again").read_bytes() == MODEL_PATH.read_bytes()


@pytest.mark.slow
def test_plan_without_budget_is_machine_independent(run_command, prose_path, monkeypatch):
    monkeypatch.delattr(Speed, "measure")
    plans = []
    for threads in (1, 16):
        with open_job([str(prose_path)], {"threads": threads}) as job:
            plans.append((job.run.metadata, job.run.trainer_state.total_steps))
    assert plans[0] == plans[1]


@pytest.mark.parametrize("size", [20, 350, 2000, 50_000, 10**6, 5 * 10**6, 10**9])
@pytest.mark.parametrize("symbol_count", [3, 70, 5000])
def test_default_plan_fits_default_budget(size, symbol_count):
    plan = make_plan(size, symbol_count=symbol_count)
    seconds = plan.steps * REFERENCE_SPEED.estimate_step_seconds(
        LanguageNetwork(plan.architecture, symbol_count), plan.training_config
    )
    assert plan.steps >= 10 and seconds < (100 if size < 10**7 else 400)


def test_model_size_and_steps_grow_smoothly_with_time_and_speed():
    plans = [make_plan(10**8, 2 * 1.3**exponent) for exponent in range(32)]
    sizes = [plan.architecture.hidden**2 * (2 * plan.architecture.layers - 1) for plan in plans]
    assert all(0.9 < size / previous < 1.8 for previous, size in pairwise(sizes))
    assert sizes[-1] > 20 * sizes[0] and plans[-1].steps > 5 * plans[0].steps
    assert (
        make_plan(10**8, 60, Speed(2, 4e11)).architecture.hidden
        > make_plan(10**8, 60).architecture.hidden
    )


def test_repeated_text_gets_larger_model_than_unlimited_text():
    assert make_plan(10**6, 120).architecture.hidden > make_plan(10**8, 120).architecture.hidden


def test_regularization_grows_with_epochs_and_overrides_are_kept():
    assert (
        make_plan(10**8, 60).training_config.dropout
        == 0
        < make_plan(10**6, 60).training_config.dropout
        < make_plan(10**6, 600).training_config.dropout
    )
    plan = make_plan(10**6, 60, hidden=77, cell="gru", batch_size=3, dropout=0.0)
    assert (
        plan.architecture.hidden,
        plan.training_config.batch_size,
        plan.training_config.dropout,
    ) == (77, 3, 0)
    assert not make_plan(2000, 600).uses_full_budget


def test_early_stopping_applies_to_planned_length_but_not_explicit_steps(run_command, monkeypatch):
    monkeypatch.setattr(epoch_search, "DEFAULT_BUDGET_SECONDS", 0)
    monkeypatch.setattr(Planner, "compute_default_epochs", lambda *_: 15)
    text = write_file("text", SHAKESPEARE_TEXT[5000:13000])
    unregularized_flags = ["--hidden", 128, "--val-frac", 0.1]
    unregularized_flags += ["--dropout", 0, "--weight-drop", 0, "--weight-decay", 0]
    stderr = run_command("train", text, *unregularized_flags).err
    planned_steps = int(stderr.split("--steps ")[1].split()[0])
    history = Model.load(MODEL_PATH).metadata.history
    assert "Early stopping" in stderr and "needs more text" in stderr
    assert history[-1].step < 0.8 * planned_steps
    assert history[-1].learning_rate < 0.1 * max(entry.learning_rate for entry in history)
    run_command("train", text, *unregularized_flags, "--steps", planned_steps, "--force")
    assert checkpoint.load_checkpoint(MODEL_PATH)[0].trainer_state.step == planned_steps


def test_validation_reads_at_most_one_twelfth_of_training_characters(run_command):
    run_command("train", write_file("text", SHAKESPEARE_TEXT), *TINY_FLAGS, "--steps", 2000)
    trainer_state = checkpoint.load_checkpoint(MODEL_PATH)[0].trainer_state
    validation_count = sum(entry.val_loss is not None for entry in trainer_state.history)
    assert (
        0 < validation_count * trainer_state.validation_size <= trainer_state.character_count / 12
    )


def test_text_search_handles_two_byte_codes(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x5100)))
    dataset = load_dataset(
        [str(write_file(tmp_path / "a", text))], [], TextFormat(), InputConfig(), TrainingConfig()
    )
    assert dataset.contains_text(text[300:330]) and not dataset.contains_text(text[330:300:-1])
    # This code's two bytes also occur across the boundary of codes 0 and 1.
    assert dataset.corpus.find_text(text[256]) == 256


def test_preset_is_resolved_by_name(run_command, run_failing_command, prose_path):
    Path("char-rnn").mkdir()
    run_command("train", prose_path, "--config", "char-rnn", "--steps", 1)
    assert Model.load(MODEL_PATH).metadata.training_config.optimizer == "rmsprop"
    assert "char-rnn" in run_failing_command("train", prose_path, "--config", "charrnn", status=2)
