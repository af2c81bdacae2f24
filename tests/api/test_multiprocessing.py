"""Pickling of models, and their use in worker processes and after a fork."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import joblib
import pytest

import charrnn

TEXTS = ["To be, or not to be", "zq xj", "The king"]


@pytest.fixture
def warm_model(prose_model):
    """Return a model whose weights are already packed for both scoring and sampling."""
    model = charrnn.load(prose_model)
    model.score("To be")
    model.sample(length=5)
    return model


def test_model_pickles_as_file_contents(warm_model, prose_model):
    pickled = pickle.dumps(warm_model)
    assert prose_model.read_bytes() in pickled and len(pickled) < prose_model.stat().st_size + 200
    assert copy.deepcopy(warm_model).sample(seed=1) == warm_model.sample(seed=1)
    with pytest.raises(charrnn.ModelFileError, match="damaged"):
        pickle.loads(pickled[:-200] + bytes(50) + pickled[-150:])


@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_pool_worker_scores_match_parent(warm_model, start_method):
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert pool.map_async(warm_model.score, TEXTS).get(120) == list(
            map(warm_model.score, TEXTS)
        )
        with pytest.raises(charrnn.InputError, match="a NUL"):
            pool.apply_async(warm_model.score, ["a\0"]).get(120)


def test_models_round_trip_through_joblib(warm_model, prose_path):
    def train_and_sample(model, seed):
        trained_model = charrnn.train(prose_path, hidden=8, steps=3, seed=seed)
        return model.sample(seed=seed), trained_model, trained_model.score("To be")

    results = joblib.Parallel(2, timeout=120)(
        joblib.delayed(train_and_sample)(warm_model, seed) for seed in range(2)
    )
    for seed, (sample, trained_model, score) in enumerate(results):
        assert (sample, trained_model.score("To be")) == (warm_model.sample(seed=seed), score)


FORK_WHILE_LOCKED_SCRIPT = """
import importlib.machinery, os, signal, sys, threading, time, charrnn
from charrnn.backends.cpu.codegen import kernel_cache
model = charrnn.load(sys.argv[1])
lock_is_held = threading.Event()
target, name = eval(sys.argv[2])
original = getattr(target, name)
def call_with_delay(*arguments):
    setattr(target, name, original)
    lock_is_held.set()
    time.sleep(0.3)
    return original(*arguments)
setattr(target, name, call_with_delay)
threading.Thread(target=model.score, args=["a"]).start()
assert lock_is_held.wait(60)
if not os.fork():
    signal.alarm(60)
    print(model.score("To be").nats_per_char, flush=True)
    os._exit(0)
os.wait()
"""
LOCKED_CALLS = {
    "kernel": "kernel_cache, 'read_kernel'",
    "import": "importlib.machinery.SourceFileLoader, 'exec_module'",
}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.parametrize("call", LOCKED_CALLS)
def test_child_forked_while_thread_holds_lock_can_score(warm_model, prose_model, call):
    command = [sys.executable, "-c", FORK_WHILE_LOCKED_SCRIPT, prose_model, LOCKED_CALLS[call]]
    stdout = subprocess.check_output(command, timeout=180)
    assert float(stdout) == warm_model.score("To be").nats_per_char
