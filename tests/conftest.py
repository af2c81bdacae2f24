"""Fixtures that all tests share."""

# ruff: noqa: E402
import random
import re

import numpy as np
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")  # must precede the imports from it

from charrnn.arrays import to_host
from charrnn.backends import open_backend
from charrnn.cli import run_cli
from charrnn.data.splits import split_folds
from charrnn.training.data_parallel import DataParallel
from tests.support.devices import DEVICES, EMULATES_GPU
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file
from tests.support.gpu import stand_in
from tests.support.processes import CommandResult

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, database=None
)
settings.load_profile("seeded")

if EMULATES_GPU:
    stand_in.install()


@pytest.fixture(autouse=True)
def seed_default_randomness(monkeypatch):
    """Make default seeds deterministic. Successive unseeded samples still differ."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)


@pytest.fixture
def use_one_thread(monkeypatch):
    """Make the default thread count 1 in this process, for tests that do not concern threads.

    When the other pytest workers occupy the cores, a second thread mostly spins.
    """
    monkeypatch.setattr("charrnn.resources.count_usable_cores", lambda: 1)


@pytest.fixture
def use_one_fold(monkeypatch):
    """Limit cross-validation to one fold in this process, for tests that do not concern it."""
    monkeypatch.setattr("charrnn.training.cross_validation.DEFAULT_BUDGET_SECONDS", 0)
    monkeypatch.setattr(
        "charrnn.training.epoch_search.split_folds", lambda *arguments: split_folds(*arguments)[:1]
    )


@pytest.fixture
def run_command(capfdbinary, tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that runs a command in this process.

    The function asserts that the exit status is `status`.
    """
    monkeypatch.chdir(tmp_path)

    def run_arguments(*arguments, status=0):
        capfdbinary.readouterr()
        actual_status = run_cli([str(argument) for argument in arguments])
        stdout, stderr = capfdbinary.readouterr()
        assert actual_status == status, stderr.decode()
        return CommandResult(actual_status, stdout, stderr.decode())

    return run_arguments


@pytest.fixture
def run_failing_command(run_command):
    """Return a function that runs a command, expects a one-line error, and returns that line."""

    def run_arguments(*arguments, status=1):
        quiet_flags = [] if arguments[0] == "info" else ["--quiet"]
        result = run_command(*arguments, *quiet_flags, status=status)
        assert result.raw == b""
        message = re.sub(r"charrnn: warning: skipped .*\n", "", result.err)
        assert message.startswith("charrnn: error: ") and message.count("\n") == 1
        return message

    return run_arguments


@pytest.fixture(params=DEVICES)
def backend(request, monkeypatch):
    """Yield each available back end, with two threads."""
    with open_backend(request.param, 2) as instance:
        if instance.is_accelerator:
            monkeypatch.setattr(DataParallel, "__init__", _init_from_host)
            monkeypatch.setattr(DataParallel, "forward_backward", _step_from_host)
        yield instance


# Tests pass host arrays to single steps. A training run would have moved them to the device.
def _init_from_host(
    self, make_network, weights, training_config, backend, *args, original=DataParallel.__init__
):
    device_weights = weights.with_buffer(backend.to_device(weights.flat))
    original(self, make_network, device_weights, training_config, backend, *args)


def _step_from_host(self, batch, state, step_number, original=DataParallel.forward_backward):
    step = original(self, batch, self.backend.to_device(state), step_number)
    if not isinstance(state, np.ndarray):
        return step
    gradient = step.gradient.with_buffer(to_host(step.gradient.flat))
    return step._replace(gradient=gradient, state=to_host(step.state))


def _train_model(text_path, name, *flags):
    """Train on `text_path`, and return the path of the model file `name` in the same directory."""
    model_path = text_path.with_name(name)
    arguments = ["train", text_path, "-o", model_path, "-q", *flags]
    assert run_cli([str(argument) for argument in arguments]) == 0
    return model_path


@pytest.fixture(scope="session")
def prose_path(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("prose") / "prose.txt", SHAKESPEARE_TEXT[2000:62000])


@pytest.fixture(scope="session")
def words_path(tmp_path_factory):
    distinct_words = sorted(
        {word for word in SHAKESPEARE_TEXT[:150_000].lower().split() if word.isalpha()}
    )
    return write_file(
        tmp_path_factory.mktemp("words") / "words.txt", "\n".join(distinct_words) + "\n"
    )


@pytest.fixture(scope="session")
def prose_model(prose_path):
    return _train_model(prose_path, "prose.safetensors", "--hidden", 45, "--steps", 300)


@pytest.fixture(scope="session")
def words_model(words_path):
    return _train_model(
        words_path, "words.safetensors", "--records", "line", "--hidden", 45, "--steps", 200
    )


@pytest.fixture(scope="session")
def bytes_model(tmp_path_factory):
    text_path = write_file(
        tmp_path_factory.mktemp("bytes") / "raw.bin", b"a\x1b[2J\x00\xff\xc3\xa9\x07\r\n" * 200
    )
    return _train_model(
        text_path,
        "bytes.safetensors",
        "--bytes",
        *TINY_FLAGS,
        "--steps",
        150,
        "--learning-rate",
        0.03,
    )
