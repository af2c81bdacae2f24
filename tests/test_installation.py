"""The wheel outside the checkout, the kernel cache, and conflicts between CUDA packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import ROOT, TINY_FLAGS, write_file
from tests.support.processes import (
    TIMEOUT_SECONDS,
    collect_result,
    make_patched_command,
    run_subprocess,
    start_subprocess,
)

JSON_FLAGS = ["--format", "json"]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Install the wheel into a temporary directory, and return that."""
    directory = tmp_path_factory.mktemp("site")
    arguments = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", directory, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True, timeout=TIMEOUT_SECONDS)
    return directory


def make_environment(site, **variables):
    """Return an environment that imports charrnn from `site`, with the default kernel cache."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    return inherited | {"PYTHONPATH": str(site)} | variables


def test_concurrent_first_runs_populate_a_reusable_kernel_cache(
    run_command, site_directory, prose_path, prose_model
):
    arguments = ["eval", prose_model, prose_path, *JSON_FLAGS]
    env = make_environment(site_directory)
    expected = run_command(*arguments).raw
    processes = [start_subprocess(*arguments, env=env) for _ in range(4)]
    results = [
        collect_result(process, timeout_seconds=4 * TIMEOUT_SECONDS) for process in processes
    ]
    assert [(result.raw, result.status) for result in results] == [(expected, 0)] * 4

    def get_kernel_mtimes():
        return {path: path.stat().st_mtime_ns for path in site_directory.rglob("*.kernel")}

    mtimes = get_kernel_mtimes()
    assert run_subprocess(*arguments, env=env).raw == expected
    assert mtimes and mtimes == get_kernel_mtimes()


def test_commands_run_from_wheel_and_only_first_reports_compilation(
    run_command, site_directory, prose_path
):
    def capture_stderr(*arguments):
        result = run_subprocess(
            *arguments,
            command=[site_directory / "bin/charrnn"],
            env=make_environment(site_directory),
        )
        assert result.status == 0, result.err
        return result.err

    train_arguments = ["train", prose_path, *TINY_FLAGS, "--steps", 5, "--config", "logs"]
    assert "compiling" in capture_stderr(*train_arguments, "-o", "first")
    assert "compiling" not in capture_stderr(*train_arguments, "-o", "m")
    assert Path("first").read_bytes() == Path("m").read_bytes()
    assert (
        capture_stderr("sample", "m")
        == capture_stderr("eval", "m", prose_path)
        == capture_stderr("info", "m")
        == ""
    )


def test_changed_cell_source_invalidates_kernel_cache(
    run_command, site_directory, prose_path, prose_model
):
    shutil.copytree(site_directory, "site")
    env = make_environment(Path("site").absolute())
    before = run_subprocess("eval", prose_model, prose_path, *JSON_FLAGS, env=env).rows[0]
    lstm_path = Path("site/charrnn/cells/lstm.py")
    lstm_path.write_text(lstm_path.read_text().replace("new_h = o * tanh(new_c)", "new_h = 0 * o"))
    assert (
        run_subprocess("eval", prose_model, prose_path, *JSON_FLAGS, env=env).rows[0][
            "nats_per_char"
        ]
        > before["nats_per_char"] + 1
    )


def test_eval_succeeds_without_writable_cache_directory(
    run_command, site_directory, prose_path, prose_model
):
    # Put files at the cache directories' paths. Unlike permissions, that also blocks root.
    shutil.copytree(site_directory, "site", ignore=shutil.ignore_patterns("__pycache__"))
    blocking_file = Path("site/charrnn/backends/cpu/__pycache__").absolute()
    blocking_file.touch()
    env = make_environment(
        Path("site").absolute(), HOME=str(blocking_file), XDG_CACHE_HOME=str(blocking_file)
    )
    assert run_subprocess("eval", prose_model, prose_path, *JSON_FLAGS, env=env) == run_command(
        "eval", prose_model, prose_path, *JSON_FLAGS
    )
    assert not list(Path().rglob("*.kernel"))


@pytest.mark.parametrize(
    ("packages", "expected_remedy"),
    [
        (["cupy-cuda12x", "cupy-cuda13x"], "pip uninstall cupy-cuda12x cupy-cuda13x, then run pip"),
        (["cupy", "cupy-cuda13x"], "pip uninstall cupy cupy-cuda13x, then run pip"),
        (["cupy-cuda12x", "nvidia-cuda-nvrtc"], "pip uninstall cupy-cuda12x, then pip install"),
        (["cupy-cuda12x", "nvidia-cuda-nvrtc-cu12"], None),
        (["cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"], None),
    ],
)
def test_conflicting_cuda_packages_are_rejected_with_a_remedy(
    tmp_path, prose_path, packages, expected_remedy
):
    for name in packages:
        write_file(tmp_path / f"{name.replace('-', '_')}-1.dist-info/METADATA", f"Name: {name}\n")
    command = make_patched_command(
        "import functools, importlib.metadata as metadata, sys; sys.modules['cupy'] = None\n"
        "metadata.distributions = functools.partial("
        f"metadata.distributions, path=[{str(tmp_path)!r}])"
    )
    result = run_subprocess(
        "train", prose_path, "--device", "cuda", "-q", command=command, cwd=tmp_path
    )
    assert result.status == 1 and result.err.count("\n") == 1
    assert (expected_remedy or "needs CuPy and CUDA's libraries") in result.err
