"""Training, fine-tuning, divergence, and the checks before the first step."""

import json
import math
import resource
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from charrnn import resources
from charrnn.model.model import Model
from charrnn.training import checkpoint
from charrnn.training.job import open_job
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file
from tests.support.processes import run_subprocess

MODEL_PATH = Path("model.safetensors")


def test_model_beats_bigram_baseline(run_command, prose_path, prose_model):
    ids = np.frombuffer(prose_path.read_bytes(), np.uint8)
    bigram_counts = np.zeros((128, 128))
    np.add.at(bigram_counts, (ids[:-1], ids[1:]), 1)
    bigram_loss = -np.log(bigram_counts[ids[:-1], ids[1:]] / bigram_counts.sum(1)[ids[:-1]]).mean()
    assert Model.load(prose_model).metadata.val_loss < bigram_loss - 0.3


def test_same_seed_reproduces_run(run_command, prose_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_command(
            "train", prose_path, "--steps", 12, "--dropout", 0.1, "--seed", seed, "-o", name
        )
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert not np.array_equal(Model.load("a").parameters.flat, Model.load("c").parameters.flat)


def test_model_has_best_weights_and_log_covers_all_steps(run_command):
    flags = ["--hidden", 64, "--steps", 400, "--dropout", 0, "--weight-drop", 0, "--log", "log"]
    run_command(
        "train",
        write_file("a", SHAKESPEARE_TEXT[5000:7000]),
        "--val",
        write_file("b", SHAKESPEARE_TEXT[7000:7500]),
        *flags,
    )
    log = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert log[-1].keys() == {
        "step",
        "chars",
        "seconds",
        "train_loss",
        "learning_rate",
        "grad_norm",
        "val_loss",
    }
    best_entry = min(
        (line for line in log if "val_loss" in line), key=lambda line: line["val_loss"]
    )
    info = run_command("info", MODEL_PATH, "--format", "json").rows[0]
    assert (info["step"], info["val_loss"]) == (best_entry["step"], best_entry["val_loss"])
    assert best_entry["step"] < log[-1]["step"] == 400
    assert run_command("eval", MODEL_PATH, "b", "--format", "json").rows[0][
        "nats_per_char"
    ] == pytest.approx(best_entry["val_loss"])


def test_fractional_epochs_count_characters(run_command, prose_path):
    run_command("train", prose_path, *TINY_FLAGS, "--epochs", 0.3, "--val-frac", 0)
    assert Model.load(MODEL_PATH).metadata.history[-1].chars == 18_000


def test_vocabulary_growth_preserves_ids_and_predictions(run_command, prose_model):
    base = Model.load(prose_model)
    text = SHAKESPEARE_TEXT[3000:3200]
    with open_job([str(write_file("new", "déjà vu " * 9))], {"init_from": str(prose_model)}) as job:
        resized_model = job.run.get_best_model()
    assert resized_model.metadata.vocabulary.symbols == (
        *base.metadata.vocabulary.symbols,
        "à",
        "é",
    )
    assert_allclose(
        oracle.compute_nats(resized_model, text), oracle.compute_nats(base, text), atol=1e-5
    )


@pytest.mark.slow
def test_fine_tuning_beats_random_initialization_and_learns_new_symbols(run_command, prose_model):
    text = write_file("new", SHAKESPEARE_TEXT[500_000:506_000].replace("e", "é"))
    run_command("train", text, "--init-from", prose_model, "-o", "tuned")
    run_command("train", text, "-o", "fresh")
    assert Model.load("tuned").metadata.val_loss < Model.load("fresh").metadata.val_loss
    assert run_command("sample", "tuned", "--seed", 1).out.count("é") > 15


def test_fine_tuning_can_change_record_type_but_not_architecture(
    run_command, run_failing_command, prose_path, words_path, prose_model, words_model
):
    flags = ["--init-from", prose_model, "--records", "line", "--steps", 60]
    run_command("train", words_path, *flags, "-o", "a")
    assert len(run_command("sample", "a", "-n", 20).out.splitlines()) == 20
    flags = ["--init-from", words_model, "--records", "none", "--steps", 2]
    run_command("train", prose_path, *flags, "-o", "b")
    text = run_command("sample", "b").out
    assert len(text) == 501 and "\0" not in text
    assert "--hidden" in run_failing_command(
        "train", prose_path, "--init-from", prose_model, "--hidden", 9, status=2
    )
    assert "--bytes" in run_failing_command(
        "train", prose_path, "--init-from", prose_model, "--bytes", status=2
    )


def test_divergence_rolls_back_with_lower_rate(run_command, prose_path):
    flags = ["--optimizer", "adamw", "--learning-rate", 20, "--steps", 300, "-q"]
    result = run_command("train", prose_path, *TINY_FLAGS, *flags)
    assert "rolling back" in result.err and "lowered to 5" in result.err
    assert Model.load(MODEL_PATH).metadata.val_loss < 3.5


def test_nan_rollback_is_reproduced_after_resume(run_command, prose_path):
    for name, stop_step in (("whole", None), ("resumed", 60)):
        with open_job([str(prose_path)], {"hidden": 16, "steps": 100, "output": name}) as job:
            steps = job.run_steps()
            trainer_state = job.run.trainer_state
            while trainer_state.step < 70:
                next(steps)
            job.run.weights.tensors["head.bias"][3] = math.nan
            job.save()
            assert checkpoint.load_checkpoint(Path(name))[0].is_finite()
            next(steps)
            assert (trainer_state.step, trainer_state.rollback_count) == (50, 1)
            for _ in steps:
                if trainer_state.step == stop_step:
                    job.save()
                    break
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [["--learning-rate", 1e6], ["--learning-rate", 1e300, "--steps", 1], ["--weight-decay", 1e30]],
)
def test_unrecoverable_divergence_fails_and_saves_no_invalid_weights(
    run_command, prose_path, flags
):
    assert (
        "training diverged"
        in run_command("train", prose_path, *TINY_FLAGS, *flags, "-q", status=1).err
    )
    assert not MODEL_PATH.exists() or Model.load(MODEL_PATH).parameters.is_within_bounds()


