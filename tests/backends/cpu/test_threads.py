"""The thread pool, work stealing and replay, none of which may change a result."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from charrnn.backends.cpu import backend as cpu_module
from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.kernels.formats import FLOAT32, TRAINING_FORMAT
from charrnn.backends.cpu.runtime import atomics, pool, work_stealing
from charrnn.config.schema import TrainingConfig
from charrnn.data.window import Window
from charrnn.optim.optimizer import Optimizer
from charrnn.training.data_parallel import DataParallel
from tests.support.networks import (
    DROPOUT_OPTIONS,
    compute_matmul_variants,
    make_test_case,
    open_cpu_backend,
    parametrize_cells,
    parametrize_formats,
)

TIMEOUT_SECONDS = 60


@work_stealing.parallel_kernel
def count_visits(chunk, visit_counts, overlap_count, sleep_address):
    """Increment `visit_counts`, and `overlap_count` if another thread ran the last chunk.

    The first chunk sleeps and then checks the last element, which only a thief can have visited.
    """
    start, stop = work_stealing.get_chunk_bounds(chunk, len(visit_counts))
    for index in range(start, stop):
        atomics.atomic_add(visit_counts, index, 1)
    if chunk[0] == 0 and chunk[1] > 1:
        for _ in range(100):
            atomics.yield_cpu(sleep_address)
        overlap_count[0] += atomics.load_acquire(visit_counts, len(visit_counts) - 1)


@pytest.mark.parametrize("thread_count", [2, 5])
def test_idle_threads_steal_chunks_and_each_chunk_runs_once(thread_count):
    overlap_count = np.zeros(1, np.int64)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with open_cpu_backend(FLOAT32, thread_count) as backend:
        while overlap_count[0] < 10:
            visit_counts = np.zeros(1000, np.int64)
            with backend.enable_work_stealing(1e12):
                count_visits(10**9, visit_counts, overlap_count, atomics.SLEEP_ADDRESS)
            assert (visit_counts == 1).all()
            assert time.monotonic() < deadline, "no thread stole a chunk"


@parametrize_formats
def test_work_stealing_does_not_change_gemm_results(number_format):
    generator = np.random.default_rng(0)

    def compute_results(left, right):
        products = compute_matmul_variants(backend, left, right)
        return products, backend.sum_row_squares(np.empty(len(right), "f4"), right)

    with open_cpu_backend(number_format, 3) as backend:
        for row_count in (1, 2, 3, 7, 97, 200, 1001):
            left = generator.standard_normal((row_count, 777), "f4")
            right = generator.standard_normal((777, 531), "f4")
            serial_results = compute_results(left, right)
            with backend.enable_work_stealing(1e12):
                for _ in range(3):
                    parallel_results = compute_results(left, right)
                    for actual, expected in zip(parallel_results, serial_results, strict=True):
                        assert_array_equal(actual, expected)


@parametrize_cells
@pytest.mark.parametrize(
    ("batch_size", "vocabulary_size", "embedding_size"), [(13, 11, 7), (1, 40, 90)]
)
def test_replayed_steps_match_interpreted_steps(
    cell, batch_size, vocabulary_size, embedding_size, monkeypatch
):
    monkeypatch.setattr(pool, "MIN_FLOPS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_module, "MICRO_BATCH_BYTES", 1)
    monkeypatch.setattr(cpu_module, "MIN_MICRO_BATCH_ROWS", 2)
    training_config = TrainingConfig(batch_size, 5, "muon", **DROPOUT_OPTIONS)

    def run_training():
        _, make_network, weights, _, state = make_test_case(
            cell, embedding=embedding_size, symbol_count=vocabulary_size, batch_size=batch_size
        )
        optimizer_state = np.zeros((2, len(weights.flat)), np.float32)
        generator = np.random.default_rng(0)
        with open_cpu_backend(TRAINING_FORMAT, 3) as backend:
            parallel = DataParallel(make_network, weights, training_config, backend)
            optimizer = Optimizer(weights, training_config, backend)
            for step in range(1, 13):
                inputs, targets = generator.integers(vocabulary_size, size=(2, 5, batch_size))
                if step == 6:
                    targets[0, 0] = -1  # padding, which changes the scale of the loss
                window = Window(inputs, targets, generator.random(inputs.shape) < 0.1)
                loss, gradient, norm, state, _ = parallel.forward_backward(window, state, step)
                optimizer.update(
                    optimizer_state,
                    gradient,
                    learning_rate=0.1 / step,
                    gradient_norm=norm,
                    update_count=step,
                )
        return np.hstack([weights.flat, state.ravel(), loss])

    replayed_result = run_training()
    monkeypatch.setattr(cpu_module, "ReplayedFunction", lambda function: function)
    assert_array_equal(replayed_result, run_training())


def test_replay_skips_python_and_reads_current_array_contents():
    calls = []
    source = np.zeros((1, 3), np.float32)

    def copy_rows(rows):
        calls.append(rows)
        return open_cpu_backend().gather_rows(np.empty_like(rows), rows)

    captured_function = open_cpu_backend().capture_function(copy_rows)
    for value in range(5):
        source[:] = value
        assert (captured_function(source) == value).all()
    assert len(calls) == 2
    assert (captured_function(source + 1) == 5).all()


def test_threads_start_on_first_large_job_but_not_for_small_job():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    initial_threads = set(threading.enumerate())
    with open_cpu_backend(FLOAT32, 3) as backend:
        backend.run_row_slices(lambda *_: None, 9, 5e7)
        assert set(threading.enumerate()) <= initial_threads
        backend.run_row_slices(lambda *_: barrier.wait(), 9, 1e10)


def test_task_exception_propagates_to_caller():
    with open_cpu_backend(FLOAT32, 3) as backend, pytest.raises(ZeroDivisionError):
        backend.run_tasks([lambda: None, lambda: 1 / 0, lambda: None])


def square_element(x):
    return (x * x,)


@pytest.mark.skipif(not host.IS_X86, reason="only x86 is slow on denormals")
def test_denormals_are_flushed_on_every_thread_only_during_tasks():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    task_results = []

    def compute_denormal_bits():
        values = np.full(1, 1e-20, np.float32)
        backend.apply_elementwise(square_element, [values])
        return int(values.view(np.int32)[0])

    def run_task():
        barrier.wait()  # forces each task onto a different thread
        task_results.append(compute_denormal_bits())

    with open_cpu_backend(FLOAT32, 3) as backend:
        assert compute_denormal_bits() > 0
        backend.run_tasks([run_task] * 3)
        assert task_results == [0, 0, 0]
        assert compute_denormal_bits() > 0
