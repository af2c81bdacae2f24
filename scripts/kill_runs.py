"""Send SIGKILL to a training run at random times, and check that no checkpoint is lost.

After each kill the model file must load, and the resume file's step must not have decreased. The
final model must be byte-identical to an uninterrupted run's. The killed processes save at every
step, so that most kills interrupt a save.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from charrnn import cli
from charrnn.model.model import Model
from charrnn.training import checkpoint, job

SCRIPTS_DIRECTORY = Path(__file__).resolve().parent
CORPUS = SCRIPTS_DIRECTORY.parent / "data/shakespeare.txt"
TRAINING_FLAGS = (
    "--hidden 48 --batch-size 8 --seq-length 32 --dropout 0.1 --weight-drop 0.1 --val-frac 0.001"
)
TIMEOUT_SECONDS = 600  # for any one subprocess
TRAIN_COMMAND = [sys.executable, "-m", "charrnn", "train", "--quiet"]
_SAVE_EVERY_STEP_CODE = f"""
import sys
sys.path.append({str(SCRIPTS_DIRECTORY)!r})
from kill_runs import run_cli_saving_every_step
run_cli_saving_every_step()
"""
SAVE_EVERY_STEP_COMMAND = [sys.executable, "-c", _SAVE_EVERY_STEP_CODE, "train", "--quiet"]


def run_cli_saving_every_step() -> None:
    """Run the command line with no minimum interval between checkpoints."""
    job.SAVE_INTERVAL_SECONDS = 0
    job.MIN_SAVE_INTERVAL_RATIO = 0
    cli.main()


def get_modification_time(path: Path) -> int:
    """Return the modification time of `path` in nanoseconds, or 0 if it does not exist."""
    return path.stat().st_mtime_ns if path.exists() else 0


def kill_at_random_time(arguments: list[str], resume_path: Path, generator: random.Random) -> None:
    """Train with `arguments`, and kill the process during start-up or after a checkpoint."""
    initial_time = get_modification_time(resume_path)
    process = subprocess.Popen([*SAVE_EVERY_STEP_COMMAND, *arguments])
    try:
        if generator.random() < 0.1:
            time.sleep(generator.uniform(0, 0.6))  # during start-up
        else:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while get_modification_time(resume_path) == initial_time and process.poll() is None:
                assert time.monotonic() < deadline, f"no checkpoint within {TIMEOUT_SECONDS} s"
                time.sleep(0.001)
            time.sleep(generator.uniform(0, 0.06))
    finally:
        process.kill()
    status = process.wait(TIMEOUT_SECONDS)
    assert status == -signal.SIGKILL, f"the run exited with status {status} before it was killed"


def check_crash_recovery(kill_count: int, seed: int, directory: Path) -> Counter[str]:
    """Kill and resume a run `kill_count` times. Return counts of where the kills occurred."""
    generator = random.Random(seed)
    counts = Counter[str]()
    model_path = directory / "killed.safetensors"
    reference_path = directory / "uninterrupted.safetensors"
    resume_path = checkpoint.get_resume_path(model_path)
    new_run_arguments = [str(CORPUS), *TRAINING_FLAGS.split()]
    new_run_arguments += ["--steps", str(100 * kill_count + 500), "-o"]
    resume_arguments = ["--resume", str(model_path)]
    subprocess.run(
        [*TRAIN_COMMAND, *new_run_arguments, reference_path], check=True, timeout=TIMEOUT_SECONDS
    )

    step = 0
    for _ in range(kill_count):
        arguments = (
            resume_arguments if resume_path.exists() else [*new_run_arguments, str(model_path)]
        )
        kill_at_random_time(arguments, resume_path, generator)
        counts["kills"] += 1
        counts["inside a write"] += any(directory.glob(".*.partial"))
        if resume_path.exists():
            run, _ = checkpoint.load_checkpoint(model_path)
            assert run.trainer_state.step >= step, (
                f"the step fell from {step} to {run.trainer_state.step}"
            )
            step = run.trainer_state.step
            is_model_stale = (
                not model_path.exists()
                or Model.load(model_path).metadata != run.get_best_model().metadata
            )
            counts["between the two files"] += is_model_stale
        else:
            assert step == 0 and not model_path.exists(), f"{resume_path} is missing"

    subprocess.run([*TRAIN_COMMAND, *resume_arguments], check=True, timeout=TIMEOUT_SECONDS)
    assert model_path.read_bytes() == reference_path.read_bytes(), (
        "the final model differs from the uninterrupted run's"
    )
    file_names = sorted(path.name for path in directory.iterdir())
    assert len(file_names) == 4, f"expected two model files and two resume files, got {file_names}"
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        counts = check_crash_recovery(options.kills, options.seed, Path(directory))
    print("Nothing was lost:", dict(counts))


if __name__ == "__main__":
    main()
