"""Run tests on a Windows Python under Wine, or on an ARM64 one under QEMU, from x86-64 Linux.

    python scripts/other_systems.py windows|arm64 [PYTEST ARGUMENTS]

Requires micromamba, and Debian's wine and wine64, or qemu-user-static. Each Python is installed
from conda-forge once, into build/systems.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALL_DIRECTORY = ROOT / "build/systems"
PYTHON_VERSIONS = {
    "linux-aarch64": (ROOT / ".python-version").read_text().strip(),
    "win-64": "3.12",  # the last version with a safetensors 0.4.3 wheel; see `set_up_windows`
}
_CORE_TESTS = ["backends/test_kernels", "backends/cpu/test_threads", "decoding/test_sampling"]
DEFAULT_TESTS = {
    "windows": ["test_windows", "data/test_directories", "api/test_multiprocessing", *_CORE_TESTS],
    "arm64": _CORE_TESTS,
}


def require_program(program: str) -> str:
    return shutil.which(program) or sys.exit(f"{program} is not installed")


def install_python(
    prefix: Path,
    platform: str,
    site_packages: str,
    wheel_tags: list[str],
    conda_packages: list[str],
    pip_requirements: list[str],
) -> None:
    """Install Python for the conda `platform` into `prefix`, with the project's dependencies.

    `site_packages` is relative to `prefix`. A completed installation is not repeated.
    """
    if (prefix / "fetched").exists():
        return
    version = PYTHON_VERSIONS[platform]
    create_command = [require_program("micromamba"), "create", "-qy", "-p", str(prefix)]
    create_command += ["--platform", platform, "-c", "conda-forge", f"python={version}"]
    subprocess.run([*create_command, *conda_packages], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pip_command = [sys.executable, "-m", "pip", "install", "-qU", "--no-compile"]
    pip_command += ["--only-binary=:all:", "--target", str(prefix / site_packages)]
    pip_command += ["--python-version", version]
    pip_command += [f"--platform={tag}" for tag in wheel_tags]
    requirements = [*project["dependencies"], "pytest", "hypothesis", "joblib", *pip_requirements]
    # A requirement in `pip_requirements` replaces the project's for the same package.
    by_name = {re.split("[<>=]", requirement)[0]: requirement for requirement in requirements}
    subprocess.run([*pip_command, *by_name.values()], check=True)
    (prefix / "fetched").touch()


def set_up_windows() -> tuple[list[str | Path], dict[str, str]]:
    """Install the Windows Python, and return its command and environment variables."""
    prefix = INSTALL_DIRECTORY / "windows"
    wine = require_program("wine")
    # Wine 8 lacks APIs that later safetensors wheels and _wmi call, and parts of the C runtime.
    install_python(
        prefix, "win-64", "Lib/site-packages", ["win_amd64"], [], ["colorama", "safetensors==0.4.3"]
    )
    (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)
    environment = {
        "WINEPREFIX": str(INSTALL_DIRECTORY / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        "WINEPATH": f"Z:{prefix}/Library/bin",
        "PYTHONPATH": f"Z:{ROOT}",
    }
    subprocess.run([wine, "winecfg", "-v", "win10"], env=os.environ | environment, check=True)
    return [wine, prefix / "python.exe"], environment


def set_up_arm64() -> tuple[list[str | Path], dict[str, str]]:
    """Install the ARM64 Python, and return its command and environment variables."""
    prefix = INSTALL_DIRECTORY / "arm64"
    qemu = require_program("qemu-aarch64-static")
    wheel_tags = [f"manylinux{version}_aarch64" for version in ("2014", "_2_27", "_2_28")]
    site_packages = f"lib/python{PYTHON_VERSIONS['linux-aarch64']}/site-packages"
    install_python(
        prefix, "linux-aarch64", site_packages, wheel_tags, ["sysroot_linux-aarch64>=2.28"], []
    )
    environment = {
        "QEMU_LD_PREFIX": str(prefix / "aarch64-conda-linux-gnu/sysroot"),
        "PYTHONPATH": str(ROOT),
    }
    return [qemu, "-cpu", "neoverse-n1", prefix / "bin/python"], environment


def main(system: str = "", *arguments: str) -> int:
    if system not in DEFAULT_TESTS:
        sys.exit(__doc__)
    python_command, environment = set_up_windows() if system == "windows" else set_up_arm64()
    tests = arguments or [f"tests/{name}.py" for name in DEFAULT_TESTS[system]]
    command = [*python_command, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", *tests]
    # Output goes through a pipe, because Python under Wine fails to start if stdout is a file.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as process:
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
