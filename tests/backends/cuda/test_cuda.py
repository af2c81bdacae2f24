"""The CUDA back end: on the stand-in or, under `make test-cuda`, on a real GPU.

Tests in other files that take the `backend` fixture compare it with the oracle and with PyTorch.
"""

import json
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import charrnn
from charrnn import backends
from charrnn.arrays import to_host
from charrnn.backends import open_backend
from charrnn.backends.base import Backend
from charrnn.backends.cuda import recurrence, rows, softmax
from charrnn.backends.cuda.kernel import generate_source
from charrnn.backends.cuda.tracing import PRELUDE, emit, synchronize
from charrnn.cells import CELLS
from charrnn.model.model import Model
from charrnn.optim.optimizer import RULES, Optimizer
from charrnn.training import device_cost_model
from charrnn.training.data_parallel import DataParallel
from charrnn.training.job import open_job
from tests.support.devices import DEVICES, EMULATES_GPU
from tests.support.files import ROOT, SHAKESPEARE_TEXT, TINY_FLAGS, read_log, write_file
from tests.support.gpu import stand_in
from tests.support.networks import make_test_case, parametrize_cells
from tests.support.processes import make_patched_command, run_subprocess
from tests.support.tasks import TASK_VARIANTS, WORDS, make_pairs, write_table
from tests.support.training import train_until_yield

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU, or Linux and g++")
requires_emulator = pytest.mark.skipif(not EMULATES_GPU, reason="needs the stand-in")
requires_cupy = pytest.mark.skipif(not PathFinder.find_spec("cupy"), reason="CuPy is not installed")
on_cuda = pytest.mark.parametrize("backend", ["cuda"], indirect=True)

TIMEOUT_SECONDS = 300
CUDA_FLAGS = "--device", "cuda"
FLOAT32_FLAGS = "--precision", "float32"
DROPOUT_FLAGS = "--dropout", 0.2, "--weight-drop", 0.1
INSTALL_STAND_IN = (
    f"import sys; sys.path[:0] = [{str(ROOT / 'tests/support/gpu')!r}]; "
    "import stand_in; stand_in.install()"
)


@pytest.fixture
def step_events(monkeypatch):
    """Return a list that gets the stand-in's events of each gradient computation and each update.

    A gradient computation may synchronize ("wait") only at its end, and an update not at all.
    """
    recorded_events = []

    def record_events(method, allows_final_waits):
        def call(*arguments, **keywords):
            stand_in.gpu.events.clear()
            result = method(*arguments, **keywords)
            events = " ".join(stand_in.gpu.events)
            recorded_events.append(events)
            assert "wait" not in (re.sub("( wait)+$", "", events) if allows_final_waits else events)
            return result

        return call

    monkeypatch.setattr(Optimizer, "update", record_events(Optimizer.update, False))
    monkeypatch.setattr(
        DataParallel, "forward_backward", record_events(DataParallel.forward_backward, True)
    )
    return recorded_events


def assert_training_matches_numpy(cli, *flags):
    """Train the models "numpy" and "cuda" on those devices, and compare their logs."""
    for device in ("numpy", "cuda"):
        output_flags = "-o", device, "--log", f"{device}.log"
        cli("train", *flags, *FLOAT32_FLAGS, "--device", device, *output_flags)
    for key in ("train_loss", "grad_norm", "val_loss"):
        actual = [entry.get(key, 0) for entry in read_log("cuda.log")]
        expected = [entry.get(key, 0) for entry in read_log("numpy.log")]
        assert actual == pytest.approx(expected, rel=2e-3), key


def assert_output_matches_numpy(cli, *command):
    """Compare the JSON lines of `command` on both devices, and return their count."""

    def parse_approximately(number):
        return pytest.approx(float(number), rel=1e-3, abs=2e-3)

    actual_lines = cli(*command, *CUDA_FLAGS).out.splitlines()
    expected_lines = cli(*command, "--device", "numpy").out.splitlines()
    expected = [json.loads(line, parse_float=parse_approximately) for line in expected_lines]
    assert [json.loads(line) for line in actual_lines] == expected
    return len(actual_lines)