def test_overwrite_requires_force_and_never_targets_input(run_failing_command, prose_model):
    text = write_file("texts/a.txt", SHAKESPEARE_TEXT[:999])
    base = write_file("base", prose_model.read_bytes())
    Path("link").hardlink_to(text)
    for flags in (
        ["-o", text],
        ["--log", "link"],
        ["-o", base, "--init-from", base],
        ["--log", base, "--val", base],
    ):
        for source in (text, "texts"):
            assert "also an input" in run_failing_command("train", source, *flags, "--force")
    with text.open() as input_file:
        assert (
            "also an input"
            in run_subprocess("train", "-", "-o", text, "--force", stdin=input_file, input=None).err
        )
    for flags in (["-o", base], ["--log", base]):
        assert "--force" in run_failing_command("train", text, *flags)
    assert "--log" in run_failing_command("train", text, "-o", "m", "--log", "m.resume")
    assert (text.read_text(), base.read_bytes()) == (
        SHAKESPEARE_TEXT[:999],
        prose_model.read_bytes(),
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["-o", "nowhere/m"],
        ["--log", "nowhere/log"],
        ["-o", "."],
        ["--log", "."],
        ["-o", "-"],
        ["-o", "m" * 300],
    ],
)
def test_unwritable_output_is_rejected_before_training(run_failing_command, prose_path, flags):
    assert flags[1] in run_failing_command("train", prose_path, *flags, "--force")
    assert not list(Path().iterdir())


def test_write_failure_preserves_previous_checkpoint(run_command, prose_path):
    run_command("train", prose_path, *TINY_FLAGS, "--steps", 5)
    contents_before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run_subprocess(
        "train",
        "--resume",
        MODEL_PATH,
        "--steps",
        9,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert result.status == 1 and "cannot write model.safetensors" in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents_before


@pytest.mark.parametrize("flag", ["--hidden", "--embedding", "--batch-size", "--seq-length"])
def test_run_exceeding_memory_is_rejected_with_estimate(run_failing_command, prose_path, flag):
    message = run_failing_command("train", prose_path, flag, 10**11)
    assert "GB of memory" in message and flag in message


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "4096"},
        ),
        (
            "1:cpu,cpuacct:/gone\n2:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "1000",
                "cpu,cpuacct/cpu.cfs_period_us": "1000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_cgroup_quota_limits_cores_and_memory(tmp_path, monkeypatch, membership, files):
    for name, content in files.items():
        write_file(tmp_path / name, content)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(
        resources, "CGROUP_MEMBERSHIP_PATH", write_file(tmp_path / "membership", membership)
    )
    assert (resources.count_usable_cores.__wrapped__(), resources.get_memory_limit()) == (1, 4096)