@pytest.mark.parametrize(
    ("optimizer", "cell"), list(zip(RULES, ["lstm", "gru", "vanilla", "jordan"], strict=True))
)
def test_language_model_matches_numpy_without_synchronizing(
    run_command, step_events, optimizer, cell
):
    size_flags = (
        TINY_FLAGS[2:] if cell == "jordan" else TINY_FLAGS
    )  # Jordan's network rejects --layers 2
    flags = *size_flags, *DROPOUT_FLAGS, "--steps", 9, "--cell", cell, "--optimizer", optimizer
    assert_training_matches_numpy(run_command, write_file("text", SHAKESPEARE_TEXT[:3000]), *flags)
    if EMULATES_GPU:  # the last step launches only graphs
        for events in step_events[-2:]:
            assert "graph" in events
            assert not re.search("kernel|compilation", events)
    eval_path = write_file("short", SHAKESPEARE_TEXT[:200])
    for eval_flags in (["--per", "char"], ["--per", "line"], ["--adapt"]):
        assert_output_matches_numpy(
            run_command, "eval", "cuda", eval_path, "--format", "json", *eval_flags
        )


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_supervised_task_matches_numpy(run_command, step_events, variant):
    flags = [word for key, value in TASK_VARIANTS[variant].items() for word in (f"--{key}", value)]
    if variant != "forward tag":  # cross-validation trains five more models, so only one runs it
        flags += ["--val-frac", 0.1]
    table_path = write_table("rows.tsv", make_pairs(variant)[:80])
    assert_training_matches_numpy(
        run_command, table_path, *flags, *TINY_FLAGS[:8], *DROPOUT_FLAGS, "--steps", 6
    )
    texts_path = write_file("texts", "\n".join(WORDS[100:104]))
    predict_flags = "--top", 2, "--format", "jsonl"
    assert (
        assert_output_matches_numpy(run_command, "predict", "cuda", texts_path, *predict_flags) == 4
    )
    assert_output_matches_numpy(run_command, "eval", "cuda", table_path, "--format", "json")


@pytest.mark.parametrize(
    "flags",
    [
        "--label-column 2",
        "--scheduled-sampling 0.5",
        "--scheduled-sampling 0.5 --task translate --val-frac 0.1",
        "--gradient rtrl --seq-length 3",
        "--init-from base",
    ],
)
def test_training_mode_matches_numpy(run_command, flags):
    table_path = write_table("rows.tsv", make_pairs("classify")[:80])
    size_flags = "--hidden", 5, "--embedding", 3, "--batch-size", 4, "--steps", 4
    if "--init-from" in flags:
        run_command("train", table_path, *size_flags, "-o", "base")
    assert_training_matches_numpy(run_command, table_path, *size_flags, *flags.split())


def test_resume_is_bit_exact_and_can_change_device(run_command):
    inputs = [str(write_file("text", SHAKESPEARE_TEXT[:3000]))]
    options = {"hidden": 9, "batch_size": 5, "seq_length": 6, "dropout": 0.2, "steps": 12}
    options |= {"precision": "float32", "device": "cuda"}
    train_until_yield(inputs, options | {"output": "uninterrupted"}, None)
    for name, intermediate_device in (("resumed", "cuda"), ("moved", "cpu")):
        train_until_yield(inputs, options | {"output": name}, 4)
        train_until_yield([], {"resume": name, "device": intermediate_device}, 3)
        train_until_yield([], {"resume": name, "device": "cuda"}, None)
    assert Path("resumed").read_bytes() == Path("uninterrupted").read_bytes()
    expected = Model.load("uninterrupted").parameters.flat
    assert_allclose(Model.load("moved").parameters.flat, expected, atol=1e-3)


def test_diverging_run_rolls_back(run_command):
    flags = (
        *TINY_FLAGS,
        "--steps",
        8,
        "--optimizer",
        "sgd",
        "--grad-clip",
        0,
        "--learning-rate",
        300,
    )
    assert (
        "rolling back"
        in run_command(
            "train", write_file("text", SHAKESPEARE_TEXT[:3000]), *flags, *CUDA_FLAGS
        ).err
    )


def test_planner_scales_model_with_device_speed(run_command, prose_path, monkeypatch):
    measure_real_speed = device_cost_model.measure_speed

    def measure_fake_speed(speedup, *arguments):
        speed = measure_real_speed(*arguments)
        assert (
            min(speed.seconds_per_flop, speed.seconds_per_kernel, speed.seconds_per_time_step) > 0
        )
        return speed._replace(
            seconds_per_flop=1e-11 / speedup, seconds_per_kernel=1e-6, seconds_per_time_step=1e-6
        )

    parameter_counts = []
    for speedup in (0.01, 100):
        fake = partial(measure_fake_speed, speedup)
        monkeypatch.setattr("charrnn.training.start.measure_speed", fake)
        options = {"time": 30.0, "device": "cuda"}
        with open_job([str(ROOT / "data/shakespeare.txt")], options) as job:
            parameter_counts.append(len(job.run.weights.flat))
    assert parameter_counts[1] > 10 * parameter_counts[0]


def test_run_with_time_budget_takes_steps(run_command, prose_path):
    run_command("train", prose_path, *TINY_FLAGS, "--time", "1s", "--val-frac", 0, *CUDA_FLAGS)
    assert Model.load("model.safetensors").metadata.step > 0


@on_cuda
@parametrize_cells
@pytest.mark.parametrize("sizes", [(37, 9, 5), (3, 70, 4), (66, 1, 7)])
def test_both_time_loops_match_numpy(backend, cell, sizes, monkeypatch):
    hidden, batch_size, step_count = sizes
    case = make_test_case(cell, 1, hidden, step_count=step_count, batch_size=batch_size)
    select_tile = recurrence.select_tile
    tiles = []

    def record_tile(*arguments):
        tiles.append(select_tile(*arguments))
        return tiles[-1]

    monkeypatch.setattr(recurrence, "select_tile", record_tile)
    persistent_result = case.run_step(backend)
    assert tiles[0]
    monkeypatch.setattr(recurrence, "MAX_MULTIPLICATIONS", 0)
    for expected in (case.run_step(backend), case.run_step(open_backend("numpy"))):
        assert_allclose(persistent_result.gradient.flat, expected.gradient.flat, atol=2e-6)
        assert_allclose(persistent_result.state, expected.state, atol=2e-6)


@pytest.mark.parametrize(
    ("multiprocessor_count", "max_shared_bytes"), [(40, 65536), (108, 166912), (132, 232448)]
)
def test_tiles_cover_the_layer_and_fit_real_gpus(multiprocessor_count, max_shared_bytes):
    limits = multiprocessor_count, max_shared_bytes
    required_shapes = [(128, 50), (256, 64)] if multiprocessor_count > 40 else [(128, 50)]
    random_shapes = np.random.default_rng(0).integers(1, [600, 200], (200, 2)).tolist()
    for hidden, batch_size in [(128, 50), (256, 64), *random_shapes]:
        for product_count, depth in ((4, hidden), (1, 4 * hidden)):  # forward and backward
            selected = recurrence.select_tile(hidden, batch_size, product_count, depth, *limits)
            if selected is None:
                assert (hidden, batch_size) not in required_shapes
                continue
            (unit_count, row_count, stride), block_count, shared_bytes = selected
            assert block_count == -(-hidden // unit_count) * -(-batch_size // row_count)
            assert block_count <= multiprocessor_count
            assert shared_bytes == 4 * (product_count * unit_count + row_count) * stride
            assert shared_bytes <= max_shared_bytes
            assert stride >= depth


@on_cuda
def test_scatter_add_is_accurate_and_order_independent(backend: Backend):
    generator = np.random.default_rng(0)
    values = generator.standard_normal((700, 45), np.float32) * 1e-4
    indices = generator.integers(3, size=700)
    expected = np.zeros((4, 45))
    np.add.at(expected, indices, values)
    sums, reversed_sums = np.empty((2, 4, 45), np.float32)
    backend.scatter_add_rows(sums, values, indices, False)
    backend.scatter_add_rows(reversed_sums, values[::-1], indices[::-1], False)
    assert_array_equal(sums, reversed_sums)
    assert_allclose(sums, expected, rtol=1e-6, atol=1e-10)


@on_cuda
def test_sum_of_squares_is_accurate_for_rows_that_span_warps(backend: Backend):
    values = np.random.default_rng(0).standard_normal((3, 10_500), np.float32) * 1e-4
    actual = backend.sum_row_squares(np.empty(3, np.float32), values)
    assert_allclose(actual, np.square(values, dtype=float).sum(axis=1), rtol=1e-5)


@on_cuda
def test_graph_rereads_host_inputs_and_rejects_host_outputs(backend: Backend):
    identity = backend.to_device(np.eye(3, dtype=np.float32))
    indices = np.zeros(1, np.int64)
    device_out = backend.create_buffers().get_array("out", 1, 3)
    host_out = np.zeros((1, 3), np.float32)
    gather_to_device = backend.capture_function(
        lambda: backend.gather_rows(device_out, identity, indices)
    )
    gather_to_host = backend.capture_function(
        lambda: backend.gather_rows(host_out, identity, indices)
    )
    for index in (0, 1, 2, 1):
        indices[0] = index
        assert to_host(gather_to_device()).argmax() == index
    assert gather_to_host().argmax() == 1  # a first call is not recorded
    with pytest.raises(TypeError, match="only to arrays on the device"):
        gather_to_host()


@requires_emulator
@pytest.mark.parametrize("fault", ["grid", "block", "warp", "fixed point"])
def test_self_test_rejects_gpu_with_wrong_results(
    run_failing_command, prose_path, monkeypatch, fault
):
    """This also shows that the emulator detects a missing barrier at each level."""

    def emit_faulty_barrier(group):
        if group != fault:
            synchronize(group)
        elif group == "grid":
            emit("__syncthreads();  // SYNC_GRID")  # the comment keeps the launch cooperative

    for module in (recurrence, softmax):
        monkeypatch.setattr(module, "synchronize", emit_faulty_barrier)
    if fault == "fixed point":
        monkeypatch.setattr(rows, "FIXED_POINT_SCALE", 100.0)
    with_empty_cache = cache(generate_source.__wrapped__)
    monkeypatch.setattr("charrnn.backends.cuda.backend.generate_source", with_empty_cache)
    monkeypatch.setattr(backends, "_tested_devices", set())
    assert "results differ from NumPy's" in run_failing_command("train", prose_path, *CUDA_FLAGS)
    assert not Path("model.safetensors").exists()


@requires_emulator
def test_errors_name_missing_memory_driver_or_package(
    run_command, run_failing_command, prose_path, monkeypatch
):
    open_backend("cuda")  # runs the self-test before the faults are injected
    monkeypatch.setattr(stand_in.gpu, "max_allocation_bytes", 10**6)
    message = run_failing_command("train", prose_path, "--hidden", 400, "--steps", 2, *CUDA_FLAGS)
    assert "GPU ran out of memory" in message and "lower --batch-size" in message
    monkeypatch.setattr(stand_in.gpu, "blas_status", stand_in.cublas.Status.ALLOC_FAILED)
    assert (
        run_failing_command("train", prose_path, *TINY_FLAGS, "--steps", 2, *CUDA_FLAGS) == message
    )
    monkeypatch.setattr(stand_in.gpu, "device_count", 0)
    assert "driver" in run_failing_command("train", prose_path, *CUDA_FLAGS)
    command_without_cupy = make_patched_command("import sys; sys.modules['cupy'] = None")
    result = run_subprocess("train", prose_path, *CUDA_FLAGS, command=command_without_cupy)
    assert result.err.count("\n") == 1 and "pip install '.[cuda]'" in result.err


@requires_emulator
def test_python_error_names_keyword_instead_of_flag(monkeypatch):
    monkeypatch.setattr(stand_in.gpu, "device_count", 0)
    with pytest.raises(charrnn.CharRNNError, match="device='cuda' found no usable GPU"):
        open_backend("cuda")


def test_cpu_run_imports_no_cuda_module(run_command, prose_path):
    script = (
        "import sys; before = set(sys.modules); import charrnn; "
        f"charrnn.train({str(prose_path)!r}, hidden=8, time=0.5).score('a'); "
        "print([name for name in sys.modules.keys() - before if 'cuda' in name or 'cupy' in name])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], timeout=TIMEOUT_SECONDS)
    assert output.strip() == b"[]"


@requires_emulator
def test_ranks_select_distinct_gpus(run_command):
    from tests.distributed import test_mpi

    record_gpu = (
        "import atexit; atexit.register(lambda: open(f'gpu{stand_in.gpu.selected_index}', 'x'))"
    )
    flags = (
        write_file("text", SHAKESPEARE_TEXT[:3000]),
        *TINY_FLAGS,
        *DROPOUT_FLAGS,
        *FLOAT32_FLAGS,
        "--steps",
        8,
    )
    command = make_patched_command(f"{INSTALL_STAND_IN}; {record_gpu}")
    process = test_mpi.start_mpi_training(
        (2, *flags, *CUDA_FLAGS, "-o", "two_ranks"), command=command
    )
    result = test_mpi.wait_for_ranks(process)
    assert result.status == 0, result.err
    assert Path("gpu0").exists() and Path("gpu1").exists()
    run_command("train", *flags, "-o", "one_rank")
    expected = Model.load("one_rank").parameters.flat
    assert_allclose(Model.load("two_ranks").parameters.flat, expected, atol=1e-3)


def run_with_real_libraries(*arguments, stdin_text=""):
    """Run a function of `real_libraries.py` in a subprocess, and return its standard output."""
    command = [sys.executable, ROOT / "tests/support/gpu/real_libraries.py", *arguments]
    result = subprocess.run(
        command, input=stdin_text, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def kernel_sources(prose_path):
    """Return the name of every kernel that the back end generates, by its source."""
    from charrnn.backends.cuda import device

    open_backend("cuda")  # runs the self-test, if needed, before sources are collected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in.gpu, "sources", sources := {})
        patch.setattr(device, "_get_device", cache(device.Device))  # so that all compile again
        options = {"hidden": 5, "steps": 1, "batch_size": 2, "val_frac": 0, "device": "cuda"}
        for optimizer in RULES:
            model = charrnn.train(prose_path, optimizer=optimizer, cell="jordan", **options)
        model.score("To be " * 9, adapt=True, device="cuda")
        charrnn.train(prose_path, ngram_order=2, **options)
        charrnn.train(pairs=make_pairs("translate")[:9], task="translate", **options)
    return sources


def join_sources(sources):
    """Return one program of all kernels, so that the headers are read only once."""
    parts = [
        text.split(PRELUDE)[1].replace("Arguments", f"Arguments{n}").replace(name, f"{name}{n}")
        for n, (text, name) in enumerate(sources.items())
    ]
    return max(text.split(PRELUDE)[0] for text in sources) + PRELUDE + "".join(parts)


@requires_emulator
@requires_cupy
@pytest.mark.parametrize(
    "targets",
    [["sm_75", "sm_90"], pytest.param(["sm_80", "sm_86", "sm_89"], marks=pytest.mark.slow)],
    ids="-".join,
)
def test_every_kernel_compiles_to_machine_code(kernel_sources, targets):
    names = list(kernel_sources.values())
    backend_source = (ROOT / "charrnn/backends/cuda/backend.py").read_text("utf-8")
    launched_names = re.findall(r"_run_kernel\(\s*\w+\.(\w+)", backend_source)
    assert set(names) == {f"{name}_kernel" for name in launched_names}
    assert names.count("run_shared_window_kernel") == 2 * len(CELLS)
    assert names.count("run_pass_kernel") == 2 * len(CELLS)
    program = join_sources(kernel_sources)
    kernel_counts = run_with_real_libraries("compile_for", *targets, stdin_text=program).split()
    assert kernel_counts == [str(len(names))] * len(targets)


@requires_emulator
@requires_cupy
def test_stand_in_is_a_subset_of_the_real_libraries(run_command, prose_path):
    run_with_real_libraries("check_stand_in")
    if not shutil.which("nvidia-smi"):
        result = run_subprocess("train", prose_path, *CUDA_FLAGS)
        assert result.err.count("\n") == 1 and "driver 580" in result.err


def test_completion_filling_matching_and_adaptation_run_on_gpu(run_command, words_model):
    lines_path = write_file("lines", "th\nk_n_\n")
    for flags in (["--format", "jsonl"], ["--format", "jsonl", "--blank", "_"]):
        assert_output_matches_numpy(run_command, "predict", words_model, lines_path, *flags)
    assert re.fullmatch(
        "k.g\n", run_command("sample", words_model, "--match", "k.g", *CUDA_FLAGS).out
    )
    model = charrnn.load(words_model)
    text = "zebra\n" * 20
    actual = model.adapted(text, device="cuda").score(text).perplexity
    expected = model.adapted(text, device="cpu").score(text).perplexity
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual < model.score(text).perplexity
